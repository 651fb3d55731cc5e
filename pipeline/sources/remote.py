"""What the sources that are downloaded have in common: pinned hashes, external weights and archives."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, ClassVar

from pipeline.errors import BuildError
from pipeline.sources.address import beside, file_name, public_url
from pipeline.sources.base import Destination, Download, KeyBuilder, Obtained, Source, unpinned_data
from pipeline.sources.member import model_in
from pipeline.store.digest import blob_name, hash_bytes
from pipeline.store.file_types import archive_format, describe_placeholder
from pipeline.util.text import quoted
from pipeline.util.toml_text import toml_pairs


class RemoteSource(Source):
    __slots__ = ()

    is_hub: ClassVar[bool] = False
    sha256: str
    """In lower case. Empty if the user gave none, which the download reports together with the real hash."""
    data: Mapping[str, str]
    """External weight files beside the model: relative name to sha256."""

    @abstractmethod
    def model_addresses(self) -> list[str]:
        """Where the model is, in the order to try."""

    @abstractmethod
    def identity(self) -> list[str]:
        """What tells its address from another's. Credentials and mirrors are no part of it."""

    @abstractmethod
    def file_name_in_key(self) -> str:
        """What decides, beside the hashes, which model is read from the download."""

    @abstractmethod
    def public_location(self) -> dict[str, Any]:
        """The keys that say where the model is, without any credential."""

    def token(self) -> str:
        return ""

    def downloads(self) -> list[Download]:
        place, location, url = self.identity(), self.public_location(), self.model_addresses()[0]
        location.pop("member", None)
        return [
            Download(pin, hash_bytes(ascii([*place, name]).encode()), location, public_url(beside(url, name)))
            for name, pin in [("", self.sha256), *self.data.items()]
            if pin
        ]

    def add_to_key(self, key: KeyBuilder) -> None:
        key.parts |= {"the source's sha256": self.sha256, "the model's file name": self.file_name_in_key()}
        key.parts["the source's address"] = hash_bytes(ascii(self.identity()).encode())
        key.parts |= {f"the sha256 of {name}": sha256 for name, sha256 in self.data.items()}

    def provenance(self, model_sha256: str) -> dict[str, Any]:
        keys = self.public_location() | {"sha256": self.sha256, "data": dict(sorted(self.data.items()))}
        return {name: value for name, value in keys.items() if value}

    def download(
        self,
        folder: Path,
        data_file: str = "",
        sha256: str = "",
        on_headers: Callable[[Mapping[str, str]], None] | None = None,
    ) -> str:
        """Download the model, or a file beside it, as a blob. Returns its hash, which must be `sha256` if given."""
        from pipeline.sources.download import download  # importing requests takes longer than a small build

        return download(
            self.model_addresses(),
            folder,
            sha256,
            data_file=data_file,
            token=self.token(),
            offline=self.offline_setting(),
            is_hub=self.is_hub,
            on_headers=on_headers,
        )

    def obtain(self, destination: Destination) -> Obtained:
        blob, data = self._download_all(destination)
        name, member = self.shown(), self.split()[1]
        if archive_format(blob) or member:
            from pipeline.sources.archive import Archive  # zipfile and tarfile are slow to import

            archive = Archive(blob, name, destination.folder, set(destination.present.values()))
            return model_in(archive, member, data)

        def data_blob(location: str) -> Path:
            if location not in data:
                raise BuildError(
                    f'{name} keeps weights in "{location}", which its source does not list',
                    details=[f"`data` lists {quoted(data)}"] if data else [],
                    fix=f"add {unpinned_data(location)} to the source; the next run prints the sha256 to fill in",
                )
            if data[location].stat().st_size and (found := describe_placeholder(data[location])):
                raise BuildError(f'"{location}" does not hold the weights of {name}: {found[0]}', fix=found[1])
            return data[location]

        return Obtained(blob, name, data_blob)

    def obtain_file(self, destination: Destination) -> Path:
        return self._download_all(destination)[0]

    def obtain_members(self, destination: Destination) -> dict[str, Path]:
        from pipeline.sources.archive import Archive

        blob, data = self._download_all(destination)
        archive = Archive(blob, self.shown(), destination.folder, set(destination.present.values()))
        return archive.extract_all(destination.executable) | data

    def shown(self) -> str:
        return file_name(self.model_addresses()[0])

    def listed_data(self) -> Collection[str]:
        return self.data.keys()

    def _download_all(self, destination: Destination) -> tuple[Path, dict[str, Path]]:
        """The blob of its own file, and those of the weight files beside that."""
        folder, present = destination.folder, set(destination.present.values())

        def fetch(location: str, sha256: str) -> str:
            if sha256 not in present:
                sha256 = self.download(folder, location, sha256)
                present.add(sha256)
            return sha256

        sha256 = fetch("", self.sha256)
        data = {location: fetch(location, expected) for location, expected in self.data.items()}
        unpinned = {location: data[location] for location, expected in self.data.items() if not expected}
        hashes = ([] if self.sha256 else [(self.shown(), sha256)]) + list(unpinned.items())
        if hashes:
            keys: dict[str, object] = {} if self.sha256 else {"sha256": sha256}
            keys |= {"data": data} if unpinned else {}
            pins = toml_pairs(keys)
            raise BuildError(
                "the source gives no sha256 for a file that it downloads",
                details=[f"{name} has the sha256 {real}" for name, real in hashes],
                fix=f"if you trust the download, run `zoomake pin MODEL`, or put this in the source: {pins}",
            )
        return folder / blob_name(sha256), {location: folder / blob_name(pin) for location, pin in data.items()}
