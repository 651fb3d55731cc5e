"""What `zoomake optimize` finds: its time beside FP32's, and its score on samples that the search never saw."""

import json
import os
import re
import shutil
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import onnx
import tomlkit

from benchmarks import int8, peers
from benchmarks.measure import run
from benchmarks.table import Table
from benchmarks.zoos import DOIT, SCRIPTS, write_zoo
from pipeline.data.decoder import Decoder, Signature, State

Feed = Mapping[str, Any]
Runner = Callable[[Feed], dict[str, Any]]

_ZOOMAKE = [sys.executable, "-m", "pipeline.cli"]
_SEARCH_SECONDS = 480
"""The last checks come after this limit, and must fit into ten minutes too."""
_HEAD = ("Model, runtime", "Gate", "Goal", "Time", "Unseen score", "Steps found", "Search")
_SPOKEN = Path(__file__).with_name("spoken.txt")
_TOKENS, _SPOKEN_TOKENS = 32, 12


@dataclass(frozen=True)
class Row:
    title: str
    model: str
    """A repository of the Hub, or a file."""
    backend: str
    gate: Mapping[str, Any]
    goal: float
    """The share of FP32's time."""
    samples: Callable[[Path, str], dict[str, Any]]
    """Writes the "seen" or the "unseen" ones into a zoo. Returns their data set, which is empty for an .npz."""
    has_peer: bool = False


def _photos(name: str) -> Callable[[Path, str], dict[str, Any]]:
    def write(zoo: Path, kind: str) -> dict[str, Any]:
        subject = next(each for each in int8.SUBJECTS if each.name == name)
        photos = ("astronaut", "coffee", "rocket") if kind == "seen" else ("camera", "chelsea")
        arrays: dict[str, Any] = {subject.input: int8.crops(subject, photos)}
        np.savez(zoo / f"{kind}.npz", **arrays)
        return {}

    return write


def _sentences(kind: str, count: int, length: str) -> list[str]:
    """From Python's own help."""
    text = " ".join(" ".join(topics.values()).split())
    return list(dict.fromkeys(re.findall(rf"[A-Z][a-z ,]{{{length}}}\.", text)))[kind == "unseen" :: 2][:count]


def _text(count: int, length: str) -> Callable[[Path, str], dict[str, Any]]:
    def write(zoo: Path, kind: str) -> dict[str, Any]:
        (zoo / f"{kind}.txt").write_text("\n".join(_sentences(kind, count, length)))
        return {"text": f"{kind}.txt"}

    return write


def _speech(zoo: Path, kind: str) -> dict[str, Any]:
    (zoo / kind).mkdir()
    for number, sentence in enumerate(_SPOKEN.read_text().splitlines()[kind == "unseen" :: 2]):
        (zoo / kind / f"{number}.txt").write_text(sentence)
        run(["espeak-ng", "-v", "en-us", "-s", "150", "-w", f"{kind}/{number}.wav", sentence], zoo)
    return {"audio": kind}


_MINILM, _COSINE = "Xenova/all-MiniLM-L6-v2", {"metric": "cosine", "min": 0.99}
ROWS = {
    "ultraface": Row(
        "UltraFace",
        "$ZOOMAKE_CORPUS/models/ultraface-rfb-320.onnx",
        "onnxruntime",
        {"metric": "cosine", "output": "scores", "min": 0.999},
        1,
        _photos("UltraFace"),
    ),
    "minilm": Row("MiniLM", _MINILM, "onnxruntime", _COSINE, 0.55, _text(48, "60,200"), has_peer=True),
    "minilm-openvino": Row("MiniLM", _MINILM, "openvino", _COSINE, 0.7, _text(48, "60,200")),
    "resnet": Row(
        "ResNet-50",
        "microsoft/resnet-50",
        "onnxruntime",
        {"metric": "cosine", "min": 0.9993},
        0.5,
        _photos("ResNet-50"),
        has_peer=True,
    ),
    "whisper": Row(
        "Whisper-tiny", "openai/whisper-tiny", "onnxruntime", {"metric": "wer", "max_drop": 0.02}, 0.7, _speech
    ),
    "smollm2": Row(
        "SmolLM2-135M",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "onnxruntime",
        {"metric": "perplexity", "max_drop": "5%"},
        0.6,
        _text(16, "90,200"),
    ),
}


