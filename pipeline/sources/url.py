"""The `url` source: a model, or an archive that holds one, at an HTTP(S) address."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pipeline.sources.address import file_selectors, public_url
from pipeline.sources.base import Source
from pipeline.sources.remote import RemoteSource


@dataclass(frozen=True, slots=True)
class UrlSource(RemoteSource):
    url: str
    sha256: str = ""
    mirrors: tuple[str, ...] = ()
    member: str = ""
    data: Mapping[str, str] = field(default_factory=dict)

    def model_addresses(self) -> list[str]:
        return [self.url, *self.mirrors]

    def arguments(self) -> Sequence[str]:
        return self.model_addresses()

    def identity(self) -> list[str]:
        return [public_url(self.url), *file_selectors(self.url)]

    def split(self) -> tuple[Source, str]:
        return replace(self, member=""), self.member

    def file_name_in_key(self) -> str:
        return self.member

    def public_location(self) -> dict[str, Any]:
        return {"url": public_url(self.url), "member": self.member}
