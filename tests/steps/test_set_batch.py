import numpy as np
import onnx
import pytest

from pipeline.errors import BuildError
from pipeline.graph.elements import dtype_of
from pipeline.graph.interface import fed_inputs, shape_of
from pipeline.onnx_io.walk import nodes_in
from pipeline.steps.append_nms import append_nms
from pipeline.steps.extract import extract
from pipeline.steps.fold_constants import fold_constants
from pipeline.steps.set_batch import set_batch
from pipeline.steps.set_input_shapes import set_input_shapes
from tests.models import names_of, operators, parse, record, shapes_of, with_noise
from tests.oracle import run, run_as_declared
from tests.real_models import EXPORTS, real
from tests.runner import apply_reporting, apply_step
from tests.steps.detectors import yolo
from tests.steps.references import assert_close, assert_follows_reference


def model(text, opset=17, ir=8, **weights):
    return with_noise(parse(f"g {text}", opset, ir), **weights)


def ints(**vectors):
    entries = (f"int64[{len(values)}] {name} = {{{str(values)[1:-1]}}}" for name, values in vectors.items())
    return f"<{', '.join(entries)}>"


def samples(source, count, seed=0):
    """One feed of batch 1 for each sample."""
    rng = np.random.default_rng(seed)
    inputs = fed_inputs(source.graph)
    shapes = [[1] + [size if isinstance(size, int) else 6 for size in shape_of(value)[1:]] for value in inputs]
    return [
        {value.name: rng.random(shape).astype(dtype_of(value)) for value, shape in zip(inputs, shapes, strict=True)}
        for _ in range(count)
    ]


def joined(parts, axis=0):
    return {name: np.concatenate([part[name] for part in parts], axis) for name in parts[0]}


def assert_batches(source, size, output_axis=0, tolerance=1e-5):
    """The result must give what the source gives for each sample alone, and so must the reference."""
    result = apply_step(set_batch, source, size=size)
    for count in [size] if isinstance(size, int) else [1, 3]:
        feeds = samples(source, count)
        outputs = assert_follows_reference(set_batch, source, result, joined(feeds), tolerance, size=size)
        assert_close(outputs, joined([run(source, feed) for feed in feeds], output_axis), tolerance)
    assert {shape_of(value)[0] for value in fed_inputs(result.graph)} == {size}
    return result


