"""Making small models, and looking into them."""

import numpy as np
import onnx
from onnx import numpy_helper

_TYPE_FIELDS = {"elem_type", "data_type"}
_TYPE_ATTRIBUTES = {"to", "dtype"}


def parse(text, opset=17, ir=10, domains=()):
    imports = "".join(f', "{domain}" : 1' for domain in domains)
    return onnx.parser.parse_model(f'<ir_version: {ir}, opset_import: ["" : {opset}{imports}]>\n{text}')


def with_functions(text, opset=18):
    """A model whose functions, written after the graph, are in the domain "local"."""
    header = f'<domain: "local", opset_import: ["" : {opset}, "local" : 1]'
    return parse(text.replace("<local", header), opset, domains=["local"])


def with_weights(model, **arrays):
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in arrays.items())
    return model


def with_noise(model, seed=0, **shapes):
    """Add seeded weights of these shapes."""
    rng = np.random.default_rng(seed)
    return with_weights(model, **{name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()})


def operators(graph):
    return [node.op_type for node in graph.node]


def dense_model(seed=0):
    """x -> MatMul -> Relu -> y, with a weight that is large enough to be lazy."""
    model = parse("g (float[batch, 32] x) => (float[batch, 32] y) { [mm] h = MatMul(x, w)  [act] y = Relu(h) }")
    return with_noise(model, seed, w=(32, 32))


def record(model, **shapes):
    """Add float entries to the model's value_info."""
    for name, shape in shapes.items():
        model.graph.value_info.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
    return model


def names_of(values):
    return [value.name for value in values]


def shapes_of(values):
    """Declared shapes by name, with None for an unnamed free axis."""
    return {
        value.name: [getattr(axis, axis.WhichOneof("value") or "", None) for axis in value.type.tensor_type.shape.dim]
        for value in values
    }


def mentioned(message):
    """Every operator and element type in a protobuf message, at any depth."""
    if isinstance(message, onnx.AttributeProto) and message.name in _TYPE_ATTRIBUTES:
        yield onnx.TensorProto.DataType.Name(message.i)
    for field, value in message.ListFields():
        if field.name == "op_type":
            yield value
        elif field.name in _TYPE_FIELDS and isinstance(value, int):
            yield onnx.TensorProto.DataType.Name(value)
        elif field.message_type:
            for child in value if field.is_repeated else [value]:
                yield from mentioned(child)
