"""How coarsely a model rounds."""

import onnx

from pipeline.checks.tolerance import BF16, FP16, INT8, ROUNDING, Grade
from pipeline.graph import interface
from pipeline.graph.elements import element_types
from pipeline.onnx_io import tensor_refs, walk

_NARROW_TYPES = {onnx.TensorProto.FLOAT16: FP16, onnx.TensorProto.BFLOAT16: BF16}


def arithmetic(model: onnx.ModelProto) -> Grade:
    """The grade of its narrowest arithmetic."""
    if any(name.endswith("QuantizeLinear") or "DynamicQuantize" in name for name in interface.count_operators(model)):
        return INT8
    types = element_types(model)
    return max((grade for element, grade in _NARROW_TYPES.items() if element in types), default=ROUNDING)


def narrow_weight_bytes(model: onnx.ModelProto) -> int:
    """The size of the weights that have 8 bits or fewer."""
    narrow = (tensor for tensor in walk.tensors(model) if tensor_refs.element_bits(tensor.data_type) <= 8)
    return sum(tensor_refs.byte_size(tensor) for tensor in narrow if tensor.data_type != tensor.BOOL)
