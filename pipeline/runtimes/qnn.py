"""Qualcomm's quantizer, compiler and emulator, through onnxruntime's QNN provider. This runs in its own environment."""

from collections.abc import Collection, Mapping, Sequence
from functools import cache
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pipeline.api import Tensors
from pipeline.runtimes.refusal import refusal, refusing
from pipeline.runtimes.session import Feed, Model


def quantize(
    source: Path, result: Path, samples: Sequence[Mapping[str, Path]], floats: Collection[str], asked: Mapping[str, Any]
) -> None:
    """Write the pairs that the provider fuses, around all nodes but those named in `floats`."""
    import numpy as np

    tools = import_module("onnxruntime.quantization")
    feeds = ({name: np.load(path) for name, path in sample.items()} for sample in samples)
    reader = type("Reader", (), {"get_next": lambda self: next(feeds, None)})()
    method = {"minmax": "MinMax", "percentile": "Percentile", "entropy": "Entropy"}[asked["method"]]
    with refusing("QNN's quantizer cannot take the model", source):
        config = import_module("onnxruntime.quantization.execution_providers.qnn").get_qnn_qdq_config(
            source,
            reader,
            calibrate_method=tools.CalibrationMethod[method],
            weight_type=tools.QuantType.QInt8,
            per_channel=asked["per_channel"],
            nodes_to_exclude=list(floats),
        )
        tools.quantize(source, result, config)


def compile_model(source: str, result: str, chip: Mapping[str, str]) -> None:
    """The nodes that the NPU does not take stay in `result`, beside its EPContext nodes.

    The bytes depend on what the process compiled before, so each model needs a new one. They also depend on the files'
    paths, so these are names in the current folder.
    """
    entries = {"ep.context_enable": "1", "ep.context_embed_mode": "1", "ep.context_file_path": result}
    with refusing("QNN cannot compile the model", Path(source).absolute()):
        _session(Path(source), chip, entries)


class Emulator(Model):
    def __init__(self, path: Path, chip: Mapping[str, str]) -> None:
        self.name, self._path = f"Qualcomm's HTP emulator (onnxruntime-qnn {version('onnxruntime-qnn')})", path
        with refusing(f"{self.name} cannot load the model", path):
            self._session = _session(path, chip, {})
        self._inputs = [each.name for each in self._session.get_inputs()]
        self._outputs = [each.name for each in self._session.get_outputs()]

    def run(self, feed: Feed) -> Tensors:
        try:
            results = self._session.run(None, {name: feed[name] for name in self._inputs})
        except Exception as error:  # its errors have no common base
            raise refusal(f"{self.name} cannot run the model", error, self._path, loaded=True) from None
        return dict(zip(self._outputs, results, strict=True))


def _session(path: Path, chip: Mapping[str, str], entries: Mapping[str, str]) -> Any:
    import onnxruntime as ort

    options = ort.SessionOptions()
    for key, value in entries.items():
        options.add_session_config_entry(key, value)
    library = import_module("onnxruntime_qnn").get_qnn_htp_path()
    options.add_provider_for_devices(
        _devices(), {"backend_path": library, "offload_graph_io_quantization": "0", **chip}
    )
    # Without the last keyword, a failure of the provider is answered by running all on the CPU.
    return ort.InferenceSession(str(path), options, enable_fallback=False)


@cache
def _devices() -> list[Any]:
    import onnxruntime as ort

    ort.disable_telemetry_events()  # on Windows
    qnn = import_module("onnxruntime_qnn")
    ort.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
    return [device for device in ort.get_ep_devices() if device.ep_name == qnn.EP_NAME]
