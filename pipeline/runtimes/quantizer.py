"""Quantizing a model file with onnxruntime's quantizer."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from pipeline.runtimes.refusal import refusing

_STATIC_OPTIONS = {
    # TensorRT takes only zero points of 0, and biases in FP32.
    "ActivationSymmetric": True,
    "QuantizeBias": False,
    # onnxruntime fuses these without a quantized result, and a transformer's results have outliers.
    "OpTypesToExcludeOutputQuantization": ["MatMul", "Gemm"],
}


def quantize(
    given: Path,
    written: Path,
    external: bool,
    nodes: Mapping[str, str],
    per_channel: bool,
    samples: Sequence[Mapping[str, Any]],
) -> None:
    """`nodes` gives the operator of each node to quantize, by name. Without `samples` it is dynamic quantization."""
    from onnxruntime import quantization

    options = {
        "nodes_to_quantize": list(nodes),
        "op_types_to_quantize": sorted(set(nodes.values())),
        "per_channel": per_channel,
        "use_external_data_format": external,
    }
    fix = (
        "see that the model runs on the calibration samples, or " * bool(samples)
        + "list the node at fault in keep_nodes"
    )
    with refusing("onnxruntime's quantizer fails on this model", given, fix):
        if samples:
            remaining = iter(samples)
            reader = SimpleNamespace(get_next=lambda: next(remaining, None))
            quantization.quantize_static(given, written, reader, extra_options=dict(_STATIC_OPTIONS), **options)
        else:
            # An x86 without VNNI adds pairs of products in 16 bits, which full-range weights in every channel overflow.
            options["reduce_range"] = per_channel
            quantization.quantize_dynamic(given, written, extra_options={"EnableSubgraph": True}, **options)
