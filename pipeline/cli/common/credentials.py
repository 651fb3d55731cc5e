"""Writing an address into the manifest with `{env:NAME}` in place of each password and token."""

import os
import re
from urllib.parse import unquote

from pipeline.sources.address import split_query, user_info
from pipeline.sources.redaction import HIDDEN, Redactor, is_secret_name, is_secret_parameter, secret_user_info
from pipeline.sources.variables import REFERENCE

_FOLDER = re.compile(r"(?<=[^/]/)[\w.~-]{12,}(?=/)")
"""One in an address's path that is too long to equal a secret by chance."""


def with_references(url: str, model: str) -> tuple[str, dict[str, str]]:
    """The address, and what each variable in it stands for. The fragment, which no server gets, is dropped."""
    variables: dict[str, str] = {}

    def reference(secret: str, kind: str, meaning: str) -> str:
        if REFERENCE.search(secret):
            return secret
        # With "URL" in it, a model called "hf" does not get the Hub's own HF_TOKEN.
        name = re.sub(r"[^A-Z0-9]+|^(?=[0-9])", "_", f"{model}_URL_{kind}".upper())
        name = _variable_holding(secret) or (f"{name}_{len(variables) + 1}" if name in variables else name)
        variables[name] = meaning
        return f"{{env:{name}}}"

    def folder(name: re.Match[str]) -> str:
        """Its place says nothing, and a commit looks as random as a token. So only a known value or form counts."""
        is_token = Redactor().without_secrets(name[0]) == HIDDEN
        return reference(name[0], "PATH_TOKEN", "the token in the address's path") if is_token else name[0]

    base, query = split_query(url)
    if secret := secret_user_info(url):
        login = user_info(url)
        if login.endswith(f":{secret}"):
            written = login.removesuffix(secret) + reference(secret, "PASSWORD", "the address's password")
        else:
            written = reference(secret, "TOKEN", "the token before the address's host") + login.removeprefix(secret)
        base = base.replace(f"://{login}@", f"://{written}@", 1)
    base = _FOLDER.sub(folder, base)
    pairs = query.removeprefix("?").split("&")
    for number, pair in enumerate(pairs):
        if is_secret_parameter(pair):
            key, equals, value = pair.partition("=") if "=" in pair.rstrip("=") else ("", "", pair)
            meaning = f'the value of "{key}" in the address' if key else "the token in the address's query"
            pairs[number] = key + equals + reference(value, key or "QUERY", meaning)
    return base + ("?" + "&".join(pairs) if query else ""), variables


def _variable_holding(secret: str) -> str:
    """The user's own variable, if the shell took the secret from one."""
    holders = (name for name, value in sorted(os.environ.items()) if value in (secret, unquote(secret)))
    return next((name for name in holders if is_secret_name(name) and REFERENCE.fullmatch(f"{{env:{name}}}")), "")
