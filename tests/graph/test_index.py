"""The read-only graph index."""

import onnx
from onnx import TensorProto, numpy_helper

from pipeline.graph.index import GraphIndex
from pipeline.graph.inference import infer_shapes

HEADER = '<ir_version: 9, opset_import: ["" : 18, "mine" : 1]>\n'


def parse(text):
    return onnx.parser.parse_model(HEADER + text)


def test_a_name_resolves_to_the_tensor_of_its_own_scope():
    index = GraphIndex(
        parse("""g (bool c, float[2] x) => (float[2] y) {
            y = If(c) <then_branch = a () => (float[2] t) { t = Relu(x) },
                       else_branch = b () => (float[2] t) { t = Neg(x) }>
        }""")
    )
    [branching] = index.main.nodes
    assert [branch.tensors["t"].producer.op_type for branch in branching.subgraphs] == ["Relu", "Neg"]
    assert [node.op_type for node in index.main.tensors["x"].consumers] == ["Relu", "Neg"]
    assert [node.op_type for node in index.main.all_nodes()] == ["Relu", "Neg", "If"]
    assert [name for name, tensor in index.main.tensors.items() if tensor.is_model_output] == ["y"]


def test_an_initializer_that_a_caller_can_override_is_no_constant():
    model = parse("""g (float x, float default) => (float y) <float default = {1}, float weight = {2}> {
        literal = Constant<value_float = 3.0>()
        y = Sum(x, default, weight, literal)
    }""")

    def constants():
        inputs = GraphIndex(model).main.nodes[1].inputs
        return {each.name: numpy_helper.to_array(each.constant).item() for each in inputs if each.constant}

    assert constants() == {"weight": 2, "literal": 3}
    model.ir_version = 3
    assert constants() == {"default": 1, "weight": 2, "literal": 3}


def test_an_omitted_input_keeps_its_position():
    index = GraphIndex(parse('g (float x, float top) => (float y) { y = Clip(x, "", top) }'))
    assert [bool(tensor) for tensor in index.main.nodes[0].inputs] == [True, False, True]
    assert list(index.main.tensors) == ["x", "top", "y"]


def test_types_come_from_the_typed_copy_and_nodes_from_the_model():
    model = parse("g (float[2, 3] x) => (int64[2] y) { size = Shape(x)  y = Abs(size) }")
    assert GraphIndex(model).main.tensors["size"].rank is None
    size = GraphIndex(model, typed=infer_shapes(model)).main.tensors["size"]
    assert (size.element_type, size.rank) == (TensorProto.INT64, 1)
    size.producer.proto.name = "edited"
    assert model.graph.node[0].name == "edited"


def test_called_functions_come_after_those_that_they_call():
    head = '<domain: "mine", opset_import: ["" : 18, "mine" : 1]>'
    index = GraphIndex(
        parse(f"""g (float x) => (float y) {{ y = mine.Outer(x) }}
            {head} Outer (x) => (y) {{ y = mine.Inner(x) }}
            {head} Unused (x) => (y) {{ y = Neg(x) }}
            {head} Inner (x) => (y) {{ y = Relu(x) }}""")
    )
    assert [function.proto.name for function in index.called_functions] == ["Inner", "Outer"]
    assert len(index.functions) == 3
    [call] = index.main.nodes
    assert (call.function.proto.name, call.standard_op) == ("Outer", "")
    assert index.main.tensors["x"].consumers == [call]
