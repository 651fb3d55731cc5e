"""Computing ahead of time what does not depend on the inputs' values."""

import tempfile

import onnx

from pipeline.api import Report, step
from pipeline.errors import BuildError
from pipeline.graph import fields, liveness, operators
from pipeline.graph.initializers import OVERRIDABLE_FROM_IR
from pipeline.onnx_io import walk
from pipeline.onnx_io.weights import current_store
from pipeline.steps.fold_constants.catalog import Catalog
from pipeline.steps.fold_constants.evaluator import Evaluator
from pipeline.steps.fold_constants.rewrite import Rewrite
from pipeline.steps.fold_constants.sweep import Sweep
from pipeline.util.text import tally


@step(changes="rounding", weights=False, cleanup=False)
def fold_constants(model: onnx.ModelProto, *, max_bytes: int | None = None, freeze_inputs: bool = False) -> Report:
    """Replace arithmetic on constants and on fixed shapes with its results, in subgraphs and functions too.

    Shapes are worked out from the model's inputs, never read from `value_info`, so fix them first with
    `set_input_shapes`. A fixed axis of a partly dynamic tensor folds too, and an If whose condition is known becomes
    its branch. onnxruntime computes the values; the results can move only where it would have carried FP16 values
    between nodes in FP32. Random operators, Loop and Scan themselves, unknown operators, sequences, QuantizeLinear and
    DequantizeLinear stay.

    `max_bytes` is the size of the largest tensor that folding may make. Without it, a result may take 1 MiB, or as
    much as the constants that it replaces. `freeze_inputs` first turns the initializers that are also inputs, and
    which a caller could therefore override, into constants.
    """
    if max_bytes is not None and max_bytes < 0:
        raise BuildError(f"max_bytes is {max_bytes}", fix="give a size in bytes, or leave it out")
    report = Report()
    removable = liveness.live_names(model)
    if model.ir_version >= OVERRIDABLE_FROM_IR:
        _freeze(model.graph, freeze_inputs, report)
        removable -= {value.name for value in model.graph.input}  # callers may feed one that is no longer read

    folded, too_large, failed = list[str](), list[str](), list[str]()
    functions = operators.functions_by_id(model)
    with tempfile.TemporaryFile(dir=current_store().folder) as scratch:
        for root in walk.roots(model):
            catalog = Catalog(model, root, functions)
            evaluator = Evaluator(catalog, scratch)
            sweep = Sweep(root, catalog, evaluator, max_bytes, model.ir_version)
            too_large.extend(node.op_type for node in sweep.too_large)
            failed.extend(node.op_type for node in evaluator.failed)
            folded.extend(Rewrite(model, sweep.result, evaluator, catalog.opset).folded)
            removable |= sweep.namespace.invented
    liveness.remove_dead(model, only=removable)

    if folded:
        report.changed.append(f"folded {tally(folded)}")
    if too_large:
        report.declined.append(f"{tally(too_large)}: too large; see max_bytes")
    if failed:
        report.warnings.append(f"onnxruntime cannot compute {tally(failed)}, left unfolded")
    return report


def _freeze(graph: onnx.GraphProto, wanted: bool, report: Report) -> None:
    weights = set(walk.weight_names(graph))
    count = sum(value.name in weights for value in graph.input)
    if count and wanted:
        fields.keep_only(graph.input, lambda value: value.name not in weights)
        report.changed.append(f"froze {count} inputs")
    elif count:
        report.declined.append(f"{count} initializers: they are also inputs; see freeze_inputs")
