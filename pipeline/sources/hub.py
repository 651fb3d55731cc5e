"""The `hf` source: a file in a repository of the Hugging Face Hub."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from pipeline.errors import BuildError
from pipeline.sources.remote import RemoteSource
from pipeline.util.settings import setting

_DEFAULT_ENDPOINT = "https://huggingface.co"


@dataclass(frozen=True, slots=True)
class HubSource(RemoteSource):
    hf: str
    file: str
    revision: str = "main"
    sha256: str = ""
    data: Mapping[str, str] = field(default_factory=dict)

    def model_addresses(self) -> list[str]:
        endpoint = setting("HF_ENDPOINT").rstrip("/") or _DEFAULT_ENDPOINT
        return [f"{endpoint}/{quote(self.hf)}/resolve/{quote(self.revision, safe='')}/{quote(self.file)}"]

    def identity(self) -> list[str]:
        return [self.hf, self.revision, self.file]  # another endpoint is a mirror

    def token(self) -> str:
        token = setting("HF_TOKEN")
        if not re.fullmatch(r"[!-~]*", token):
            raise BuildError("HF_TOKEN holds a space or a character that no token has", fix="set it to the token alone")
        return token

    def file_name_in_key(self) -> str:
        return self.file

    def public_location(self) -> dict[str, Any]:
        return {"hf": self.hf, "file": self.file, "revision": self.revision}