BAKED = {
    "reshape": model(
        f"(float[1,2,2,2] x) => (float[1,3] y) {ints(t=[1, 8])} {{ f = Reshape(x, t)  y = MatMul(f, w) }}", w=(8, 3)
    ),
    "reshape that runs at any batch": model(
        f"(float[1,4,1,1] x) => (float[1,4] y) {ints(t=[1, -1])} {{ f = Reshape(x, t)  y = Softmax<axis=1>(f) }}"
    ),
    "reshape in a free batch": model(
        f"(float[n,4,1,1] x) => (float[n,4] y) {ints(t=[1, -1])} {{ f = Reshape(x, t)  y = Softmax<axis=1>(f) }}"
    ),
    "one target for data and for a weight": model(
        f"(float[1,2,3] x) => (float[1,6] y) {ints(t=[1, 6])} {{ a = Reshape(x, t) b = Reshape(w, t) y = Add(a, b) }}",
        w=(6,),
    ),
    "class token": model("(float[1,2,4] x) => (float[1,3,4] y) { y = Concat<axis=1>(token, x) }", token=(1, 1, 4)),
    "class token in a free batch": model(
        "(float[n,2,4] x) => (float[n,3,4] y) { y = Concat<axis=1>(token, x) }", token=(1, 1, 4)
    ),
    "expanded token": model(
        f"(float[1,2,4] x) => (float[1,3,4] y) {ints(t=[1, 1, 4])} {{ e = Expand(w, t)  y = Concat<axis=1>(e, x) }}",
        w=(4,),
    ),
    "constant of shape": model(
        f"(float[1,2] x) => (float[1,5] y) {ints(t=[1, 3])} {{ c = ConstantOfShape(t)  y = Concat<axis=1>(x, c) }}"
    ),
    "expand and tile": model(
        f"(float[1,1,2] x) => (float[1,3,4] y) {ints(t=[1, 3, 2], r=[1, 1, 2])} {{ e = Expand(x, t)  y = Tile(e, r) }}"
    ),
    "tile along the batch": model(f"(float[1,2] x) => (float[3,2] y) {ints(r=[3, 1])} {{ y = Tile(x, r) }}"),
    "resize by a whole factor": model(
        f"(float[1,2,3,3] x) => (float[1,2,6,6] y) {ints(t=[1, 2, 6, 6])} {{ y = Resize(x, , , t) }}"
    ),
    "resize": model(
        f'(float[1,2,3,3] x) => (float[1,2,5,7] y) {ints(t=[1, 2, 5, 7])} {{ y = Resize<mode="linear">(x, , , t) }}'
    ),
    "resize of a free size": model(
        "(float[1,2,h,w] x, float[1,1,h,w] z) => (float[1,1,h,w] y) { s = Shape(z)  y = Resize(x, , , s) }"
    ),
    "slice over every axis": model(
        f"(float[1,4] x) => (float[1,2] y) {ints(a=[0, 1], b=[1, 3])} {{ y = Slice(x, a, b) }}"
    ),
    "slice at opset 9": model("(float[1,4] x) => (float[1,2] y) { y = Slice<starts=[0,1], ends=[1,3]>(x) }", 9, 4),
    "token at opset 7": model("(float[1,2] x) => (float[1,3] y) { y = Concat<axis=1>(w, x) }", 7, 4, w=(1, 1)),
    "squeeze without axes": model("(float[1,3,1] x) => (float[3] y) { s = Squeeze(x)  y = Add(s, w) }", w=(3,)),
    "first sample, and back": model(
        f"""(float[1,2,3] x) => (float[1,2,3] y) {ints(a=[0])} {{
            i = Constant<value_int=0>()  s = Gather(x, i)  n = Softmax<axis=0>(s)  y = Unsqueeze(n, a) }}"""
    ),
    "merged with heads": model(
        f"""(float[1,5,8] x) => (float[1,5,8] y) {ints(a=[1, 5, 2, 4], b=[2, 5, 4], c=[1, 2, 5, 4], d=[1, 5, 8])} {{
            s = Reshape(x, a)  t = Transpose<perm=[0,2,1,3]>(s)  q = Reshape(t, b)  k = Transpose<perm=[0,2,1]>(q)
            l = MatMul(q, k)  m = Add(l, bias)  p = Softmax(m)  v = MatMul(p, q)
            u = Reshape(v, c)  o = Transpose<perm=[0,2,1,3]>(u)  y = Reshape(o, d) }}""",
        bias=(2, 5, 5),
    ),
    "tokens first, as in torch's attention": model(
        f"""(float[1,5,8] x) => (float[1,5,8] y) {ints(a=[5, 2, 4], b=[5, 8], c=[5, 1, 8])} {{
            s = Transpose<perm=[1,0,2]>(x)  h = Reshape(s, a)  q = Transpose<perm=[1,0,2]>(h)
            k = Transpose<perm=[1,2,0]>(h)  l = MatMul(q, k)  v = MatMul(l, q)  t = Transpose<perm=[1,0,2]>(v)
            f = Reshape(t, b)  g = Gemm(f, w, bias)  r = Reshape(g, c)  y = Transpose<perm=[1,0,2]>(r) }}""",
        w=(8, 8),
        bias=(5, 8),
    ),
    "channel shuffle": model(
        f"""(float[1,4,2,2] x) => (float[1,2,2,2] y) {ints(a=[2, 2, 4], b=[2, -1, 2, 2, 2])} {{
            r = Reshape(x, a)  t = Transpose<perm=[1,0,2]>(r)  s = Reshape(t, b)
            i = Constant<value_int=1>()  y = Gather(s, i) }}"""
    ),
    "free sizes with a baked batch": model(
        f"""(float[1,2,h,w] x) => (float[1,2,h,w] y) {ints(t=[1, 2, -1])} {{
            f = Reshape(x, t)  p = Softmax(f)  s = Shape(x)  y = Reshape(p, s) }}"""
    ),
    "divided by its own size": model(
        "(float[1,t] x) => (float[1,t] y) { n = Size(x)  f = Cast<to=1>(n)  y = Div(x, f) }"
    ),
    "computed target with -1": model(
        f"""(float[1,a,b,2] x) => (float[1,a,b,2] y) {ints(rest=[-1])} {{
            s = Shape<start=1>(x)  t = Concat<axis=0>(rest, s)  y = Reshape(x, t) }}"""
    ),
    "lstm with a stored state": model(
        f"""(float[1,4,3] x) => (float[1,2] y) {ints(t=[1, 2])} {{
            s = Transpose<perm=[1,0,2]>(x)  all, h = LSTM<hidden_size=2>(s, w, r, , , h0, h0)  y = Reshape(h, t) }}""",
        w=(1, 8, 3),
        r=(1, 8, 2),
        h0=(1, 1, 2),
    ),
    "einsum": model(
        f"""(float[1,3,4] x) => (float[1,9] y) {ints(t=[1, 9])} {{
            e = Einsum<equation="...id,...jd->...ij">(x, x)  y = Reshape(e, t) }}"""
    ),
    "a size that is read from the shape": model(
        f"""(float[1,2,3] x) => (float[1,6] y) {ints(first=[0], rest=[-1])} {{
            s = Shape(x)  n = Gather(s, first)  t = Concat<axis=0>(n, rest)  y = Reshape(x, t) }}"""
    ),
    "assignment to a slice": model(
        f"""(float[1,3] x) => (float[1,3] y, float[1,1] z) {ints(a=[0], b=[2], c=[1])} {{
            i = Constant<value = int64[1,2,2] {{0, 1, 0, 2}}>()  s = Slice(x, a, b, c)  y = ScatterND(x, i, s)
            j = Constant<value = int64[1,1,2] {{0, 2}}>()  z = GatherND(y, j) }}"""
    ),
    "a mask that is flattened and indexed": model(
        f"""(float[1,t] x) => (float[1,2] y) {ints(i=[3, 0], t=[1, 2])} {{
            f = Flatten<axis=2>(x)  g = Gather(f, i)  y = Reshape(g, t) }}"""
    ),
    "indices from a free batch": model(
        """(float[n,2] x) => (float[n,2] y) <int64 zero = {0}, int64 one = {1}> {
            s = Shape(x)  n = Gather(s, zero)  i = Range(zero, n, one)  y = Gather(x, i) }"""
    ),
    "branches": model(
        f"""(float[1,2,2] x) => (float[1,4] y) {ints(t=[1, 4])} {{
            c = Constant<value = bool {{1}}>()
            y = If(c) <then_branch = a () => (float[1,4] p) {{ p = Reshape(x, t) }},
                       else_branch = b () => (float[1,4] q) {{ q = Neg(w) }}> }}""",
        w=(1, 4),
    ),
    "an output that all samples share": model(
        "(float[1,2] x) => (float[1,2] y, float[1,3] anchors) { y = Relu(x)  anchors = Abs(w) }", w=(1, 3)
    ),
    "target listed as an input": model(
        "(float[1,2,2] x, int64[2] t = {1, 4}) => (float[1,4] y) { y = Reshape(x, t) }", 9, 4
    ),
    "names that new nodes would take": model(
        """(float[1,2] Shape) => (float[1,3] Expand_output_0) {
            [Gather] sizes = Relu(Shape)  [Expand] Expand_output_0 = Concat<axis=1>(Shape_output_0, sizes) }""",
        Shape_output_0=(1, 1),
    ),
}


