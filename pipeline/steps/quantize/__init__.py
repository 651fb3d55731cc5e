"""Quantizing a model to INT8."""

import onnx

from pipeline.api import Report, step
from pipeline.data.samples import read_samples
from pipeline.errors import BuildError
from pipeline.graph.quantization.layers import select
from pipeline.graph.quantization.precision import BackendName
from pipeline.graph.selection import choose_nodes
from pipeline.manifest.data_kinds import Samples
from pipeline.steps.quantize import dynamic, static
from pipeline.steps.quantize.calibration import Method, calibrate
from pipeline.util.text import some_quoted


@step(changes="precision", weights=False, must_match=True)
def quantize(
    model: onnx.ModelProto,
    *,
    calibration: Samples | None = None,
    method: Method = "minmax",
    per_channel: bool = True,
    reduce_range: bool = True,
    keep_nodes: tuple[str, ...] = (),
    backend: BackendName = None,
) -> Report:
    """Quantize weights and activations to INT8. The inputs and outputs keep their types.

    It takes the Conv, MatMul and Gemm nodes that have a constant FP32 weight, and embedding tables. The rest, such as
    masks, Softmax and box decoding, stays FP32, as does all inside functions. A weight that several nodes read, such
    as a tied embedding, is stored once. It is an error if nothing can be quantized.

    Without `calibration` the quantization is dynamic: ranges are measured on each run. That suits transformers in
    onnxruntime, and covers subgraphs too. With it the quantization is static, in the symmetric QuantizeLinear and
    DequantizeLinear pairs that TensorRT and OpenVINO read, and covers ConvTranspose too. `calibration` is
    `"data:NAME"`, or an `.npz` with an array of real data for each input name: one sample, or many along an extra first
    axis. The samples pass through one at a time.

    `method` sets each activation's range: `minmax` holds every value seen, `percentile` 99.99% of them, and `entropy`
    the part that loses the least information, but no less than 99%. The last two read the samples twice.

    `reduce_range` gives the weights 7 of their 8 bits. On all 8, onnxruntime's sums saturate on an x86 CPU without
    VNNI, and results can be far off. Switch it off only for a model that never runs there.

    `per_channel` gives each output channel of a weight its own scale; a MatMul's 3-D weight keeps a single one. On
    trained models that is far more accurate, so switch it off only if your runtime refuses it.

    `keep_nodes` lists nodes to leave in FP32, by name or glob; an unnamed node goes by its first output. Nodes that
    share their weights stay FP32 too. The opset rises if it is below 11, or below 13 with `calibration`.

    Dynamic quantization gives the same bytes on every CPU. Calibration runs the model, and CPUs differ in the last bits
    of its activations. Ranges are rounded up to 8 significant bits, which mostly hides that; but now and then a
    scale differs, and so does the file's hash.

    INT8 errors add up from layer to layer, so the equivalence check often fails unless the target has an `accuracy`
    gate. With `calibration`, also give real `inputs` in `verify`, since made-up ones may leave the calibrated ranges.
    """
    if calibration is None and method != "minmax":
        raise BuildError(f'the method "{method}" needs samples', fix="give calibration, or leave method out")
    is_kept = choose_nodes(model, keep_nodes)
    samples = None if calibration is None else read_samples(calibration, model)
    selection, report = select(model, dynamic.RULES if samples is None else static.RULES, is_kept)
    if not selection.weights:
        return report
    if samples is None:
        dynamic.quantize_dynamically(selection, per_channel=per_channel, reduce_range=reduce_range)
        return report

    plan = static.StaticPlan(selection)
    ranges = calibrate(model, plan.measured, samples, method)
    if idle := [name for name, value in ranges.items() if not value]:
        report.warnings.append(f"the range of {some_quoted(idle)} is unknown: all is 0 there on {samples.name}")
    plan.apply(ranges, per_channel=per_channel, reduce_range=reduce_range)
    return report
