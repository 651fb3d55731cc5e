"""Reading, editing and writing the main graph of a .tflite file, through LiteRT's own schema classes.

A tensor is its index, as in the file. An omitted input is -1.
"""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

from pipeline.onnx_io.weights import Array

Operator = Any

_TYPES = {name: getattr(schema.TensorType, name.upper()) for name in ("float32", "float16", "int8", "int32")}
_OPERATORS = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_LAST_SHORT_CODE = schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES


class _SharingBuilder(flatbuffers.Builder):  # type: ignore[misc]
    """It stores equal arrays once: a tied embedding, and the zero points, of which each channel has 8 bytes."""

    def __init__(self) -> None:
        super().__init__()
        self._stored: dict[tuple[str, bytes], int] = {}

    def CreateNumpyVector(self, x: Array) -> int:
        key = x.dtype.str, hashlib.sha256(x.data).digest()
        if key not in self._stored:
            self._stored[key] = super().CreateNumpyVector(x)
        return self._stored[key]


class Graph:
    def __init__(self, path: Path) -> None:
        self._model = flatbuffer_utils.read_model_from_bytearray(path.read_bytes())
        self._main = self._model.subgraphs[0]
        self.operators: list[Operator] = self._main.operators or []
        self.tensors: list[Any] = self._main.tensors
        self.inputs: list[int] = self._main.inputs or []
        self.outputs: list[int] = self._main.outputs

    def kind(self, operator: Operator) -> str:
        code = self._model.operatorCodes[operator.opcodeIndex]
        return str(_OPERATORS[flatbuffer_utils.get_builtin_code_from_operator_code(code)])

    def name(self, tensor: int) -> str:
        return str(self.tensors[tensor].name.decode(errors="replace"))

    def is_float(self, tensor: int) -> bool:
        return tensor >= 0 and bool(self.tensors[tensor].type == schema.TensorType.FLOAT32)

    def floats(self, tensor: int) -> Array | None:
        """Its values, if it is an FP32 constant."""
        data = self._model.buffers[self.tensors[tensor].buffer].data if self.is_float(tensor) else None
        if data is None or not len(data):
            return None
        return np.frombuffer(data, "<f4").reshape(self.tensors[tensor].shape or [])

    def integers(self, tensor: int) -> list[int] | None:
        """Its values, if it is an INT32 constant."""
        data = self._model.buffers[self.tensors[tensor].buffer].data
        is_stored = self.tensors[tensor].type == schema.TensorType.INT32 and data is not None
        return np.frombuffer(data, "<i4").tolist() if is_stored else None

    def readers(self) -> dict[int, list[Operator]]:
        found = defaultdict(list)
        for operator in self.operators:
            for tensor in dict.fromkeys(operator.inputs):
                found[tensor].append(operator)
        return found

    def add_like(self, like: int, suffix: str, element: str) -> int:
        """A new tensor with the shape of `like`."""
        old, new = self.tensors[like], schema.TensorT()
        new.name, new.type = old.name + suffix.encode(), _TYPES[element]
        new.shape, new.shapeSignature = old.shape and old.shape[:], old.shapeSignature and old.shapeSignature[:]
        self.tensors.append(new)
        return len(self.tensors) - 1

    def add_constant(self, like: int, suffix: str, values: Array) -> int:
        tensor, buffer = self.add_like(like, suffix, values.dtype.name), schema.BufferT()
        buffer.data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        self._model.buffers.append(buffer)
        new = self.tensors[tensor]
        new.shape, new.shapeSignature, new.buffer = list(values.shape), None, len(self._model.buffers) - 1
        return tensor

    def set_scale(self, tensor: int, scale: Array | float, zero_point: int = 0, axis: int = 0) -> int:
        """Say that a code stands for `(code - zero_point) * scale`. Several scales lie along `axis`."""
        parameters = self.tensors[tensor].quantization = schema.QuantizationParametersT()
        parameters.scale = np.ravel(scale).astype(np.float32)
        parameters.zeroPoint = np.full(parameters.scale.shape, zero_point, np.int64)
        parameters.quantizedDimension = axis
        return tensor

    def new_operator(self, kind: str, inputs: Sequence[int], outputs: Sequence[int], version: int = 1) -> Operator:
        """The caller gives it its place among the `operators`."""
        operator = schema.OperatorT()
        operator.opcodeIndex, operator.inputs, operator.outputs = self._code(kind, version), list(inputs), list(outputs)
        return operator

    def raise_version(self, operator: Operator, version: int) -> None:
        """A runtime tells by an operator's version whether it has the kernel for its types."""
        version = max(version, self._model.operatorCodes[operator.opcodeIndex].version)
        operator.opcodeIndex = self._code(self.kind(operator), version)

    def change_kind(self, operator: Operator, kind: str) -> None:
        """To one that has no options."""
        operator.opcodeIndex = self._code(kind, 1)
        operator.builtinOptionsType, operator.builtinOptions = schema.BuiltinOptions.NONE, None

    def int8_ports(self) -> set[str]:
        """The inputs and outputs of that type, by their names in the signature."""
        signature = self._model.signatureDefs[0]
        ports = (*(signature.inputs or ()), *signature.outputs)
        return {port.name.decode() for port in ports if self.tensors[port.tensorIndex].type == schema.TensorType.INT8}

    def replace_ports(self, new: dict[int, int]) -> None:
        """Put other tensors in the place of these inputs and outputs."""
        for tensors in (self.inputs, self.outputs):
            tensors[:] = [new.get(tensor, tensor) for tensor in tensors]
        for signature in self._model.signatureDefs:
            for port in (*(signature.inputs or ()), *signature.outputs):
                port.tensorIndex = new.get(port.tensorIndex, port.tensorIndex)

    def write(self, path: Path, *, exposing: Sequence[int] = ()) -> None:
        """`exposing` are further outputs of this file alone, named by their indexes."""
        signature = self._model.signatureDefs[0]
        ports, self._main.operators = signature.outputs, self.operators
        if exposing:
            signature.outputs = [schema.TensorMapT(str(tensor), tensor) for tensor in exposing]
        self._main.outputs = list(dict.fromkeys([*self.outputs, *exposing])) if exposing else self.outputs
        builder = _SharingBuilder()
        builder.Finish(self._model.Pack(builder), file_identifier=b"TFL3")
        path.write_bytes(builder.Output())
        signature.outputs = ports

    def compact(self) -> None:
        """Drop the tensors and the data that nothing reads. The indexes change."""
        lists = [each for operator in self.operators for each in (operator.inputs, operator.outputs)]
        lists += [operator.intermediates for operator in self.operators if operator.intermediates]
        used = sorted({tensor for each in (*lists, self.inputs, self.outputs) for tensor in each} - {-1})
        index = {old: new for new, old in enumerate(used)}
        for each in lists:
            each[:] = [index.get(tensor, -1) for tensor in each]
        self.replace_ports(index)
        self.tensors[:] = [self.tensors[old] for old in used]

        tensors = [tensor for graph in self._model.subgraphs for tensor in graph.tensors]
        buffers, places = [schema.BufferT()], {}
        for owner in (*tensors, *(self._model.metadata or ())):
            buffer = self._model.buffers[owner.buffer]
            if buffer.data is not None and owner.buffer not in places:
                places[owner.buffer] = len(buffers)
                buffers.append(buffer)
            owner.buffer = places.get(owner.buffer, 0)
        self._model.buffers = buffers

    def _code(self, kind: str, version: int) -> int:
        codes, number = self._model.operatorCodes, getattr(schema.BuiltinOperator, kind)
        for at, code in enumerate(codes):
            if (flatbuffer_utils.get_builtin_code_from_operator_code(code), code.version) == (number, version):
                return at
        code = schema.OperatorCodeT()
        code.builtinCode, code.deprecatedBuiltinCode, code.version = number, min(number, _LAST_SHORT_CODE), version
        codes.append(code)
        return len(codes) - 1