@pytest.mark.parametrize("size", [4, "batch"])
@pytest.mark.parametrize("name", BAKED)
def test_gives_each_samples_own_result(name, size):
    assert_batches(BAKED[name], size)


@pytest.mark.parametrize("name", BAKED)
def test_leaves_nothing_unused(name):
    """onnxruntime warns of each unused initializer, at every load."""
    graph = apply_step(set_batch, BAKED[name], size="n").graph
    used = {name for node in nodes_in(graph) for name in node.input} | {value.name for value in graph.output}
    assert {tensor.name for tensor in graph.initializer} <= used
    assert all(used.intersection(node.output) for node in graph.node)


def test_an_output_keeps_a_batch_that_is_not_first():
    source = model("(float[1,3,2] x) => (float[3,1,2] y) { y = Transpose<perm=[1,0,2]>(x) }")
    assert shapes_of(assert_batches(source, "n", output_axis=1).graph.output) == {"y": [3, "n", 2]}


@pytest.mark.parametrize("old", [1, 2])
def test_anchors_stay_as_they_are(old):
    source = model(f"(float[{old},3] x) => (float[{old},3] y, float[6,4] a) {{ y = Relu(x)  a = Abs(w) }}", w=(6, 4))
    result = apply_step(set_batch, source, size="n")
    assert shapes_of(result.graph.output) == {"y": ["n", 3], "a": [6, 4]}
    for count in (1, 3):
        assert_follows_reference(set_batch, source, result, joined(samples(source, count)), size="n")


