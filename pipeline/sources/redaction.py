"""Taking secrets and this machine's folders out of text, before it is stored or leaves the machine.

A secret is found in two ways. Its value is known, from the environment or the manifest. Or its place gives it away,
such as the password in an address or the word after `--token`.
"""

import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from pipeline.errors import BuildError
from pipeline.sources.address import is_selector, public_url, split_query, user_info
from pipeline.sources.variables import REFERENCE

HIDDEN = "***"
_SHORTEST_SECRET = 4
_SHORTEST_OPAQUE = 12
_SHORTEST_INSIDE_WORDS = 8  # a shorter value may be a part of an innocent word or of a hash

_SECRET_NAME = re.compile(
    r"(?:(?<!bos.)(?<!eos.)(?<!pad.)(?<!unk.)(?<!cls.)(?<!sep.)(?<!mask.)(?<!last.)token"  # not a tokenizer's
    r"|(?:password|passwd|passphrase|secret|credential|(?:api|access|account|private|secret|licen[cs]e)[-_]?key)s?"
    r"|(?<![a-z])(?:auth|authorization|cookie|jwt)|(?<=_)(?:pass|pwd|pat))$",
    re.IGNORECASE,
)
_SIGNATURE_NAME = re.compile(r"(key|sig|signature|code|pin|pw|pwd|pass)$", re.IGNORECASE)
_PLAIN_VALUE = re.compile(r".{0,5}|(?:[0-9TZ:.-]|%3A){6,28}|download|inline|AWS4-HMAC-SHA256")  # switches and times
_URL = re.compile(r"(?<![A-Za-z0-9+.-])[A-Za-z][A-Za-z0-9+.-]{0,20}://[^\s\"<>]*[^\s\"<>'`,.:;)\]]")
_HEADER = re.compile(r"([\w-]+):\s*(?:(?:Bearer|Basic|token) +)?(\S.*)", re.IGNORECASE)
_NAMED_VALUE = re.compile(
    r"""(?<![\w-])(?:
        (?P<option>--[\w-]+)(?:\ (?![-A-Z_]+(?:[\]\s]|$))|['"],\ ['"])(?!-)  # an option, but not in a usage line
      | (?P<setting>[\w-]+)(?:=['"]?|['"]:\ ?['"]|\ =\ ['"])
    )""",
    re.VERBOSE,
)
_VALUE = re.compile(r"""(?<=')[^'\n]+|(?<=")[^"\n]+|[^\s'",&)\]]+""")
_TOKEN = re.compile(
    r"(?:(?<=Bearer )|(?<=Authorization: Basic )|(?<=Authorization: token ))[\w.~+/=-]{8,}"
    r"|\b(?:hf|gh[pousr])_[A-Za-z0-9]{30,}|\b(?:github_pat_|glpat-)[\w-]{20,}"
)
_PATH_START = re.compile(r"(?:(?<=file://)|(?<![\w./\\:~*}-]))(?:/|[A-Za-z]:[/\\])(?=[^\s/])")
_SEPARATOR = re.compile(r"[/\\]")
_ABSOLUTE_FOLDER = re.compile(r"(?:^|(?<==))(?:/|[A-Za-z]:[/\\])(?:[^=]*[/\\])?(?=[^/\\=]+[/\\]?$)")


