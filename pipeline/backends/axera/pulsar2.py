"""The files that Pulsar2 builds from: its config, and a calibration archive for each input."""

import io
import tarfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.backends.base import TargetModel
from pipeline.backends.registry import MODEL_FILE
from pipeline.data.samples import read_samples
from pipeline.errors import BuildError, unknown
from pipeline.graph.interface import fed_inputs
from pipeline.onnx_io.weights import Array
from pipeline.store.digest import hash_file, write_atomically
from pipeline.store.files import json_bytes

CONFIG_FILE = "pulsar2.json"
CALIBRATION_FILE = "calibration.tar"
OUTPUT_FOLDER = "out"

_NPU_MODES = {"ax637": ("NPU1",), "ax620e": ("NPU1", "NPU2"), "ax650": ("NPU1", "NPU2", "NPU3")}
_ALL_SAMPLES = -1
_EVERY_TENSOR = "DEFAULT"

Entry = Mapping[str, Any]


def command(target: TargetModel) -> list[str]:
    files = {"input": MODEL_FILE, "output_dir": OUTPUT_FOLDER, "config": CONFIG_FILE}
    pairs = [("target_hardware", target.backend.upper()), *((key, target.file(name)) for key, name in files.items())]
    return ["pulsar2", "build", *(part for option, value in pairs for part in (f"--{option}", value))]


def config(target: TargetModel, samples: int = _ALL_SAMPLES) -> dict[str, Any]:
    """Our config with the user's merged into it. Raises on a mistake in theirs."""
    input_configs: list[Entry] = [
        {"tensor_name": name, "calibration_dataset": file, "calibration_format": "Numpy", "calibration_size": samples}
        for name, file in _archives(target).items()
    ]
    ours = {
        "model_type": "ONNX",
        "npu_mode": "NPU1",
        "quant": {"input_configs": input_configs, "calibration_method": "MinMax"},
    }
    merged: dict[str, Any] = _merged(ours, target.options.get("config") or {})
    theirs = _entries(merged["quant"], "input_configs")
    if theirs is not input_configs:
        calibrated = bool(target.options.get("calibration"))
        merged["quant"]["input_configs"] = _input_configs(input_configs, theirs, calibrated=calibrated)
    _check(target, merged)
    return merged


def own_archives(target: TargetModel, merged: Mapping[str, Any]) -> list[str]:
    """The archives of ours that the config still reads."""
    entries = _entries(merged["quant"], "input_configs")
    named = [entry.get("calibration_dataset") for entry in entries if entry.get("calibration_format") == "Numpy"]
    return [file for file in _archives(target).values() if file in named]


def unread_archives(target: TargetModel, merged: Mapping[str, Any]) -> list[str]:
    return [file for file in _archives(target).values() if file not in own_archives(target, merged)]


def write_files(target: TargetModel, folder: Path) -> dict[str, str]:
    files, count = {}, _ALL_SAMPLES
    if calibration := target.options.get("calibration"):
        samples = read_samples(calibration, target.model)
        count = len(samples)
        for name, file in _archives(target).items():
            _write_archive(folder / file, (sample[name] for sample in samples), name)
            files[file] = hash_file(folder / file)
    document = json_bytes(config(target, count))
    config_file = target.file(CONFIG_FILE)
    return {config_file: write_atomically(folder / config_file, document), **files}


def _archives(target: TargetModel) -> dict[str, str]:
    """Each input's archive. They are numbered, since a tensor's name may be no file name."""
    first = target.file(CALIBRATION_FILE)
    stem, _, suffix = first.rpartition(".")
    inputs = enumerate(fed_inputs(target.model.graph), 1)
    return {value.name: first if number == 1 else f"{stem}-{number}.{suffix}" for number, value in inputs}