@pytest.mark.parametrize("per_class", [False, True])
def test_follows_the_batch_through_the_tail_that_append_nms_wrote(per_class):
    assert_batches(apply_step(append_nms, yolo("1,7,40"), head="yolo", per_class=per_class), "n")


def random_chain(rng, batch):
    """Reshapes and transposes, between nodes that tell the axes apart."""
    shape, lines, targets, weights = [batch, 2, 3, 2], [], {}, {}
    for index in range(6):
        x, y, axis = f"t{index}", f"t{index + 1}", rng.integers(len(shape))
        match rng.choice(["Reshape", "Reshape", "Transpose", "Softmax", "Add", "Concat", "MatMul"]):
            case "Reshape":
                factors = [p for p in (2, 3) for power in range(1, 8) if np.prod(shape) % p**power == 0]
                rest = np.prod(shape) // np.prod(factors)
                parts = np.array_split(rng.permutation([*factors, rest, 1]), rng.integers(2, 5))
                shape = targets[f"s{index}"] = [int(np.prod(part)) for part in parts]
                lines.append(f"{y} = Reshape({x}, s{index})")
            case "Transpose":
                order = rng.permutation(len(shape)).tolist()
                shape = [shape[each] for each in order]
                lines.append(f"{y} = Transpose<perm={order}>({x})")
            case "Softmax":
                lines.append(f"{y} = Softmax<axis={axis}>({x})")
            case "Add":
                weights[f"w{index}"] = [size if rng.random() < 0.5 else 1 for size in shape]
                lines.append(f"{y} = Add({x}, w{index})")
            case "Concat":
                weights[f"w{index}"], shape = shape, [size * (1 + (at == axis)) for at, size in enumerate(shape)]
                lines.append(f"{y} = Concat<axis={axis}>({x}, w{index})")
            case "MatMul":
                weights[f"w{index}"] = [shape[-1]] * 2
                lines.append(f"{y} = MatMul({x}, w{index})")
    text = f"{ints(flat=[batch, -1], **targets)} {{ {' '.join(lines)} y = Reshape(t6, flat) }}"
    return model(f"(float[{batch},2,3,2] t0) => (float[{batch},{np.prod(shape) // batch}] y) {text}", **weights)