class Redactor:
    """Knows the secrets in the environment, and those in some commands and addresses, each a list of arguments."""

    def __init__(self, commands: Iterable[Sequence[str]] = ()) -> None:
        secrets = {secret for arguments in commands for secret in _secrets_in(arguments)}
        for name, value in os.environ.items():
            if is_secret_name(name) or (_may_be_secret_variable(name) and _is_opaque(value)):
                secrets.add(value)
            elif _URL.match(value):  # a proxy, a package index or the shared cache
                secrets.update(_address_secrets(value))
        spellings = sorted({each for secret in secrets for each in _spellings(secret)}, key=len, reverse=True)
        patterns = [
            re.escape(each) if len(each) >= _SHORTEST_INSIDE_WORDS else rf"(?<![^\W_]){re.escape(each)}(?![^\W_])"
            for each in spellings
        ]
        self._known = re.compile("|".join(patterns)) if patterns else None

    def without_known(self, text: str) -> str:
        """For text that must keep working, such as a command to deploy with."""
        return self._known.sub(HIDDEN, text) if self._known else text

    def without_secrets(self, text: str) -> str:
        """For text that stays on this machine, where whole paths help."""
        return without_evident_secrets(self.without_known(text))

    def public(self, text: str) -> str:
        """For text that leaves this machine."""
        return without_folders(self.without_secrets(text))


def map_texts(value: Any, change: Callable[[str], str], keep: Collection[str] = ()) -> Any:
    """A JSON value with each text changed, apart from the keys of its objects, and the values of the keys in `keep`."""
    if isinstance(value, dict):
        return {key: item if key in keep else map_texts(item, change, keep) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_texts(item, change, keep) for item in value]
    return change(value) if isinstance(value, str) else value


def redact_error(error: BuildError, change: Callable[[str], str]) -> BuildError:
    """Change all the text of an error, in place."""
    error.what, error.fix, error.details = change(error.what), change(error.fix), map_texts(error.details, change)
    error.args = (error.what,)
    error.facts = map_texts(error.facts, change)
    return error


def is_secret_name(name: str) -> bool:
    """Whether an option, a variable or a parameter of this name holds a secret."""
    return bool(_SECRET_NAME.search(name[-32:]))


def is_secret_parameter(pair: str) -> bool:
    """Whether a `name=value` of an address's query may be a secret. In doubt it is."""
    name, _, value = pair.partition("=")
    if is_secret_name(name) or _SIGNATURE_NAME.search(name):
        return bool(value)
    return not is_selector(pair) and not _PLAIN_VALUE.fullmatch(value.strip("=") or name)


def secret_user_info(url: str) -> str:
    """An address's password, or its user name where that stands alone and so is a token."""
    user, _, password = REFERENCE.sub(lambda found: found[0].replace(":", "\0"), user_info(url)).partition(":")
    return (user if password in ("", "x-oauth-basic") else password).replace("\0", ":")


def without_evident_secrets(text: str) -> str:
    """Without the secrets that their place or their form gives away. It depends on nothing but the text."""
    text = _TOKEN.sub(HIDDEN, _URL.sub(lambda url: public_url(url[0]), text))
    for name in reversed(list(_NAMED_VALUE.finditer(text))):
        value = _VALUE.match(text, name.end()) if is_secret_name(name["option"] or name["setting"]) else None
        if value and not REFERENCE.fullmatch(value[0]):
            text = text[: value.start()] + HIDDEN + text[value.end() :]
    return text


def without_zoo_folder(text: str) -> str:
    """With paths inside the current folder made relative to it."""
    root = os.getcwd()
    if len(_SEPARATOR.findall(root)) < 2:  # it says nothing, and "/model/Conv" may be a node's name
        return text
    inside = rf"(?:file://)?{re.escape(root)}(?:([/\\])(?=[^\s'\"])|[/\\]?(?![\w-]|\.\w))"
    return re.sub(inside, lambda found: "" if found[1] else ".", text) if root in text else text


def without_folders(text: str) -> str:
    """With paths inside the zoo made relative to it, and this machine's other folders cut from theirs.

    Exporters give nodes names such as "/encoder/Conv", so only the file system can tell what is a folder.
    """
    text = without_zoo_folder(text)
    for start in reversed([found.start() for found in _PATH_START.finditer(text)]):
        ends: list[int] = []
        for separator in _SEPARATOR.finditer(text, start):
            if not os.path.isdir(text[start : separator.end()]):
                break
            ends.append(separator.end())
        if len(ends) > 2 or (len(ends) == 2 and _names_file(text, start, ends[1])):
            text = text[:start] + text[ends[-1] :]
    return text