def compare(home: Path, peer_home: Path, rounds: int, table: Table, names: Sequence[str] = tuple(ROWS)) -> None:
    os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")
    home.mkdir(parents=True)
    if "ZOOMAKE_CORPUS" not in os.environ or not shutil.which("espeak-ng"):
        table.notes.append("`optimize` was left out: it needs espeak-ng, and the photos in ZOOMAKE_CORPUS.")
        return
    olive, lines = peers.programs(peer_home, "olive"), []
    for name in names:
        row, zoo = ROWS[name], home / name
        lines.append(_search(row, zoo, _source(row, home), rounds))
        print(" ", *lines[-1], sep=" | ", file=sys.stderr)
        if row.has_peer and olive:
            lines.append(_by_olive(row, zoo, olive, rounds))
            print(" ", *lines[-1], sep=" | ", file=sys.stderr)
        elif row.has_peer:
            table.notes.append(f"Olive was left out beside {row.title}; `--peers` installs it.")
    table.add_apart(_HEAD, lines)


def _source(row: Row, home: Path) -> Path:
    """A file, or a folder with side files. ZOOMAKE_EXPORTS may hold one by the repository's name, exported before."""
    name = row.model.rpartition("/")[2]
    for path in (Path(os.path.expandvars(row.model)), Path(os.environ.get("ZOOMAKE_EXPORTS", home), name)):
        if path.exists():
            return path
    zoo = home / "exports"
    if not zoo.exists():
        write_zoo(zoo, {})
        run([*_ZOOMAKE, "install", "export"], zoo)
    if not (folder := zoo / "dist" / name.lower() / "onnx").exists():
        run([*_ZOOMAKE, "add", row.model], zoo)
        run(DOIT, zoo)
    return folder


def _manifest(row: Row, zoo: Path, source: Path) -> dict[str, Any]:
    data = {kind: row.samples(zoo, kind) for kind in ("seen", "unseen")}
    graphs = sorted(source.glob("*.onnx")) if source.is_dir() else [source]
    sources = {graph.stem: {"source": {"path": str(graph)}} for graph in graphs}
    model: dict[str, Any] = {"parts": sources} if len(graphs) > 1 else sources.popitem()[1]
    side_files = (file for file in source.glob("*.json") if file.stem not in ("artifact", "checks"))
    model["files"] = {file.name: {"path": str(file)} for file in side_files}
    inputs = "data:seen" if data["seen"] else "seen.npz"
    model |= {"verify": {"inputs": inputs}, "budget": {"threads": 1}}
    found = {"backend": row.backend, "accuracy": {"inputs": inputs, **row.gate}}
    model["targets"] = {"fp32": {"backend": row.backend, "verify": False}, "found": found}
    return {"data": {kind: table for kind, table in data.items() if table}, "models": {"m": model}}


def _search(row: Row, zoo: Path, source: Path, rounds: int) -> list[str]:
    write_zoo(zoo, {})
    manifest, path = _manifest(row, zoo, source), zoo / "models.toml"
    gate = manifest["models"]["m"]["targets"]["found"]["accuracy"]
    path.write_text(tomlkit.dumps(manifest))
    command = [*_ZOOMAKE, "optimize", "m:found", "--time-limit", f"{_SEARCH_SECONDS}s", "--json"]
    spent = _spent(command, zoo)
    log = shutil.copyfile(zoo / "bench.log", zoo / "search.log").read_text()
    parts = json.JSONDecoder().raw_decode(log[log.index('{\n  "format"') :])[0]["parts"]
    score = _score(zoo, tomlkit.parse(path.read_text()).unwrap(), gate["inputs"].replace("seen", "unseen"))
    steps = "; ".join(f"{part['part']}: " * bool(part["part"]) + part["best"]["name"] for part in parts)
    bound = ", ".join(f"{key} {gate[key]}" for key in ("min", "max_drop") if key in gate)
    figures = _time_share(row, zoo, zoo / "dist/m/found", rounds), _score_text(score), steps, spent
    return [f"{row.title}, {row.backend}", f"{gate['metric']}, {bound}", f"{row.goal}", *figures]


def _spent(command: Sequence[str | Path], zoo: Path) -> str:
    return f"{run(command, zoo)[0]:.0f} s"


def _score(zoo: Path, manifest: dict[str, Any], inputs: str) -> dict[str, Any]:
    """Build both targets, and score the one that is searched on these samples, with no bound."""
    copy = json.loads(json.dumps(manifest))
    found = copy["models"]["m"]["targets"]["found"]
    settings = {key: value for key, value in found["accuracy"].items() if key in ("metric", "output")}
    found |= {"verify": False, "accuracy": {"inputs": inputs, **settings}}
    (zoo / "models.toml").write_text(tomlkit.dumps(copy))
    run(["env", "ZOOMAKE_UNTIMED=1", *DOIT], zoo)
    return dict(json.loads((zoo / "dist/m/found/checks.json").read_text())["accuracy"])


