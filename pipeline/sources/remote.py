"""Getting all the files of a `url` or `hf` source into a folder of blobs."""

import posixpath
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from pipeline.errors import BuildError, unknown
from pipeline.manifest.model import HubSource, UrlSource
from pipeline.sources.address import addresses_of, file_name, token_for
from pipeline.sources.archive import Archive, member_name
from pipeline.store.digest import blob_name
from pipeline.store.file_types import archive_format, describe_placeholder, describe_wrong_format
from pipeline.util.text import abridged, quoted
from pipeline.util.toml_text import toml_pairs, toml_value

_MODEL_SUFFIXES = (".onnx", ".onnxtxt")
_SAMPLE = re.compile(r"test_data_set_([0-9]{1,9})/input_([0-9]{1,9})\.pb")


@dataclass(frozen=True)
class Obtained:
    model: Path
    name: str
    """The model's own file name."""
    data_blob: Callable[[str], Path]
    """The blob for one of the model's external-data locations, given in its plain form."""
    samples: tuple[tuple[Path, ...], ...] = ()
    """The inputs of each test data set that lies beside the model in its archive."""


def obtain(source: UrlSource | HubSource, folder: Path, present: Collection[str]) -> Obtained:
    """Download what the source names, except the blobs of `present`, which are known to lie in `folder`."""
    member = source.member if isinstance(source, UrlSource) else ""
    name = file_name(addresses_of(source)[0])
    _download_all(source, folder, set(present))
    blob = folder / blob_name(source.sha256)
    data = {location: folder / blob_name(sha256) for location, sha256 in source.data.items()}
    if archive_format(blob):
        return _from_archive(Archive(blob, name, present), member, data)
    if member:
        what, fix = describe_wrong_format(blob) or ("it has no members", "remove `member`")
        raise BuildError(f"{name} is not a zip or tar archive: {what}", fix=fix)

    def data_blob(location: str) -> Path:
        if location not in data:
            raise BuildError(
                f'{name} keeps weights in "{location}", which its source does not list',
                details=[f"`data` lists {quoted(data)}"] if data else [],
                fix=f"add {_unpinned(location)} to the source; the next run prints the sha256 to fill in",
            )
        if data[location].stat().st_size and (found := describe_placeholder(data[location])):
            raise BuildError(f'"{location}" does not hold the weights of {name}: {found[0]}', fix=found[1])
        return data[location]

    return Obtained(blob, name, data_blob)


def _download_all(source: UrlSource | HubSource, folder: Path, present: set[str]) -> None:
    def fetch(location: str, sha256: str) -> str:
        if sha256 not in present:
            from pipeline.sources.download import download  # importing requests takes longer than a small build

            sha256 = download(addresses_of(source, location), folder, sha256, token=token_for(source))
            present.add(sha256)
        return sha256

    sha256 = fetch("", source.sha256)
    data = {location: fetch(location, expected) for location, expected in source.data.items()}
    unpinned = {location: data[location] for location, expected in source.data.items() if not expected}
    hashes = ([] if source.sha256 else [(file_name(addresses_of(source)[0]), sha256)]) + list(unpinned.items())
    if hashes:
        keys: dict[str, object] = {} if source.sha256 else {"sha256": sha256}
        keys |= {"data": data} if unpinned else {}
        raise BuildError(
            "the source gives no sha256 for a file that it downloads",
            details=[f"{name} has the sha256 {real}" for name, real in hashes],
            fix=f"if you trust the download, run `zoomake pin MODEL`, or put this in the source: {toml_pairs(keys)}",
        )


def _from_archive(archive: Archive, member: str, data: Mapping[str, Path]) -> Obtained:
    member = member_name(member) if member else _only_model(archive)
    if member not in archive.names:
        raise unknown(f"member of {archive.name}", member, archive.names)
    model = archive.extract(member)
    home, name = posixpath.split(member)

    def data_blob(location: str) -> Path:
        inside = member_name(posixpath.join(home, location))
        if location not in data and inside not in archive.names:
            raise BuildError(
                f'{name} keeps weights in "{location}", and {archive.name} has no "{inside}"',
                fix=f"if that file lies beside the archive, add {_unpinned(location)} to the source",
            )
        return data.get(location) or archive.extract(inside)

    return Obtained(model, name, data_blob, _samples(archive, posixpath.join(home, "")))


def _only_model(archive: Archive) -> str:
    # macOS packs a "._" file of attributes with each real one.
    names = [name for name in sorted(archive.names) if not posixpath.basename(name).startswith("._")]
    models = [name for name in names if name.lower().endswith(_MODEL_SUFFIXES)]
    if len(models) == 1:
        return models[0]
    listed = models or names
    if models:
        fix = f"choose one in the source, like member = {toml_value(models[0])}"
    elif any(name.endswith("/data.pkl") for name in names):
        fix = "this is a PyTorch checkpoint; export it to ONNX with a `command` source"
    else:
        fix = "name the model with `member`, or check the address"
    what = f"{archive.name} holds {len(models)} models" if models else f"{archive.name} holds no .onnx file"
    raise BuildError(what, details=abridged([toml_value(name) for name in listed]), fix=fix)


def _samples(archive: Archive, prefix: str) -> tuple[tuple[Path, ...], ...]:
    sets: dict[int, dict[int, str]] = {}
    for name in archive.names:
        if name.startswith(prefix) and (match := _SAMPLE.fullmatch(name, len(prefix))):
            sets.setdefault(int(match[1]), {})[int(match[2])] = name
    ordered = [[inputs[index] for index in sorted(inputs)] for _, inputs in sorted(sets.items())]
    return tuple(tuple(map(archive.extract, names)) for names in ordered if all(map(archive.is_plain_file, names)))


def _unpinned(location: str) -> str:
    return toml_pairs({"data": {location: ""}})
