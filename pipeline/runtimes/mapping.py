"""Running a converted model under the names, layouts and types of the ONNX model that it came from."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from pipeline.api import Tensors, TensorSpec
from pipeline.runtimes.session import Feed, Model


@dataclass(frozen=True, slots=True)
class Port:
    """An input or output of the ONNX model, as the converted model has it."""

    name: str
    runtime_name: str
    type: str
    """The element type that the runtime takes or gives."""
    perm: Sequence[int] | None = None
    """The runtime's tensor is the ONNX model's, transposed by this."""
    batch_axis: int | None = None
    """The axis that ncnn does not count among a tensor's own."""


@dataclass(frozen=True, slots=True)
class Interface:
    inputs: list[Port]
    outputs: list[Port]

    def record(self) -> dict[str, Any]:
        """As `mapping` in artifact.json."""
        return {
            side: [{key: value for key, value in port.items() if value is not None} for port in ports]
            for side, ports in asdict(self).items()
        }

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Interface":
        return cls(*([Port(**port) for port in record[side]] for side in ("inputs", "outputs")))

    def with_codes(self, runtime_names: Collection[str]) -> "Interface":
        """After these inputs and outputs have become INT8."""
        inputs, outputs = (
            [replace(port, type="int8") if port.runtime_name in runtime_names else port for port in ports]
            for ports in (self.inputs, self.outputs)
        )
        return Interface(inputs, outputs)

    def to_runtime(self, feed: Feed) -> Tensors:
        """Floats for an INT8 input stay floats, since only the runtime's file has the scale for their codes."""
        converted = {}
        for port in self.inputs:
            array = np.asarray(_transposed(feed[port.name], port.perm))
            needs_scale = port.type == "int8" and array.dtype.kind == "f"
            converted[port.runtime_name] = np.asarray(array, "float32" if needs_scale else port.type, order="C")
        return converted


class Mapped(Model):
    def __init__(self, load: Callable[[], Model], interface: Interface, declared: Mapping[str, TensorSpec]) -> None:
        """`declared` describes the ONNX model's outputs, each with a shape only if all of that is fixed."""
        self._model, self._interface, self._declared = load(), interface, declared
        self.name = self._model.name

    def run(self, feed: Feed) -> Tensors:
        results = self._model.run(self._interface.to_runtime(feed))
        return {
            port.name: _as_declared(results[port.runtime_name], port, self._declared[port.name])
            for port in self._interface.outputs
        }

    def timer(self, feed: Feed) -> Callable[[], float]:
        return self._model.timer(self._interface.to_runtime(feed))

    def close(self) -> None:
        self._model.close()


def inverse(perm: Sequence[int]) -> list[int]:
    return sorted(range(len(perm)), key=perm.__getitem__)


def _transposed(array: Any, perm: Sequence[int] | None) -> Any:
    return np.transpose(array, perm) if perm and np.ndim(array) == len(perm) else array


def _as_declared(array: Any, port: Port, spec: TensorSpec) -> Any:
    """In the ONNX model's layout, and in its type and with its axes of length 1 wherever that changes no value."""
    array = _transposed(array, port.perm and inverse(port.perm))
    if spec.shape is not None and [size for size in spec.shape if size != 1] == list(array.squeeze().shape):
        array = array.reshape(spec.shape)
    with np.errstate(all="ignore"):
        retyped = array.astype(spec.dtype or array.dtype)
    return retyped if np.array_equal(retyped, array, equal_nan=True) else array
