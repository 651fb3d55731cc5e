"""Quantize a model with a runtime's own tool, as its manual advises. This runs in the peers' environment."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx


def by_onnxruntime(source: Path, feeds: list[dict[str, Any]], folder: Path) -> None:
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        remaining = iter(feeds)

        def get_next(self) -> dict[str, Any] | None:
            return next(self.remaining, None)

    prepared = folder / "prepared.onnx"
    quantization.quant_pre_process(source, prepared, skip_symbolic_shape=True)
    model = onnx.load(prepared)
    for number, node in enumerate(model.graph.node):
        node.name = node.name or f"node{number}"
    onnx.save(model, prepared)
    quantization.quantize_static(
        prepared,
        folder / "model.onnx",
        Reader(),
        per_channel=True,
        reduce_range=True,
        activation_type=quantization.QuantType.QUInt8,
        nodes_to_exclude=_decoding(model),
    )
    prepared.unlink()


def _decoding(model: onnx.ModelProto) -> list[str]:
    """The nodes that no layer follows, which a user would list. YOLO's last Conv belongs to its box decoding."""
    needed, names = set[str](), []
    for node in reversed(model.graph.node):
        if (node.op_type in ("Conv", "Gemm") and "dfl" not in node.name) or needed.intersection(node.output):
            needed.update(node.input)
        else:
            names.append(node.name)
    return names


def by_nncf(source: Path, feeds: list[dict[str, Any]], folder: Path) -> None:
    import nncf
    import openvino as ov

    quantized = nncf.quantize(ov.Core().read_model(source), nncf.Dataset(feeds), subset_size=len(feeds))
    ov.save_model(quantized, folder / "model.xml", compress_to_fp16=False)


if __name__ == "__main__":
    tool, source, samples, folder = sys.argv[1:]
    ((name, array),) = np.load(samples).items()
    {"quantize_static": by_onnxruntime, "NNCF": by_nncf}[tool](Path(source), [{name: x} for x in array], Path(folder))
