"""The data set and the accuracy gate that suit a model, going by its tensors and its config.json."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from pipeline.data.folder import SUFFIXES, files_in
from pipeline.data.npz import has_class_labels
from pipeline.data.side_files import interpreting, read_table
from pipeline.errors import BuildError, no_file
from pipeline.graph.interface import fed_inputs, shape_of
from pipeline.graph.op_groups import CASTS, RESHAPING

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
_SCORE_NAMES = ("logit", "prob", "score", "softmax", "class")
_EMBEDDING_NAME = re.compile("emb|feat|pool|hidden", re.IGNORECASE)
_IMAGENET_CLASSES = (1000, 1001)
_CLASS_TYPES = (onnx.TensorProto.INT32, onnx.TensorProto.INT64, onnx.TensorProto.STRING)
_TIGHT_COSINE = 0.999
"""For what may be logits. An offset that they all share keeps the cosine high while their order changes."""

Gate = dict[str, object]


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


def propose_gate(data: Data, graphs: Mapping[str, onnx.GraphProto], config: Path | None) -> tuple[Gate, str]:
    """The keys of `accuracy` but for `inputs`, and a warning if the user has to see to them."""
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
        if data.kind != "npz" and "encoder_hidden_states" in inputs:
            return _gate("wer"), ""
        return {}, "no metric scores these parts together, so it has no gate; give a part its `accuracy`"
    (graph,), settings = graphs.values(), read_table(str(config)) if config else {}
    with interpreting(str(config), "a model's configuration"):
        architecture = str((settings.get("architectures") or [""])[0])
    outputs = {value.name: value for value in graph.output}
    is_causal = architecture.endswith(("ForCausalLM", "LMHeadModel")) or any("past_key" in name for name in inputs)
    if data.kind == "text" and is_causal and "logits" in outputs:
        return _gate("perplexity"), ""
    if data.kind == "audio" and architecture.endswith("ForCTC"):
        return _gate("wer"), ""
    name = next((name for name in _POOLED if name in outputs), next(iter(outputs)))
    named = {"output": name} if len(outputs) > 1 else {}
    if architecture.endswith("ForSemanticSegmentation"):
        return _gate("miou") | named, ""
    if architecture.endswith("ForTokenClassification") and name == "logits":
        return _gate("top1") | named | {"class_axis": -1}, ""
    if _holds_classes(outputs[name], graph, settings, data):
        return _gate("top1") | named, ""
    if name.lower().startswith(_SCORE_NAMES) or (_is_row(outputs[name]) and not _EMBEDDING_NAME.search(name)):
        warning = (
            f'"{name}" may hold scores, whose order a cosine hardly sees, so the bound is {_TIGHT_COSINE}; '
            'if its best class counts, write metric = "top1" and max_drop = 0.01; for an embedding, 0.99 will do'
        )
        return _gate("cosine") | {"min": _TIGHT_COSINE} | named, warning
    return _gate("cosine") | named, ""


def _gate(metric: str) -> Gate:
    return {"metric": metric, **_BOUNDS[metric]}


def _is_row(output: onnx.ValueInfoProto) -> bool:
    """Several numbers for each sample. A head that ends in pooling leaves two more axes of size 1."""
    shape = shape_of(output) or []
    return len(shape) > 1 and shape[1] != 1 and shape[2:] in ([], [1, 1])


def _holds_classes(
    output: onnx.ValueInfoProto, graph: onnx.GraphProto, settings: Mapping[str, Any], data: Data
) -> bool:
    """An embedding has the shape of a row of scores, so something else must say so."""
    if output.type.tensor_type.elem_type in _CLASS_TYPES:
        return True
    if not _is_row(output) or settings.get("problem_type") in ("regression", "multi_label_classification"):
        return False
    is_imagenet = (shape_of(output) or [])[1] in _IMAGENET_CLASSES
    if is_imagenet or output.name.lower().startswith(_SCORE_NAMES) or _ends_in_softmax(graph, output.name):
        return True
    return not settings and not _EMBEDDING_NAME.search(output.name) and _is_labelled(data)


def _ends_in_softmax(graph: onnx.GraphProto, name: str) -> bool:
    for node in reversed(graph.node):
        if name in node.output:
            if node.op_type not in RESHAPING | CASTS:
                return node.op_type in ("Softmax", "LogSoftmax")
            name = node.input[0]
    return False


def _is_labelled(data: Data) -> bool:
    if data.kind == "npz":
        return has_class_labels(Path(data.path))
    return data.kind in SUFFIXES and any("/" in file.name for file in files_in(data.path, SUFFIXES[data.kind]))
