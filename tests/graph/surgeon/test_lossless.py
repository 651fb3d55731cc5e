"""A graphsurgeon step that changes nothing gives back the same bytes."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from pipeline.graph.surgeon import as_graph
from pipeline.graph.surgeon.traversal import all_graphs
from pipeline.onnx_io import walk
from tests.graph.surgeon.editing import edited
from tests.models import parse, with_functions, with_weights
from tests.node_cases import node_cases
from tests.real_models import corpus

BRANCHES = """g (float[2] x, bool c) => (float[2] y) <float[2] w = {1, 2}> {
    y = If(c) <then_branch = t () => (float[2] a) { a = Add(x, w) },
               else_branch = e () => (float[2] b) <float[2] own = {3, 4}> { m = Mul(x, w)  b = Sub(m, own) }> }"""


def read_everything(graph):
    for owner in all_graphs(graph):
        attributes = [value for node in owner.nodes for value in node.attrs.values()]
        attributes += [item for value in attributes if isinstance(value, list) for item in value]
        for tensor in [*owner.tensors().values(), *attributes]:
            if isinstance(tensor, gs.Constant):
                assert tensor.values.shape == tuple(tensor.shape)


def become_a_copy(graph):
    copied = graph.copy()
    graph.functions = [function.copy() for function in graph.functions]
    graph.nodes, graph.inputs, graph.outputs, graph.unread = copied.nodes, copied.inputs, copied.outputs, copied.unread


IDLE_EDITS = {
    "nothing": lambda graph: None,
    "reading": read_everything,
    "sorting": lambda graph: graph.toposort(),
    "copying": become_a_copy,
    "cleaning_a_copy": lambda graph: graph.copy().cleanup(remove_unused_graph_inputs=True),
}


def documented():
    model = parse(BRANCHES)
    model.doc_string, model.domain, model.model_version = "about", "org.example", 7
    model.producer_name, model.producer_version = "maker", "1.2"
    with_weights(model, scale=np.float32([0.5]), spare=np.arange(900, dtype=np.float32))
    model.graph.value_info.append(helper.make_tensor_value_info("w", TensorProto.FLOAT, [2]))
    annotation = model.graph.quantization_annotation.add(tensor_name="y")
    annotation.quant_parameter_tensor_names.add(key="SCALE_TENSOR", value="scale")
    model.graph.input[0].type.denotation = "TENSOR"
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    helper.set_model_props(model, {"names": "{0: 'cat'}"})
    for body in walk.bodies(model):
        for item in (body, *body.node, *body.input, *body.output, *body.value_info, *body.initializer):
            item.doc_string = f"about {item.name}"
            item.metadata_props.add(key="origin", value=item.name)
    return model


def listed_weights(ir):
    text = "g (float[2] v, float[2] x, float[2] w, float u) => (float[2] y)"
    text += "<float[2] w = {1, 2}, float u = {0}, float[2] v = {3, 4}> { m = Mul(x, w)  y = Add(m, v) }"
    return parse(text, opset=8, ir=ir)


def overloads():
    return with_functions("""g (float[2] x, bool c) => (float[2] y) {
            a = local.f:negate(x)  b = local.f:leak<slope = 0.5>(a)
            y = If(c) <then_branch = t () => (float[2] p) { p = local.f:negate(b) },
                       else_branch = e () => (float[2] q) { q = Identity(b) }> }
        <local, overload: "negate"> f (i) => (o) { o = Neg(i) }
        <local, overload: "leak"> f <spare, slope: float = 0.25> (i) => (o) <float[2] o> {
            o = LeakyRelu<alpha: float = @slope>(i) }""")


def sparse(name):
    values, indices = numpy_helper.from_array(np.float32([5, 6]), name), numpy_helper.from_array(np.int64([1, 3]))
    return helper.make_sparse_tensor(values, indices, [2, 2])


def sparse_constant():
    model = parse("g (float[2, 2] x) => (float[2, 2] y) { y = Add(x, s) }")
    model.graph.node.insert(0, helper.make_node("Constant", [], ["s"], sparse_value=sparse("")))
    model.graph.sparse_initializer.append(sparse("spare"))
    return model


def rare_attributes():
    model = parse("g (float[2] x) => (float[2] y) { y = vendor.Op(x) }")
    model.opset_import.add(domain="vendor", version=3)
    tensor, graph = numpy_helper.from_array(np.float32([1])), parse("s () => (float[2] n) { n = Neg(x) }").graph
    values = {"tensors": [tensor, tensor], "graphs": [graph, graph], "sparse": [sparse("")], "bytes": b"\xff\x00"}
    values |= {"texts": [b"\xfe", "é"], "type": model.graph.input[0].type, "zero": 0, "blank": "", "nan": np.nan}
    model.graph.node[0].attribute.extend(helper.make_attribute(name, value) for name, value in values.items())
    for kind in (AttributeProto.INTS, AttributeProto.FLOATS, AttributeProto.STRINGS, AttributeProto.TENSORS):
        model.graph.node[0].attribute.add(name=f"empty_{kind}", type=kind)
    return model


def zip_map():
    return parse(
        """g (float[1, 2] x) => (seq(map(int64, float)) y) {
        y = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1]>(x) }""",
        domains=["ai.onnx.ml"],
    )


def doubled_value_info():
    model = parse("g (float[batch, 2] x) => (float[batch, 2] y) { h = Relu(x)  y = Neg(h) }")
    for name in ("x", "h", "h", "y", "nowhere"):
        model.graph.value_info.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 2]))
    return model


def every_element_type():
    """Each type twice: small enough to stay in the skeleton, and large enough to be lazy."""
    model = parse("g () => (float c) { c = Constant<value_float = 1.0>() }", opset=25, ir=onnx.IR_VERSION)
    for data_type in helper.get_all_tensor_dtypes():
        for size in (3, 8193):
            array = np.resize([1, 0.5, 1], size).astype(str if data_type == TensorProto.STRING else np.float32)
            name = f"w_{data_type}_{size}"
            with_weights(model, **{name: array.astype(helper.tensor_dtype_to_np_dtype(data_type))})
            model.graph.output.append(helper.make_tensor_value_info(name, data_type, [size]))
    return model


MODELS = {
    "docs_metadata_annotations_and_unused_weights": documented,
    "weights_listed_in_ir_3": lambda: listed_weights(3),
    "overridable_weights": lambda: listed_weights(4),
    "overloaded_functions_beside_an_if": overloads,
    "sparse_tensors": sparse_constant,
    "rare_attributes": rare_attributes,
    "a_sequence_of_maps": zip_map,
    "value_info_that_repeats_and_contradicts": doubled_value_info,
    "an_outer_weight_in_two_branches": lambda: parse(BRANCHES),
    "every_element_type": every_element_type,
    "fp16_in_int32_data": lambda: parse("g () => (float16[2] y) <float16[2] w = {15360, 32256}> { y = Neg(w) }"),
}


@pytest.mark.parametrize("edit", IDLE_EDITS)
@pytest.mark.parametrize("model", MODELS)
def test_what_graphsurgeon_loses_or_corrupts_is_kept(model, edit):
    source = MODELS[model]()
    result = edited(source, IDLE_EDITS[edit])
    assert result.SerializeToString() == source.SerializeToString()


@pytest.mark.parametrize("edit", ["nothing", "copying"])
@pytest.mark.parametrize("name", ["silero-vad.onnx", "ultraface-rfb-320.onnx"])
def test_real_exports_come_whole(name, edit):
    path = corpus(f"models/{name}")
    assert edited(path, IDLE_EDITS[edit]).SerializeToString() == path.read_bytes()


@pytest.mark.slow
def test_every_model_of_onnxs_node_tests_comes_whole():
    assert len(node_cases()) > 2000
    for case in node_cases():
        model = onnx.ModelProto.FromString(source := case.model.SerializeToString())
        with as_graph(model) as view:
            read_everything(view.graph)
        assert model.SerializeToString() == source, case.name


def test_a_step_sees_an_inputs_own_shape_and_no_weights_among_the_inputs():
    with as_graph(doubled_value_info()) as view:
        assert view.graph.inputs[0].shape == ["batch", 2]
    with as_graph(listed_weights(4)) as view:
        assert [tensor.name for tensor in view.graph.inputs] == ["x"]


def test_a_failed_edit_leaves_the_model_as_it_was():
    model = documented()
    with pytest.raises(ZeroDivisionError), as_graph(model) as view:
        view.graph.nodes.clear()
        raise ZeroDivisionError
    assert model == documented()