@pytest.mark.slow
@pytest.mark.parametrize(("batch", "least"), [(1, 110), (2, 5)])
def test_a_random_chain_is_right_or_declined(batch, least):
    rng, rewritten = np.random.default_rng(0), 0
    for _ in range(150):
        source, size = random_chain(rng, batch), ["n", 6][rng.integers(2)]
        try:
            result = apply_step(set_batch, source, size=size)
        except BuildError as error:
            assert error.what.startswith(("set_batch declined", 'output "y" has the batch')), error
            continue
        x = rng.random((6, 2, 3, 2), np.float32)
        expected = joined([run(source, {"t0": part}) for part in np.split(x, 6 // batch)])
        assert_close(run_as_declared(result, {"t0": x}), expected)
        rewritten += 1
    assert rewritten >= least


@pytest.mark.slow
def test_minilm_with_a_batch_of_one_baked_in_and_a_free_length():
    pinned = apply_step(set_input_shapes, real("minilm"), dims={"batch_size": 1})
    source = apply_step(fold_constants, pinned)
    assert_follows_reference(set_batch, source, apply_step(set_batch, source, size="n"), EXPORTS["minilm"], size="n")


def test_axes_and_inputs_choose_where_the_samples_are():
    source = model(
        """(float[4,1,3] x, float[1,1,2] state, float[2] gain) => (float[1,1,2] y) {
            all, h = GRU<hidden_size=2>(x, w, r, , , state)  y = Mul(h, gain) }""",
        w=(1, 6, 3),
        r=(1, 6, 2),
    )
    parameters = {"size": "n", "inputs": ["x", "state"], "axes": {"x": 1, "state": 1, "y": -2}}
    result = apply_step(set_batch, source, **parameters)
    shapes = shapes_of([*result.graph.input, *result.graph.output])
    assert shapes == {"x": [4, "n", 3], "state": [1, "n", 2], "gain": [2], "y": [1, "n", 2]}
    rng = np.random.default_rng(0)
    feeds = {
        name: rng.random([3 if s == "n" else s for s in shapes[name]], np.float32)
        for name in names_of(source.graph.input)
    }
    assert_follows_reference(set_batch, source, result, feeds, **parameters)


@pytest.mark.parametrize(("size", "count"), [(1, 1), (6, 6), ("n", 3)])
def test_leaves_a_larger_batch(size, count):
    source = model(
        f"""(float[4,2,3] x) => (float[4,12] y) {ints(z=[4, 1, 3], a=[16, 3], b=[4, 12])} {{
            zeros = ConstantOfShape(z)  c = Concat<axis=1>(token, x, zeros)  f = Reshape(c, a)  p = Softmax(f)
            y = Reshape(p, b) }}"""
    )
    source.graph.initializer.append(onnx.numpy_helper.from_array(np.tile(np.float32([1, 2, 3]), (4, 1, 1)), "token"))
    x = np.random.default_rng(0).random((count, 2, 3), np.float32)
    outputs = assert_follows_reference(set_batch, source, apply_step(set_batch, source, size=size), {"x": x}, size=size)
    assert_close(outputs, {"y": np.stack([run(source, {"x": np.stack([each] * 4)})["y"][0] for each in x])})


@pytest.mark.parametrize(
    ("body", "shape", "output", "node"),
    [
        ("[mix] y = Softmax<axis=0>(x)", "1,3", "1,3", 'Softmax "mix"'),
        ("[mix] m = ReduceMean<axes=[0]>(x)  y = Sub(x, m)", "1,3", "1,3", 'ReduceMean "mix"'),
        ("[mix] m = ReduceMax(x)  y = Div(x, m)", "1,3", "1,3", 'ReduceMax "mix"'),
        ("t = Transpose(x)  [mix] y = MatMul(x, t)", "1,3", "1,1", 'MatMul "mix"'),
        ("t = Transpose(x)  [mix] y = MatMul(t, x)", "4,3", "3,3", 'MatMul "mix"'),
        ("[mix] y = Concat<axis=0>(x, x)", "1,3", "2,3", 'Concat "mix"'),
        ("[mix] y = Add(x, w)", "2,3", "2,3", 'Add "mix"'),
        ("[mix] y = Softmax<axis=0>(x)", "n,3", "n,3", 'Softmax "mix"'),
        ("[mix] i = NonZero(x)  y = Cast<to=1>(i)", "1,3", "2,k", 'NonZero "mix"'),
    ],
)
def test_declines_where_samples_mix(body, shape, output, node):
    with pytest.raises(BuildError, match=f"set_batch declined {node}"):
        apply_step(set_batch, model(f"(float[{shape}] x) => (float[{output}] y) {{ {body} }}", w=(2, 3)), size=8)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"size": 0}, "cannot work with size = 0"),
        ({"size": -1}, "cannot work with size = -1"),
        ({"size": "4"}, "without quotes"),
        ({"size": ""}, "cannot work with size"),
        ({"size": "t", "inputs": ["x"]}, 'already called "t"'),
        ({"size": 2}, r'input "gain" \[3\] does not have the batch of "x"'),
        ({"size": 2, "inputs": ["z"]}, 'unknown input "z"'),
        ({"size": 2, "inputs": ["x"], "axes": {"x": 3}}, "has no axis 3"),
        ({"size": 2, "inputs": ["x"], "axes": {"y": 3}}, "has no axis 3"),
        ({"size": 2, "inputs": ["x"], "axes": {"yy": 0}}, 'did you mean "y"'),
    ],
)
def test_refuses_wrong_parameters(parameters, message):
    source = model("(float[1,t,3] x, float[3] gain) => (float[1,t,3] y) { y = Mul(x, gain) }")
    with pytest.raises(BuildError, match=message):
        apply_step(set_batch, source, **parameters)


