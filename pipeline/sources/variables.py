"""`{env:NAME}` in an address or in a command's arguments. It is filled in at the moment of use, and never stored."""

import os
import re
from urllib.parse import quote

from pipeline.errors import BuildError

REFERENCE = re.compile(r"\{env:([A-Za-z_][A-Za-z0-9_]*)\}")
_USER_INFO = re.compile(r"(?<=://)[^/?#]*(?=@)")


def value_of(name: str) -> str:
    if name not in os.environ:
        raise BuildError(
            f"the environment variable {name} is not set", fix=f"set {name}, which the manifest names as {{env:{name}}}"
        )
    return os.environ[name]


def fill_known(text: str) -> str:
    """The text with the values of those variables that are set."""
    return REFERENCE.sub(lambda found: os.environ.get(found[1], found[0]), text)


def fill_address(url: str) -> str:
    """The address to ask for. A user name or a password may hold "/", "@" and the like, which are escaped here."""

    def escaped(user_info: re.Match[str]) -> str:
        return REFERENCE.sub(lambda found: quote(_in_address(found), safe="%:"), user_info[0])

    return REFERENCE.sub(_in_address, _USER_INFO.sub(escaped, url, count=1))


def _in_address(reference: re.Match[str]) -> str:
    name = reference[1]
    if value := value_of(name).strip():
        return value
    # CI services set a secret that a job may not read to the empty text.
    raise BuildError(f"the environment variable {name} is empty", fix=f"give {name} the value that the address needs")
