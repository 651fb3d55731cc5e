"""The data set and the accuracy gate that suit a model, going by its tensors and its config.json."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from pipeline.data.folder import SUFFIXES, files_in
from pipeline.data.side_files import read_table
from pipeline.errors import BuildError, no_file
from pipeline.graph.interface import fed_inputs, shape_of

_TEXT = (".txt", ".csv", ".tsv", ".jsonl")
_FEEDS = {"input_ids": "text", "pixel_values": "images", "input_features": "audio", "input_values": "audio"}
_BOUNDS: dict[str, dict[str, object]] = {
    "top1": {"max_drop": 0.01},
    "miou": {"max_drop": 0.05},
    "wer": {"max_drop": 0.02},
    "perplexity": {"max_drop": "2%"},  # it has no fixed scale: 1 is much at 8, and nothing at 500
    "cosine": {"min": 0.99},
}
_POOLED = ("logits", "sentence_embedding", "last_hidden_state")


@dataclass(frozen=True)
class Data:
    kind: str
    """The key of its table, or "npz", which needs no table."""
    path: str


def data_at(path: str) -> Data:
    fix = f"give --data a folder of images or clips, an .npz, or a file of text: {', '.join(_TEXT)}"
    if not os.path.exists(path):
        raise no_file(path, fix)
    if os.path.isdir(path):
        counts = {kind: len(files_in(path, suffixes)) for kind, suffixes in SUFFIXES.items()}
        if not any(counts.values()):
            raise BuildError(f"{path} holds no images and no clips", fix=fix)
        return Data(max(counts, key=counts.__getitem__), path)
    if not path.lower().endswith((*_TEXT, ".npz")):
        raise BuildError(f"{path} is no kind of data that zoomake reads", fix=fix)
    return Data("text" if path.lower().endswith(_TEXT) else "npz", path)


def propose_gate(data: Data, graphs: Mapping[str, onnx.GraphProto], config: Path | None) -> dict[str, object]:
    """The keys of `accuracy`, but for `inputs`. Empty if no metric scores such a model."""
    inputs = {value.name for graph in graphs.values() for value in fed_inputs(graph)}
    takes = {kind for name, kind in _FEEDS.items() if name in inputs}
    if "encoder_hidden_states" in inputs and len(takes) > 1:
        takes.discard("text")  # the decoder's tokens are its own
    if takes and data.kind not in (*takes, "npz"):
        raise BuildError(
            f"{data.path} holds {data.kind}, and the model takes no such input",
            fix=f"give --data {' or '.join(sorted(takes))}",
        )
    if len(graphs) > 1:
        return _gate("wer") if data.kind != "npz" and "encoder_hidden_states" in inputs else {}
    (graph,), settings = graphs.values(), read_table(str(config)) if config else {}
    architecture = str((settings.get("architectures") or [""])[0])
    outputs = {value.name: shape_of(value) or [] for value in graph.output}
    is_causal = architecture.endswith(("ForCausalLM", "LMHeadModel")) or any("past_key" in name for name in inputs)
    if data.kind == "text" and is_causal and "logits" in outputs:
        return _gate("perplexity")
    if data.kind == "audio" and architecture.endswith("ForCTC"):
        return _gate("wer")
    output = next((name for name in _POOLED if name in outputs), next(iter(outputs)))
    named = {"output": output} if len(outputs) > 1 else {}
    if architecture.endswith("ForSemanticSegmentation"):
        return _gate("miou") | named
    return _gate("top1" if _holds_classes(output, outputs[output], settings, data) else "cosine") | named


def _gate(metric: str) -> dict[str, object]:
    return {"metric": metric, **_BOUNDS[metric]}


def _holds_classes(output: str, shape: list[Any], settings: Mapping[str, Any], data: Data) -> bool:
    """An embedding has the same shape, so its name or the data's labels must say so."""
    if len(shape) != 2 or shape[1] == 1 or settings.get("problem_type") in ("regression", "multi_label_classification"):
        return False
    if output.lower().startswith(("logit", "prob", "score", "softmax", "class")):
        return True
    return not settings and data.kind == "images" and any(entry.is_dir() for entry in os.scandir(data.path))