def test_drops_recorded_sizes_and_reports_what_it_rewrote():
    source = onnx.ModelProto()
    source.CopyFrom(BAKED["reshape"])
    result, report = apply_reporting(set_batch, record(source, f=[1, 8]), size="n")
    assert report.changed == ['the batch of "x" is now n', 'rewrote Reshape writing "f"']
    assert shapes_of(result.graph.output) == {"y": ["n", 3]}
    assert run_as_declared(result, joined(samples(source, 2)))["y"].shape == (2, 3)


def test_says_that_it_raised_the_opset():
    assert "raised the opset from 7 to 8" in str(
        apply_reporting(set_batch, BAKED["token at opset 7"], size=2)[1].changed
    )


def test_a_free_batch_keeps_its_nodes():
    source = model(
        f"""(float[n,2,3] x) => (float[n,6] y) {ints(rest=[-1])} {{
            s = Shape<end=1>(x)  t = Concat<axis=0>(s, rest)  y = Reshape(x, t) }}"""
    )
    result = assert_batches(source, 5)
    assert result.graph.node == source.graph.node
    assert shapes_of(result.graph.output) == {"y": [5, 6]}


def loaded(name):
    found = real(name)
    return found if isinstance(found, onnx.ModelProto) else onnx.load(found)


@pytest.mark.slow
@pytest.mark.parametrize("folded", [False, True])
@pytest.mark.parametrize("name", ["digits-cnn", "ultraface-rfb-320", "yolo11n", "yolo-depth"])
def test_real_exports(name, folded):
    source = apply_step(fold_constants, loaded(name)) if folded else loaded(name)
    assert_batches(source, 2 if folded else "batch", tolerance=1e-4)


@pytest.mark.slow
def test_an_ssd_takes_a_batch_once_its_nms_is_cut_off():
    with pytest.raises(BuildError, match=r"(?s)declined NonMaxSuppression .*append_nms"):
        apply_step(set_batch, real("ssd-mobilenet-v1"), size=2)
    trunk = apply_step(extract, real("ssd-mobilenet-v1"), outputs=["concat", "convert_scores", "anchors"])
    feeds = {"normalized_input_image_tensor": np.random.default_rng(0).integers(0, 256, (2, 300, 300, 3), np.uint8)}
    batched = apply_step(set_batch, trunk, size="n")
    assert_follows_reference(set_batch, trunk, batched, feeds, 1e-4, size="n")
    assert run_as_declared(apply_step(append_nms, batched), feeds)["nmsed_boxes"].shape == (2, 10, 4)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "size", "axes"), [("minilm", 2, {}), ("silero-vad", 3, {"state": 1, "stateN": 1})])
def test_real_exports_with_a_free_batch_keep_their_nodes(name, size, axes):
    source = loaded(name)
    result = apply_step(set_batch, source, size=size, axes=axes)
    assert operators(result.graph) == operators(source.graph)
    assert_follows_reference(set_batch, source, result, EXPORTS[name], 1e-4, size=size, axes=axes)
