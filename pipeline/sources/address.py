"""Web addresses: building them, and showing them without their secrets."""

import re
from urllib.parse import quote, unquote

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
_HOST_AND_PORT = re.compile(r"(\[[^\]]*\]|(?:\{env:|[^:])*)(:\d{1,5}|:\{env:\w+\})?")
_SELECTOR = re.compile(
    r"(file|model|version|artifact|run|res)?[_-]?(id|name|path)|files?|model|artifact|format|dir"
    r"|v|ver|version|ref|rev|revision|tag|branch|commit|at|generation",
    re.IGNORECASE,
)
_MALFORMED_USER_INFO = re.compile(r"^.*@(?=[^/?#]*/)|^[^?#]*@", re.DOTALL)


def public_url(url: str) -> str:
    """The address without user info, query or fragment. It may be malformed."""
    url = url.strip()
    match = _SCHEME.match(url)
    scheme = match.group() if match else ""
    rest = url.removeprefix(scheme)
    authority = re.split(r"[/?#]", rest, maxsplit=1)[0]
    host = authority.rpartition("@")[2]
    # What is no host and port may be the start of a password with a bare "/", "?" or "#" in it.
    rest = host + rest.removeprefix(authority) if _HOST_AND_PORT.fullmatch(host) else _MALFORMED_USER_INFO.sub("", rest)
    return scheme + split_query(rest)[0]


def file_selectors(url: str) -> list[str]:
    """The query's parameters that choose a file, such as `id=7`. Any other may be a secret, or expire."""
    pairs = split_query(url)[1].removeprefix("?").split("&")
    return sorted(pair for pair in pairs if is_selector(pair))


def is_selector(pair: str) -> bool:
    return bool(_SELECTOR.fullmatch(pair.partition("=")[0]))


def user_info(url: str) -> str:
    """What stands before the "@" of an address's host, as it is written."""
    return re.split(r"[/?#]", url.partition("://")[2], maxsplit=1)[0].rpartition("@")[0]


def beside(url: str, name: str) -> str:
    """The address of a file in the same folder. It keeps the credentials and the query, as the host is the same.

    With no name it is `url` itself.
    """
    if not name:
        return url
    base, query = split_query(url)
    folder = base.rpartition("/")[0] if base.count("/") > 2 else base
    return f"{folder}/{quote(name)}{query}"


def file_name(url: str) -> str:
    """The last part of the address's path."""
    return unquote(public_url(url).rstrip("/").rpartition("/")[2])


def split_query(url: str) -> tuple[str, str]:
    base, mark, query = url.partition("#")[0].partition("?")
    return base, mark + query
