"""Getting all the files of a `url` or `hf` source into a folder of blobs."""

import json
import os
import posixpath
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from pipeline.errors import BuildError, quoted, unknown
from pipeline.manifest.model import HubSource, UrlSource
from pipeline.sources.address import beside, file_name, hub_url
from pipeline.sources.archive import Archive, is_archive, member_name
from pipeline.store.files import blob_name
from pipeline.store.relative import leaves_folder, plain_name
from pipeline.store.sniff import describe_impostor, describe_stand_in

_MODEL_SUFFIXES = (".onnx", ".onnxtxt")
_SAMPLE = re.compile(r"test_data_set_([0-9]{1,9})/input_([0-9]{1,9})\.pb")
_MOST_NAMES_SHOWN = 20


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
    urls = [hub_url(source, source.file)] if isinstance(source, HubSource) else [source.url, *source.mirrors]
    member = source.member if isinstance(source, UrlSource) else ""
    name = file_name(urls[0])
    _download_all(source, urls, folder, set(present))
    blob = folder / blob_name(source.sha256)
    data = {plain_name(location): folder / blob_name(sha256) for location, sha256 in source.data.items()}
    if is_archive(blob):
        return _from_archive(Archive(blob, name, present), member, data)
    if member:
        what, fix = describe_impostor(blob) or ("it has no members", "remove `member`")
        raise BuildError(f"{name} is not a zip or tar archive: {what}", fix=fix)

    def data_blob(location: str) -> Path:
        if location not in data:
            raise BuildError(
                f'{name} keeps weights in "{location}", which its source does not list',
                details=[f"`data` lists {quoted(data)}"] if data else [],
                fix=f'add data = {{ {_toml(location)} = "" }} to the source; the next run prints the sha256 to fill in',
            )
        if data[location].stat().st_size and (found := describe_stand_in(data[location])):
            raise BuildError(f'"{location}" does not hold the weights of {name}: {found[0]}', fix=found[1])
        return data[location]

    return Obtained(blob, name, data_blob)


def hub_token() -> str:
    token = os.environ.get("HF_TOKEN", "").strip()
    if not re.fullmatch(r"[!-~]*", token):
        raise BuildError("HF_TOKEN holds a space or a character that no token has", fix="set it to the token alone")
    return token


def _download_all(source: UrlSource | HubSource, urls: list[str], folder: Path, present: set[str]) -> None:
    def fetch(addresses: list[str], sha256: str) -> str:
        if sha256 not in present:
            from pipeline.sources.download import download  # importing requests takes longer than a small build

            token = hub_token() if isinstance(source, HubSource) else ""
            sha256 = download(addresses, folder, sha256, token=token).sha256
            present.add(sha256)
        return sha256

    if outside := list(filter(leaves_folder, source.data)):
        raise BuildError(f"`data` names {quoted(outside)}, outside the model's folder", fix="name files beside it")
    sha256 = fetch(urls, source.sha256)
    data = {
        location: fetch([beside(url, plain_name(location)) for url in urls], expected)
        for location, expected in source.data.items()
    }
    unpinned = {location: data[location] for location, expected in source.data.items() if not expected}
    hashes = ([] if source.sha256 else [(file_name(urls[0]), sha256)]) + list(unpinned.items())
    if hashes:
        lines = [] if source.sha256 else [f'sha256 = "{sha256}"']
        if unpinned:
            entries = ", ".join(f'{_toml(location)} = "{real}"' for location, real in data.items())
            lines.append(f"data = {{ {entries} }}")
        raise BuildError(
            "the source gives no sha256 for a file that it downloads",
            details=[f"{name} has the sha256 {real}" for name, real in hashes],
            fix=f"if you trust the download, put this in the source: {', '.join(lines)}",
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
                fix=f'if that file lies beside the archive, add data = {{ {_toml(location)} = "" }} to the source',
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
    more = [f"and {len(listed) - _MOST_NAMES_SHOWN} more"] if len(listed) > _MOST_NAMES_SHOWN else []
    if models:
        fix = f"choose one in the source, like member = {_toml(models[0])}"
    elif any(name.endswith("/data.pkl") for name in names):
        fix = "this is a PyTorch checkpoint; export it to ONNX with a `command` source"
    else:
        fix = "name the model with `member`, or check the address"
    what = f"{archive.name} holds {len(models)} models" if models else f"{archive.name} holds no .onnx file"
    raise BuildError(what, details=[*map(_toml, listed[:_MOST_NAMES_SHOWN]), *more], fix=fix)


def _samples(archive: Archive, prefix: str) -> tuple[tuple[Path, ...], ...]:
    sets: dict[int, dict[int, str]] = {}
    for name in archive.names:
        if name.startswith(prefix) and (match := _SAMPLE.fullmatch(name, len(prefix))):
            sets.setdefault(int(match[1]), {})[int(match[2])] = name
    ordered = [[inputs[index] for index in sorted(inputs)] for _, inputs in sorted(sets.items())]
    return tuple(tuple(map(archive.extract, names)) for names in ordered if all(map(archive.is_plain_file, names)))


def _toml(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