def without_folder(argument: str) -> str:
    """A command's argument, with an absolute path in it cut down to the file's name."""
    return _ABSOLUTE_FOLDER.sub("", argument)


def public_arguments(arguments: Sequence[str]) -> list[str]:
    """The arguments without their secrets, and without the folders of this machine."""
    shown = []
    for previous, argument in pairwise(["", *arguments]):
        secret = _secret_argument(previous, argument)
        if secret and not REFERENCE.search(secret):
            shown.append(argument.removesuffix(secret) + HIDDEN)
        else:
            shown.append(without_folders(without_folder(without_evident_secrets(argument))))
    return shown


def _may_be_secret_variable(name: str) -> bool:
    """MY_TOKEN_READ and SERVICE_KEY hold secrets, and MY_TOKEN_PATH and CACHE_KEY do not: the value must tell."""
    beginnings = accumulate(name.split("_"), lambda start, word: f"{start}_{word}")
    return name.upper().endswith("_KEY") or any(map(is_secret_name, beginnings))


def _is_opaque(value: str) -> bool:
    """Too long to be a common word, which hiding would take out of every message."""
    return len(value) >= _SHORTEST_OPAQUE and not os.path.exists(value)


def _address_secrets(url: str) -> Iterator[str]:
    login = secret_user_info(url)
    if ":" in user_info(url) or _is_opaque(login):
        yield from (login, unquote(login))
    for pair in filter(is_secret_parameter, split_query(url)[1].removeprefix("?").split("&")):
        name, value = pair.partition("=")[0], pair.split("=", 1)[-1]
        if is_secret_name(name) or _SIGNATURE_NAME.search(name) or _is_opaque(value):
            yield from (value, unquote(value))


def _names_file(text: str, start: int, name_start: int) -> bool:
    name = _VALUE.match(text, name_start)
    return bool(name and os.path.lexists(text[start : name.end()].rstrip(".:;")))


def _secret_argument(previous: str, argument: str) -> str:
    """The end of an argument that is a secret, by what the argument begins with or by the option before it."""
    name, _, value = argument.partition("=")
    if previous.startswith("-") and "=" not in previous and is_secret_name(previous) and not argument.startswith("--"):
        return argument
    if value and re.fullmatch(r"[\w.-]+", name) and is_secret_name(name):
        return value
    if previous in ("-u", "--user", "--proxy-user") and (login := re.fullmatch(r"[^:/\\]{2,}:(.+)", argument)):
        return "" if REFERENCE.fullmatch(argument) else login[1]
    header = _HEADER.fullmatch(argument.removeprefix("--header="))
    return header[2] if header and is_secret_name(header[1]) else ""


def _secrets_in(arguments: Sequence[str]) -> Iterator[str]:
    for previous, argument in pairwise(["", *arguments]):
        yield _secret_argument(previous, argument)
        values = [os.environ.get(name, "") for name in REFERENCE.findall(argument)]
        yield from values
        for text in (argument, *values):
            yield from (secret for url in _URL.findall(text) for secret in _address_secrets(url))
        for name in _NAMED_VALUE.finditer(argument):  # in a shell's script, say
            if is_secret_name(name["option"] or name["setting"]) and (value := _VALUE.match(argument, name.end())):
                yield value[0]
        yield from _TOKEN.findall(argument)


def _spellings(secret: str) -> list[str]:
    """The forms in which a program may print a secret. Output is shown by the line, so each line is one too."""
    if REFERENCE.search(secret) or secret.lower() in ("true", "false", "none"):
        return []
    secret = secret.strip()
    escaped = [quote(os.fsencode(secret), safe=safe) for safe in ("", "/", "%:")] + [quote_plus(os.fsencode(secret))]
    forms = [secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], *escaped, *secret.splitlines()]
    return [form.strip() for form in forms if len(form.strip()) >= _SHORTEST_SECRET and len(secret) >= _SHORTEST_SECRET]
