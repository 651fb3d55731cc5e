"""The constant folder, behind both the `fold_constants` step and `Graph.fold_constants`.

`propagate` finds the constants. `fold` then writes them into the model; `surgeon/folding.py` writes them into
graphsurgeon's objects instead.
"""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field

import onnx

from pipeline.graph import liveness, operators
from pipeline.graph.folding.evaluator import Evaluator
from pipeline.graph.folding.opset import Opset
from pipeline.graph.folding.propagation import Options, Propagation
from pipeline.graph.folding.rewrite import Rewrite
from pipeline.onnx_io import walk
from pipeline.onnx_io.weights import scratch_folder


@dataclass
class FoldedOperators:
    """The operator of each node that was folded, was too large to fold, or that onnxruntime could not compute."""

    folded: list[str] = field(default_factory=list)
    too_large: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)


def propagate(model: onnx.ModelProto, options: Options) -> Iterator[Propagation]:
    """The constants of the main graph, then of each function. Their values can be read until the iteration ends."""
    functions = operators.functions_by_id(model)
    with tempfile.TemporaryFile(dir=scratch_folder()) as scratch:
        for root in walk.roots(model):
            opset = Opset(model, root, functions)
            yield Propagation(root, opset, Evaluator(opset, scratch), options, model.ir_version)


def fold(model: onnx.ModelProto, max_bytes: int | None, removable: set[str]) -> FoldedOperators:
    """Fold `model` in place, and remove those of the tensors `removable` that no output depends on any more."""
    result, removable = FoldedOperators(), set(removable)
    for found in propagate(model, Options(max_bytes)):
        result.too_large += [node.op_type for node in found.too_large]
        result.failed += [node.op_type for node in found.evaluator.failed]
        result.folded += Rewrite(model, found.result, found.evaluator, found.opset.version).folded
        removable |= found.namespace.new_names
    liveness.remove_dead(model, only=removable)
    return result
