"""One file among the several that a source gives, as an archive, a folder or an exporter does."""

import posixpath
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from pipeline.errors import BuildError, unknown
from pipeline.sources.base import MODEL_SUFFIXES, Destination, KeyBuilder, Obtained, Source, member_name, unpinned_data
from pipeline.sources.local import PathSource, copy_as_blob
from pipeline.util.text import abridged
from pipeline.util.toml_text import toml_value

_SAMPLE = re.compile(r"test_data_set_([0-9]{1,9})/input_([0-9]{1,9})\.pb")


class Members(Protocol):
    @property
    def name(self) -> str:
        """What messages call the whole."""

    @property
    def names(self) -> Collection[str]: ...

    def is_plain_file(self, name: str) -> bool: ...

    def extract(self, name: str) -> Path:
        """The blob of a member."""


@dataclass(frozen=True, slots=True)
class MemberSource(Source):
    """A job of its own obtains all the container's files, once for all who use one of them."""

    container: Source
    member: str
    """Empty for its only model."""

    def add_to_key(self, key: KeyBuilder) -> None:
        key.parts["the member"] = self.member

    def obtain(self, destination: Destination) -> Obtained:
        members = _Stored(self.container.shown(), destination)
        return model_in(members, self.member, {name: members.extract(name) for name in self.container.listed_data()})

    def obtain_file(self, destination: Destination) -> Path:
        members = _Stored(self.container.shown(), destination)
        return members.extract(require_member(members.name, members.names, self.member))

    def provenance(self, model_sha256: str) -> dict[str, Any]:
        return self.container.provenance(model_sha256) | ({"member": self.member} if self.member else {})

    def shown(self) -> str:
        return self.member

    def split(self) -> tuple[Source, str]:
        return self.container, self.member

    def names_used(self, names: Collection[str], weights: Mapping[str, Sequence[str]]) -> list[str]:
        """The container's files that its model consists of. `weights` lists the weight files of each model there."""
        member = member_name(self.member)
        if member not in weights:
            return sorted(names)  # which of them count is found out only when the model is read
        samples = _sample_sets(names, posixpath.dirname(member))
        used = [member, *weights[member], *self.container.listed_data(), *(name for each in samples for name in each)]
        return [name for name in used if name in names]


def member_of(source: Source, member: str) -> Source:
    """The source of one file of `source`. One that lies on this machine anyway is an ordinary local file."""
    container, _ = source.split()
    path = container.local_member(member)
    return PathSource(path) if path else MemberSource(container, member)


def model_in(members: Members, member: str, data: Mapping[str, Path]) -> Obtained:
    """Extract `member`, or else the only model. `data` holds the weight files that came beside the members."""
    member = require_member(members.name, members.names, member) if member else _only_model(members)
    model = members.extract(member)
    home, name = posixpath.split(member)

    def data_blob(location: str) -> Path:
        inside = member_name(posixpath.join(home, location))
        if location not in data and inside not in members.names:
            raise BuildError(
                f'{name} keeps weights in "{location}", and {members.name} has no "{inside}"',
                fix=f"if that file lies beside the archive, add {unpinned_data(location)} to the source",
            )
        return data.get(location) or members.extract(inside)

    sets = [names for names in _sample_sets(members.names, home) if all(map(members.is_plain_file, names))]
    return Obtained(model, name, data_blob, tuple(tuple(map(members.extract, names)) for names in sets))


def require_member(container: str, names: Collection[str], member: str) -> str:
    """The member's name as `names` spells it."""
    if (name := member_name(member)) not in names:
        raise unknown(f"member of {container}", name, names)
    return name


def models_among(names: Collection[str]) -> list[str]:
    return [name for name in _visible(names) if name.lower().endswith(MODEL_SUFFIXES)]


@dataclass(frozen=True)
class _Stored:
    """Members that another job has stored as blobs."""

    name: str
    destination: Destination

    @property
    def names(self) -> Collection[str]:
        return self.destination.members.keys()

    def is_plain_file(self, name: str) -> bool:
        return True

    def extract(self, name: str) -> Path:
        blob, folder = self.destination.members[name], self.destination.folder
        return blob if blob.parent == folder else copy_as_blob(blob, folder)  # onnx takes weights only from beside it


def _visible(names: Collection[str]) -> list[str]:
    """macOS packs a "._" file of attributes with each real one."""
    return [name for name in sorted(names) if not posixpath.basename(name).startswith("._")]


def _only_model(members: Members) -> str:
    names, models = _visible(members.names), models_among(members.names)
    if len(models) == 1:
        return models[0]
    if models:
        fix = f"choose one in the source, like member = {toml_value(models[0])}, or declare each under `parts`"
    elif any(name.endswith("/data.pkl") for name in names):
        fix = "this is a PyTorch checkpoint; export it with `export = true` or a `command` source"
    else:
        fix = "name the model with `member`, or check the address"
    what = f"{members.name} holds {len(models)} models" if models else f"{members.name} holds no .onnx file"
    raise BuildError(what, details=abridged([toml_value(name) for name in models or names]), fix=fix)


def _sample_sets(names: Collection[str], home: str) -> list[list[str]]:
    """The inputs of each test data set in the folder `home`."""
    prefix = posixpath.join(home, "")
    sets: dict[int, dict[int, str]] = {}
    for name in names:
        if name.startswith(prefix) and (match := _SAMPLE.fullmatch(name, len(prefix))):
            sets.setdefault(int(match[1]), {})[int(match[2])] = name
    return [[inputs[index] for index in sorted(inputs)] for _, inputs in sorted(sets.items())]
