"""A bare `quantize` with calibration, beside each runtime's own quantizer: time, size and error."""

import hashlib
import os
import shutil
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from benchmarks import peers
from benchmarks.measure import run
from benchmarks.table import Table
from benchmarks.zoos import DOIT, SCRIPTS, write_zoo

Array = NDArray[Any]
Runner = Callable[[Array], Sequence[Array]]

_SEEN, _UNSEEN = ("astronaut", "coffee", "rocket"), ("camera", "chelsea")
_CROPS = 32
_HEAD = ("Model, runtime", "Beside", "FP32", "Time: ours, theirs", "Ratio", "MB: ours, theirs", "Error: ours, theirs")


@dataclass(frozen=True)
class Subject:
    name: str
    path: str
    """With the environment variable that leads to it."""
    input: str
    size: tuple[int, int]
    mean: Sequence[float]
    std: Sequence[float]
    backends: Sequence[str]
    parts: Callable[[Sequence[Array]], Mapping[str, Array]]
    """The outputs, divided into those whose errors can be added up."""


@dataclass(frozen=True)
class Runtime:
    peer: str
    open: Callable[[Path], Runner]
    """Loads the model in a folder, to run on one thread."""
    environment: str = "nncf"
    script: str = "quantize_by_peer.py"
    source: str = "onnx/model.onnx"
    """These three are the peer's. Its source is an FP32 artifact of ours."""


SUBJECTS = (
    Subject(
        "ResNet-50",
        "$ZOOMAKE_RESNET50",
        "pixel_values",
        (224, 224),
        (123.675, 116.28, 103.53),
        (58.395, 57.12, 57.375),
        ("onnxruntime", "openvino", "litert"),
        lambda outputs: {"logits": outputs[0]},
    ),
    Subject(
        "YOLO11n",
        "$ZOOMAKE_CORPUS/models/yolo11n.onnx",
        "images",
        (320, 320),
        (0,),
        (255,),
        ("onnxruntime", "openvino"),
        lambda outputs: {"scores": outputs[0][:, 4:], "boxes": outputs[0][:, :4]},
    ),
    Subject(
        "UltraFace",
        "$ZOOMAKE_CORPUS/models/ultraface-rfb-320.onnx",
        "input",
        (320, 240),
        (127,),
        (128,),
        ("onnxruntime", "openvino", "litert"),
        lambda outputs: {"scores": outputs[0], "boxes": outputs[1]},
    ),
)


def _in_onnxruntime(folder: Path) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    name = session.get_inputs()[0].name
    return lambda image: list(session.run(None, {name: image}))


def _in_openvino(folder: Path) -> Runner:
    import openvino

    config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False}
    request = openvino.Core().compile_model(folder / "model.xml", "CPU", config).create_infer_request()
    return lambda image: list(request.infer([image]).values())


def _in_litert(folder: Path) -> Runner:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_path=str(folder / "model.tflite"), num_threads=1)
    interpreter.allocate_tensors()
    (taken,), given = interpreter.get_input_details(), interpreter.get_output_details()

    def infer(image: Array) -> list[Array]:
        interpreter.set_tensor(taken["index"], image.transpose(0, 2, 3, 1))
        interpreter.invoke()
        return [interpreter.get_tensor(each["index"]) for each in given]

    return infer


RUNTIMES = {
    "onnxruntime": Runtime("quantize_static", _in_onnxruntime),
    "openvino": Runtime("NNCF", _in_openvino),
    "litert": Runtime(
        "ai-edge-quantizer", _in_litert, "ai-edge-quantizer", "quantize_tflite.py", "litert-fp32/model.tflite"
    ),
}


def compare(home: Path, peer_home: Path, rounds: int, table: Table) -> None:
    os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")
    home.mkdir(parents=True)
    has_peers = all(peers.programs(peer_home, runtime.environment) for runtime in RUNTIMES.values())
    if not has_peers or "ZOOMAKE_CORPUS" not in os.environ:
        table.notes.append("INT8 was left out: it needs `--peers`, and the models and photos in ZOOMAKE_CORPUS.")
        return
    rows = []
    for subject in SUBJECTS:
        if not os.path.isfile(os.path.expandvars(subject.path)):
            table.notes.append(f"{subject.name} was left out, since there is no {subject.path}.")
            continue
        zoo = home / subject.name
        build(subject, zoo)
        for backend in subject.backends:
            theirs = peers_result(RUNTIMES[backend], zoo, peer_home)
            folders = [zoo / f"dist/m/{backend}-fp32", zoo / f"dist/m/{backend}", theirs]
            rows.append(measure(subject, backend, folders, rounds))
            print(" ", *rows[-1], file=sys.stderr)
    table.add_apart(_HEAD, rows)