def _write_archive(path: Path, arrays: Iterable[Array], name: str) -> None:
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as archive:
        for index, array in enumerate(arrays):
            if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
                raise BuildError(
                    f'calibration sample {index + 1} of "{name}" does not consist of finite, plain numbers',
                    fix="calibrate with real inputs, preprocessed as the model expects them",
                )
            content = io.BytesIO()
            np.save(content, np.asarray(array, order="C"), allow_pickle=False)
            member = tarfile.TarInfo(f"{index:06}.npy")  # which has no time and no owner
            member.size = content.tell()
            content.seek(0)
            archive.addfile(member, content)


def _merged(ours: Any, theirs: Any) -> Any:
    """Tables merge key by key. Anything else of theirs replaces ours."""
    if not isinstance(theirs, Mapping):
        return theirs
    base = ours if isinstance(ours, Mapping) else {}
    return {**base, **{key: _merged(base.get(key), value) for key, value in theirs.items()}}


def _input_configs(ours: list[Entry], theirs: Sequence[Entry], *, calibrated: bool) -> list[Entry]:
    """Their entries, completed from ours for the same tensor. DEFAULT stands for each input that has no entry."""
    by_tensor = {entry["tensor_name"]: entry for entry in ours}
    named = [str(entry.get("tensor_name", _EVERY_TENSOR)) for entry in theirs]
    rest = [entry for name, entry in by_tensor.items() if name not in named]
    our_archives = [entry["calibration_dataset"] for entry in ours] if calibrated else []
    merged: list[Entry] = []
    for name, entry in zip(named, theirs, strict=True):
        if "calibration_dataset" in entry and entry["calibration_dataset"] not in our_archives:
            merged.append({"tensor_name": name, **entry})  # Pulsar2's own defaults, which are for images, apply
        elif name != _EVERY_TENSOR:
            merged.append({**by_tensor.get(name, {}), **entry})
        elif len(ours) == 1:
            merged.append({**ours[0], **entry})
        else:
            merged += [{**each, **entry, "tensor_name": each["tensor_name"]} for each in rest]
    return merged if _EVERY_TENSOR in named else [*merged, *rest]


def _check(target: TargetModel, merged: Mapping[str, Any]) -> None:
    try:
        json_bytes(merged)
    except (TypeError, ValueError):
        raise BuildError(
            "the option config holds a date, a time, nan or inf, which JSON has no way to write",
            fix="put that value in quotes, or remove it",
        ) from None
    modes = _NPU_MODES[target.backend]
    if merged["npu_mode"] not in modes:
        what = f'{target.backend.upper()} has no npu_mode "{merged["npu_mode"]}"'
        raise BuildError(what, fix=f"in the option config, use {' or '.join(modes)}")
    for entry in _entries(merged["quant"], "input_configs") if target.options.get("calibration") else ():
        archive, form = entry.get("calibration_dataset"), entry.get("calibration_format")
        if archive in _archives(target).values() and form != "Numpy":
            raise BuildError(
                f'the option config has Pulsar2 read {archive} as "{form}", but it holds .npy files',
                fix="remove calibration_format, or name an archive of your own as calibration_dataset",
            )
    inputs, outputs = list(_archives(target)), [value.name for value in target.model.graph.output]
    for table, key, kind, known in (
        (merged["quant"], "input_configs", "input", inputs),
        (merged, "input_processors", "input", inputs),
        (merged, "output_processors", "output", outputs),
    ):
        for entry in _entries(table, key):
            if (name := str(entry.get("tensor_name", _EVERY_TENSOR))) not in (_EVERY_TENSOR, *known):
                raise unknown(kind, name, known, named_by=f"{key} in the option config")


def _entries(table: Any, key: str) -> list[Entry]:
    entries = table.get(key, []) if isinstance(table, Mapping) else None
    if not isinstance(entries, list) or not all(isinstance(entry, Mapping) for entry in entries):
        raise BuildError(
            f"in the option config, {key} is not a list of tables, or is not in a table",
            fix=f'write it as {key} = [{{ tensor_name = "...", ... }}]',
        )
    return entries