def _score_text(score: Mapping[str, Any]) -> str:
    return f"{score['artifact']:.5g}" + (f" (FP32 {score['source']:.5g})" if score["labelled"] else "")


def _open(backend: str, file: Path) -> Runner:
    """On one thread."""
    if backend == "openvino":
        import openvino

        config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False}
        request = openvino.Core().compile_model(file.with_suffix(".xml"), "CPU", config).create_infer_request()
        return lambda feed: {port.any_name: value for port, value in request.infer(dict(feed)).items()}
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(file, options)
    names = [output.name for output in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(None, dict(feed)), strict=True))


def _workload(row: Row, zoo: Path, folder: Path) -> Callable[[], object]:
    """One image; one sentence; a clip's encoding and twelve tokens; or one token after a prompt."""
    metric = row.gate["metric"]
    if metric == "cosine":
        model = _open(row.backend, folder / "model.onnx")
        feed = _first_feed(zoo)
        return lambda: model(feed)
    file = folder / ("decoder_model_merged.onnx" if metric == "wer" else "model.onnx")
    model, decoder = _open(row.backend, file), Decoder.of(Signature.of(onnx.load(file, load_external_data=False)))
    assert decoder

    def advance(tokens: list[int], state: State) -> State:
        return decoder.advance(tokens, state, model(decoder.feed(tokens, state)))

    if metric == "perplexity":
        prompted = advance([1000] * _TOKENS, State())
        return lambda: advance([1000], prompted)
    encoder = _open(row.backend, folder / "encoder_model.onnx")

    def transcribe() -> None:
        encoded = encoder({"input_features": np.zeros((1, 80, 3000), np.float32)})["last_hidden_state"]
        state = advance([1000] * 4, State({"encoder_hidden_states": encoded}))
        for _ in range(_SPOKEN_TOKENS):
            state = advance([1000], state)

    return transcribe


def _first_feed(zoo: Path) -> Feed:
    if (zoo / "unseen.npz").exists():
        return {name: array[0] for name, array in np.load(zoo / "unseen.npz").items()}
    ids = np.full((1, _TOKENS), 1000)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def _time_share(row: Row, zoo: Path, folder: Path, rounds: int) -> str:
    """CPU time, in turns with FP32, so that a busy machine slows both."""
    workloads = [_workload(row, zoo, each) for each in (zoo / "dist/m/fp32", folder)]

    def seconds(workload: Callable[[], object]) -> float:
        started = time.process_time()
        workload()
        return time.process_time() - started

    slowest = max(map(seconds, workloads))
    times = [list(map(seconds, workloads)) for _ in range(max(5, min(rounds, round(3 / slowest))))]
    share = statistics.median(ours / fp32 for fp32, ours in times)
    return f"{share:.2f} of {1000 * statistics.median(fp32 for fp32, _ in times):.3g} ms"


def _by_olive(row: Row, zoo: Path, programs: Path, rounds: int) -> list[str]:
    """It gets the FP32 file, the gate's very feeds, its bound and the same time."""
    folder = zoo / "olive"
    folder.mkdir()
    for kind in ("seen", "unseen"):
        np.save(folder / f"{kind}.npy", np.array(_feeds(zoo, kind), object))
    arguments = [str(zoo / "dist/m/fp32/model.onnx"), str(row.gate["min"]), str(_SEARCH_SECONDS)]
    spent = _spent([programs / "python", SCRIPTS / "search_by_olive.py", *arguments], folder)
    title = [f"{row.title}, by Olive", "the same", ""]
    if not (folder / "model.onnx").exists():
        return [*title, "1", "", "none that passes", spent]
    theirs, fp32 = (_open(row.backend, each / "model.onnx") for each in (folder, zoo / "dist/m/fp32"))
    pairs = [[next(iter(each(feed).values())).ravel() for each in (theirs, fp32)] for feed in _feeds(zoo, "unseen")]
    cosine = np.mean([a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in pairs])
    return [*title, _time_share(row, zoo, folder, rounds), f"{cosine:.5g}", (folder / "steps.txt").read_text(), spent]


def _feeds(zoo: Path, kind: str) -> list[Feed]:
    from pipeline.data.samples import read_samples
    from pipeline.manifest.data_kinds import TOKENIZER, TextFile

    fp32 = zoo / "dist/m/fp32"
    text = TextFile(kind, str(zoo / f"{kind}.txt"), side_files={TOKENIZER: str(fp32 / TOKENIZER)})
    source = text if os.path.exists(text) else zoo / f"{kind}.npz"
    return list(read_samples(source, onnx.load(fp32 / "model.onnx", load_external_data=False)))