def crops(subject: Subject, photos: Sequence[str]) -> Array:
    """Seeded, each a batch of one."""
    rng, found = np.random.default_rng(0), []
    for number in range(_CROPS):
        with Image.open(Path(os.environ["ZOOMAKE_CORPUS"], f"photos/{photos[number % len(photos)]}.jpg")) as photo:
            share = rng.uniform(0.5, 1)
            left, top = rng.uniform(0, 1 - share, 2) * photo.size
            box = left, top, left + share * photo.width, top + share * photo.height
            pixels = np.asarray(photo.convert("RGB").resize(subject.size, box=box))
        found.append(((pixels - np.array(subject.mean)) / subject.std).transpose(2, 0, 1)[None])
    return np.array(found, np.float32)


def build(subject: Subject, zoo: Path) -> None:
    """Both sides start from the target `onnx`: the model with fixed shapes and constant weights."""
    prepare: list[Any] = [
        {"use": "set_input_shapes", "shapes": {subject.input: [1, 3, *subject.size[::-1]]}},
        {"use": "fold_constants", "freeze_inputs": True},
        {"use": "set_opset", "version": 18},
    ]
    targets: dict[str, Any] = {"onnx": {}}
    for backend in subject.backends:
        targets[backend] = {"steps": [{"use": "quantize", "calibration": "seen.npz"}]}
        targets[f"{backend}-fp32"] = {"backend": backend}
    source = {"path": os.path.expandvars(subject.path)}
    write_zoo(zoo, {"m": {"source": source, "verify": False, "steps": prepare, "targets": targets}})
    arrays: dict[str, Any] = {subject.input: crops(subject, _SEEN)}
    np.savez(zoo / "seen.npz", **arrays)
    run(DOIT, zoo)


def peers_result(runtime: Runtime, zoo: Path, peer_home: Path) -> Path:
    """It is kept between runs, by all that it depends on."""
    peer, script, programs = runtime.peer, SCRIPTS / runtime.script, peer_home / runtime.environment / "bin"
    source, samples = zoo / "dist/m" / runtime.source, zoo / "seen.npz"
    digest = hashlib.sha256(source.read_bytes() + script.read_bytes())
    with np.load(samples) as arrays:
        digest.update(next(iter(arrays.values())).tobytes())
    folder = programs.parent / "results" / f"{peer}-{digest.hexdigest()[:16]}"
    if not folder.exists():
        draft = zoo / peer
        draft.mkdir(exist_ok=True)
        run([programs / "python", script, peer, source, samples, draft], zoo)
        folder.parent.mkdir(exist_ok=True)
        shutil.move(draft, folder)
    return folder


def measure(subject: Subject, backend: str, folders: Sequence[Path], rounds: int) -> list[str]:
    """`folders` has the FP32 model, ours and theirs. They take turns, so a busy machine slows all three."""
    images, runners = crops(subject, _UNSEEN), [RUNTIMES[backend].open(folder) for folder in folders]
    exact, *rounded = ([subject.parts(runner(image)) for image in images] for runner in runners)
    seconds: list[list[float]] = [[] for _ in runners]
    for number in range(rounds):
        for runner, times in zip(runners, seconds, strict=True):
            runner(images[0])  # brings its weights back into the processor's cache
            started = time.process_time()
            runner(images[number % len(images)])
            times.append(time.process_time() - started)
    fp32, ours, theirs = (1000 * statistics.median(times) for times in seconds)
    sizes = (sum(file.stat().st_size for file in folder.glob("model.*")) / 1e6 for folder in folders[1:])
    errors = (f"{part} " + ", ".join(f"{_rms(exact, each, part):.2g}" for each in rounded) for part in exact[0])
    return [
        f"{subject.name}, {backend}",
        RUNTIMES[backend].peer,
        f"{fp32:.1f} ms",
        f"{ours:.1f}, {theirs:.1f} ms",
        f"{ours / theirs:.2f}",
        ", ".join(f"{size:.3g}" for size in sizes),
        "; ".join(errors),
    ]


def _rms(exact: Sequence[Mapping[str, Array]], rounded: Sequence[Mapping[str, Array]], part: str) -> float:
    squares = [np.mean(np.square(one[part] - other[part])) for one, other in zip(exact, rounded, strict=True)]
    return float(np.sqrt(np.mean(squares)))
