from copy import deepcopy

import numpy as np
import onnx
import pytest
from hypothesis import given
from onnx import TensorProto, helper, numpy_helper

from pipeline.errors import BuildError
from pipeline.steps.to_fp32 import to_fp32
from tests.models import parse
from tests.oracle import assert_same, run, run_as_declared
from tests.real_models import corpus
from tests.runner import apply_reporting, apply_step
from tests.steps.wired_graphs import wired_graphs

HALVES = [TensorProto.FLOAT16, TensorProto.BFLOAT16]
# 16 is BFLOAT16's number and 10 is FLOAT16's, so a careless step would change the sizes too.
EVERY_PLACE = """<ir_version: 10, opset_import: ["" : 22, "local" : 1]>
g (TYPE[2, 2] x, seq(TYPE[2]) list, optional(TYPE[2]) maybe, bool flag) => (TYPE[2, 2] y, seq(TYPE) empty)
<TYPE[2, 2] noted, int64[2] shape = {2, 2}> {
    zeros = ConstantOfShape<value = TYPE[1] {0}>(shape)
    eye = EyeLike<dtype = NUMBER, k = 10>(x)
    noise = RandomNormalLike<dtype = NUMBER>(x)
    empty = SequenceEmpty<dtype = NUMBER>()
    noted = Sum(zeros, eye, noise)
    called = local.Convert<kind = NUMBER, diagonal = 16>(noted)
    y = If(flag) <then_branch = t () => (TYPE[2, 2] a) { a = Cast<to = NUMBER>(called) },
        else_branch = e () => (TYPE[2, 2] b) <TYPE own = {0}> { c = Constant<value = TYPE {0}>()  b = Sum(x, c, own) }>
}
<domain: "local", opset_import: ["" : 22]>
Convert <kind, diagonal, fallback: int = NUMBER> (i) => (o) {
    eye = EyeLike<k: int = @diagonal>(i)  c = Cast<to: int = @kind>(eye)  o = Cast<to: int = @fallback>(c) }"""


def every_place(data_type):
    name = TensorProto.DataType.Name(data_type).lower()
    return onnx.parser.parse_model(EVERY_PLACE.replace("TYPE", name).replace("NUMBER", str(data_type)))


@pytest.mark.parametrize("half", HALVES)
def test_every_place_that_holds_a_type_is_widened_and_nothing_else(half):
    result = apply_step(to_fp32, every_place(half))
    assert onnx.printer.to_text(result) == onnx.printer.to_text(every_place(TensorProto.FLOAT))


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize("count", [6, 3000])
def test_weights_keep_their_exact_values_in_any_storage(half, raw, count):
    values = np.resize([0.1, -30000, 6e-8, np.inf, np.nan, -0.0], count).astype(helper.tensor_dtype_to_np_dtype(half))
    model = parse(f"g () => ({TensorProto.DataType.Name(half).lower()}[{count}] y) {{ y = Identity(w) }}")
    weight = TensorProto(name="w", data_type=half, dims=[count], int32_data=values.view(np.uint16).tolist())
    model.graph.initializer.append(numpy_helper.from_array(values, "w") if raw else weight)
    assert run(apply_step(to_fp32, model), {})["y"].tobytes() == values.astype(np.float32).tobytes()


def test_a_sparse_constant_is_widened():
    model = parse("g () => (float16[4] y) { y = Constant() }")
    parts = numpy_helper.from_array(np.float16([1.5]), "v"), numpy_helper.from_array(np.int64([2]))
    model.graph.node[0].attribute.append(helper.make_attribute("sparse_value", helper.make_sparse_tensor(*parts, [4])))
    values = apply_step(to_fp32, model).graph.node[0].attribute[0].sparse_tensor.values
    np.testing.assert_array_equal(numpy_helper.to_array(values), np.float32([1.5]), strict=True)


def test_a_vendors_attribute_stays_with_a_warning():
    model = parse("g (float16[2] x) => (float16[2] y) { [own] y = vendor.Op<to = 10>(x) }", domains=["vendor"])
    result, report = apply_reporting(to_fp32, model)
    assert result.graph.node == model.graph.node
    assert report.warnings == ['Op "own" is a vendor\'s operator, so its "to" stays']


def test_a_bit_cast_is_declined():
    with pytest.raises(BuildError, match="reinterprets 16 bits"):
        apply_step(to_fp32, parse("g (float16[2] x) => (int16[2] y) { y = BitCast<to = 5>(x) }", opset=26, ir=13))


def test_nothing_to_widen_fails_unless_optional():
    model = parse("g (double[2] x) => (float[2] y) { y = Cast<to = 1>(x) }")
    with pytest.raises(BuildError, match="to_fp32 rewrote nothing"):
        apply_step(to_fp32, model)
    assert apply_step(to_fp32, model, optional=True) == model


@given(wired_graphs())
def test_a_random_graph_in_half_precision_widens_to_its_fp32_twin(wired):
    weights = [tensor for tensor in wired.model.graph.initializer if tensor.data_type == TensorProto.FLOAT]
    half = onnx.parser.parse_model(onnx.printer.to_text(_without(wired.model, weights)).replace("float[", "float16["))
    for tensor in weights:
        rounded = np.float16(numpy_helper.to_array(tensor))
        half.graph.initializer.append(numpy_helper.from_array(rounded, tensor.name))
        tensor.CopyFrom(numpy_helper.from_array(np.float32(rounded), tensor.name))
    assert_same(run_as_declared(apply_step(to_fp32, half), wired.feeds), run(wired.model, wired.feeds))


def _without(model, weights):
    copy = deepcopy(model)
    for tensor in weights:
        copy.graph.initializer.remove(tensor)
    return copy


def test_widened_jasper_matches_pytorch():
    reference, source = np.load(corpus("models/reference-outputs.npz")), corpus("models/jasper-fp16.onnx")
    result = apply_step(to_fp32, source)
    assert result.graph.node == onnx.load(source).graph.node
    actual = run_as_declared(result, {"input__0": np.float32(reference["jasper_input"])})["output__0"]
    np.testing.assert_allclose(actual, reference["jasper_output"], atol=5e-5, rtol=0, strict=True)


DOUBLES = """g (double[1, 1, 2] x) => (double[1, 1, 2] y) <double[1, 1, 1] w = {0.1}, double top = {1e300}> {
    half = Cast<to = 10>(x)
    wide = Cast<to = 11>(half)
    c = Conv(wide, w)
    y = Min(c, top)
}"""


def test_doubles_are_narrowed_only_when_asked():
    assert apply_step(to_fp32, parse(DOUBLES)).graph.input[0].type.tensor_type.elem_type == TensorProto.DOUBLE
    result, report = apply_reporting(to_fp32, parse(DOUBLES), doubles=True)
    x = np.array([[[1.5, -3]]], np.float32)
    assert_same(run_as_declared(result, {"x": x}), {"y": x * np.float32(0.1)})
    assert report.warnings == ['"top" was clamped to FLOAT\'s range']
    assert numpy_helper.to_array(result.graph.initializer[1]) == np.finfo(np.float32).max


def test_a_bit_cast_of_a_double_is_declined():
    model = parse("g (double[2] x) => (int64[2] y) { y = BitCast<to = 7>(x) }", opset=26, ir=13)
    with pytest.raises(BuildError, match="reinterprets 64 bits"):
        apply_step(to_fp32, model, doubles=True)
