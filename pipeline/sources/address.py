"""Web addresses: building them, and showing them without their secrets."""

import re
from urllib.parse import quote, unquote

from pipeline.errors import BuildError
from pipeline.manifest.model import HubSource, UrlSource
from pipeline.util.settings import setting

_DEFAULT_HUB = "https://huggingface.co"
_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
_HOST_AND_PORT = re.compile(r"(\[[^\]]*\]|[^:]*)(:\d{1,5})?")
_MALFORMED_USER_INFO = re.compile(r"^.*@(?=[^/?#]*/)|^[^?#]*@", re.DOTALL)


def public_url(url: str) -> str:
    """The address without user info, query or fragment. It may be malformed."""
    url = url.strip()
    scheme = match.group() if (match := _SCHEME.match(url)) else ""
    rest = url.removeprefix(scheme)
    authority = re.split(r"[/?#]", rest, maxsplit=1)[0]
    host = authority.rpartition("@")[2]
    # What is no host and port may be the start of a password with a bare "/", "?" or "#" in it.
    rest = host + rest.removeprefix(authority) if _HOST_AND_PORT.fullmatch(host) else _MALFORMED_USER_INFO.sub("", rest)
    return scheme + _split_query(rest)[0]


def addresses_of(source: UrlSource | HubSource, data_file: str = "") -> list[str]:
    """Where the source's model is, or a file beside it."""
    urls = [_hub_url(source)] if isinstance(source, HubSource) else [source.url, *source.mirrors]
    return [beside(url, data_file) for url in urls] if data_file else urls


def token_for(source: UrlSource | HubSource) -> str:
    token = setting("HF_TOKEN") if isinstance(source, HubSource) else ""
    if not re.fullmatch(r"[!-~]*", token):
        raise BuildError("HF_TOKEN holds a space or a character that no token has", fix="set it to the token alone")
    return token


def _hub_url(source: HubSource) -> str:
    endpoint = setting("HF_ENDPOINT").rstrip("/") or _DEFAULT_HUB
    return f"{endpoint}/{quote(source.hf)}/resolve/{quote(source.revision, safe='')}/{quote(source.file)}"


def beside(url: str, name: str) -> str:
    """The address of a file in the same folder. It keeps the credentials and the query, as the host is the same."""
    base, query = _split_query(url)
    folder = base.rpartition("/")[0] if base.count("/") > 2 else base
    return f"{folder}/{quote(name)}{query}"


def file_name(url: str) -> str:
    """The last part of the address's path."""
    return unquote(public_url(url).rstrip("/").rpartition("/")[2])


def _split_query(url: str) -> tuple[str, str]:
    base, mark, query = url.partition("#")[0].partition("?")
    return base, mark + query
