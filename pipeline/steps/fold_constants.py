"""Computing ahead of time what does not depend on the inputs' values."""

import onnx

from pipeline.api import Report, step
from pipeline.errors import BuildError
from pipeline.graph import fields, folding, liveness
from pipeline.graph.initializers import OVERRIDABLE_FROM_IR
from pipeline.onnx_io import walk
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

    outcome = folding.fold(model, max_bytes, removable)
    if outcome.folded:
        report.changed.append(f"folded {tally(outcome.folded)}")
    if outcome.too_large:
        report.declined.append(f"{tally(outcome.too_large)}: too large; see max_bytes")
    if outcome.failed:
        report.warnings.append(f"onnxruntime cannot compute {tally(outcome.failed)}, left unfolded")
    return report


def _freeze(graph: onnx.GraphProto, wanted: bool, report: Report) -> None:
    weights = set(walk.weight_names(graph))
    count = sum(value.name in weights for value in graph.input)
    if count and wanted:
        fields.keep_only(graph.input, lambda value: value.name not in weights)
        report.changed.append(f"froze {count} inputs")
    elif count:
        report.declined.append(f"{count} initializers: they are also inputs; see freeze_inputs")
