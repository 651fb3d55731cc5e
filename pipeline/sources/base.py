"""What the engine asks of every kind of source."""

import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from pipeline.store.files import plain_name
from pipeline.util.settings import is_on
from pipeline.util.toml_text import toml_pairs

MODEL_SUFFIXES = (".onnx", ".onnxtxt")


class KeyBuilder(Protocol):
    """Collects what a fetch job depends on."""

    parts: dict[str, str]

    def add_file(self, path: str) -> None: ...

    def add_model(self, path: str) -> None:
        """A local model, with the files that hold its weights."""

    def add_command(self, arguments: Sequence[str], deps: Sequence[str]) -> None:
        """A command line, with the files that it names and the modules that those import."""


@dataclass(frozen=True, slots=True)
class Destination:
    """The folder of blobs into which a source brings its files, and what is known of those files beforehand."""

    folder: Path
    scratch: Path
    """A folder that does not exist yet, and is removed afterwards."""
    present: Mapping[str, str] = field(default_factory=dict)
    """Blobs known to lie whole in the folder: a pinned hash, or a local file's path, to its sha256."""
    hashed: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    """Local files that were hashed already, each with its stamp and the sha256 that it has under that stamp."""
    members: Mapping[str, Path] = field(default_factory=dict)
    """For a member of another source: the blob of each of that source's files."""
    executable: set[str] = field(default_factory=set)
    """The source adds the names of the files that are programs, since a blob has no mode of its own."""


@dataclass(frozen=True)
class Obtained:
    """A source's files, as blobs."""

    model: Path
    name: str
    """What messages call the model's file."""
    data_blob: Callable[[str], Path]
    """The blob for one of the model's external-data locations, given in its plain form."""
    samples: tuple[tuple[Path, ...], ...] = ()
    """The inputs of each test data set that lies beside the model in its archive."""


@dataclass(frozen=True, slots=True)
class Download:
    """A pinned file of a source."""

    sha256: str
    address: str
    """A hash of where it comes from, which no credential or signature goes into."""
    location: Mapping[str, str]
    """The keys with which artifact.json says where its source is."""
    shown: str
    """Its address as a message may give it."""


class Source(ABC):
    """A subclass is a frozen dataclass whose fields are the keys of its `source` table."""

    __slots__ = ()

    @abstractmethod
    def add_to_key(self, key: KeyBuilder) -> None:
        """Add all that decides which bytes arrive."""

    @abstractmethod
    def obtain(self, destination: Destination) -> Obtained:
        """Bring its model. This runs in a worker, as the next two do."""

    @abstractmethod
    def obtain_file(self, destination: Destination) -> Path:
        """Bring its one file, whatever that holds, and return the blob."""

    def obtain_members(self, destination: Destination) -> dict[str, Path]:
        """Bring each file of the archive or folder that it gives, and return their blobs by name."""
        raise NotImplementedError

    @abstractmethod
    def shown(self) -> str:
        """What messages call the file or folder that it gives."""

    @abstractmethod
    def provenance(self, model_sha256: str) -> dict[str, Any]:
        """Its entry in artifact.json, with no credential and no path of this machine."""

    def downloads(self) -> list[Download]:
        """Its pinned files, the model's own first."""
        return []

    def pins(self) -> list[str]:
        """The hashes that its downloads must have, the model's own first."""
        return list(dict.fromkeys(download.sha256 for download in self.downloads()))

    def offline_setting(self) -> str:
        """The environment variable that forbids its downloads, if one does."""
        return "ZOOMAKE_OFFLINE" if is_on("ZOOMAKE_OFFLINE") else ""

    def add_files_to_key(self, key: KeyBuilder) -> None:
        """Like `add_to_key`, where its bytes are not read as a model."""
        self.add_to_key(key)

    def split(self) -> tuple["Source", str]:
        """The source that gives all the files, and the member that this one picks from them, if any."""
        return self, ""

    def listed_data(self) -> Collection[str]:
        """The names of the weight files that it brings beside the model."""
        return ()

    def local_member(self, member: str) -> str:
        """The path of one of its members, if they lie on this machine as files."""
        return ""

    def local_model(self) -> str:
        """The model's path, if it is a file of the user's."""
        return ""

    def arguments(self) -> Sequence[str]:
        """Its texts that may hold a secret, as a command line would give them."""
        return ()

    def named_files(self) -> list[str]:
        """Its values that may name a file, which another task may have to make first."""
        return []


def unpinned_data(location: str) -> str:
    """The `data` key that lists a weight file whose hash is not known yet."""
    return toml_pairs({"data": {location: ""}})


def member_name(name: str) -> str:
    """The one spelling by which a member is known, whichever system packed it."""
    return unicodedata.normalize("NFC", plain_name(name))
