"""Quantizing a model to INT8."""

import onnx

from pipeline.api import Report, step
from pipeline.data.samples import calibration_samples
from pipeline.errors import BuildError
from pipeline.graph.quantization.layers import Selection, select
from pipeline.graph.quantization.precision import BackendName, form_of
from pipeline.graph.quantization.ranges import Method
from pipeline.graph.selection import choose_nodes
from pipeline.manifest.data_kinds import Samples
from pipeline.steps.quantize import dynamic, static
from pipeline.steps.quantize.calibration import Calibration
from pipeline.steps.quantize.folding import fold_into_convolutions, hide_subgraphs
from pipeline.steps.quantize.pairs import write_pairs
from pipeline.util.text import some_quoted, tally


@step(changes="precision", weights=False, must_match=True)
def quantize(
    model: onnx.ModelProto,
    *,
    calibration: Samples | None = None,
    calibration_limit: int | None = None,
    method: Method = "minmax",
    per_channel: bool = True,
    reduce_range: bool = True,
    keep_nodes: tuple[str, ...] = (),
    backend: BackendName = None,
) -> Report:
    """Quantize weights and activations to INT8. The inputs and outputs keep their types.

    It takes the Conv, ConvTranspose, MatMul and Gemm nodes that have a constant weight, and embedding tables. Masks,
    Softmax, box decoding, outputs that mix scales and all inside functions stay FP32, as do `keep_nodes` (names or
    globs) and the nodes that share their weights. The opset rises to 11, or to 13 with `calibration`.

    With `calibration`, which is `"data:NAME"` or an `.npz`, the quantization is static, in QuantizeLinear and
    DequantizeLinear pairs. `calibration_limit` takes only so many samples, evenly spread. BatchNormalization is folded,
    and biases make up for the weights' rounding. Where the pairs go follows `backend`:

    - `onnxruntime`, `web`, `triton` and `openvino` get unsigned codes, and sums, pooling and Concat in integers too.
    - `tensorrt` gets symmetric pairs on each layer's input and on skip connections.
    - `onnx`, and backends with no form of their own, get portable symmetric pairs around each layer.

    All but the last also even out an activation's channels, by moving their sizes into the weights.

    Without `calibration` it is dynamic: ranges are measured on each run, so a result moves a little with the rest of
    its batch. That suits transformers in onnxruntime, and covers subgraphs too. Convolutions, and all layers in
    OpenVINO, would be slower so: they only store INT8 weights, and compute in FP32. TensorRT needs `calibration`.

    `method` sets each activation's range: `minmax` holds every value seen, `percentile` 99.99% of them, `mse` the part
    with the least squared error, and `entropy` the part that loses the least information, but no less than 99%.

    `reduce_range` gives the weights 7 of their 8 bits. On all 8, onnxruntime's sums saturate on an x86 CPU without
    VNNI, so switch it off only for a model that never runs there. `per_channel` gives each output channel its own
    scale, which is far more accurate.

    CPUs differ in the last bits of activations, so a large calibrated model may get other bytes on another CPU.

    The equivalence check often fails unless the target has an `accuracy` gate. With `calibration` and no gate,
    give real `inputs` in `verify`, since guessed ones may leave the calibrated ranges.
    """
    if calibration is None and method != "minmax":
        raise BuildError(f'the method "{method}" needs samples', fix="give calibration, or leave method out")
    is_kept = choose_nodes(model, keep_nodes)
    samples = calibration_samples(calibration, calibration_limit, model)
    form = form_of(backend)
    if samples is None and form == "tensorrt":
        raise BuildError("TensorRT computes in INT8 only with fixed ranges", fix="give quantize a calibration")
    selection, report = select(model, dynamic.RULES if samples is None else static.RULES, is_kept)
    if not selection.weights:
        return report
    if samples is None:
        floats = dynamic.quantize_dynamically(selection, form, per_channel=per_channel, reduce_range=reduce_range)
        if floats:
            report.warnings.append(
                f"{tally(floats)}: stored in INT8, but computed in FP32, which is faster without calibration; "
                "give calibration to compute in INT8"
            )
        return report

    hide_subgraphs(selection.main)
    if folded := fold_into_convolutions(model, selection, is_kept):
        report.changed.append(f"folded {tally(folded)} into the convolutions")
        selection = Selection(model, static.RULES, is_kept)
        hide_subgraphs(selection.main)
    plan = static.plan(selection, Calibration(model, samples, method), form, is_kept, per_channel=per_channel)
    if idle := [tensor.name for tensor, found in plan.ranges.items() if not found.peak]:
        raise BuildError(
            f"the range of {some_quoted(idle)} is unknown: all is 0 there on {samples.name}",
            fix="calibrate on other samples, or list the layers beside that tensor in keep_nodes",
        )
    products = (layer.node for layer in selection.layers if not layer.is_embedding)
    if floats := [node.op_type for node in products if node not in plan.layers]:
        report.declined.append(
            f"{tally(floats)}: computed in FP32, for want of a kernel or for results of mixed scales"
        )
    write_pairs(selection, plan, form, per_channel=per_channel, reduce_range=reduce_range)
    return report
