"""Models for the rules and the uses that ONNX's node tests leave out. onnxruntime gives the expected results."""

from functools import cache

import numpy as np
from onnx import helper

from tests.models import parse
from tests.oracle import run

QUANTIZED = "<float s = {0.05}, float t = {0.07}, uint8 z = {120}, uint8 o = {99}>"
TREES = """nodes_treeids = [0, 0, 0, 0, 0, 1, 1, 1], nodes_nodeids = [0, 1, 2, 3, 4, 0, 1, 2],
    nodes_featureids = [0, 2, 0, 0, 0, 1, 0, 0], nodes_values = [0.1, -0.4, 0.0, 0.0, 0.0, 0.3, 0.0, 0.0],
    nodes_modes = ["BRANCH_LT", "BRANCH_LT", "LEAF", "LEAF", "LEAF", "BRANCH_LT", "LEAF", "LEAF"],
    nodes_truenodeids = [1, 3, 0, 0, 0, 1, 0, 0], nodes_falsenodeids = [2, 4, 0, 0, 0, 2, 0, 0],
    nodes_missing_value_tracks_true = [1, 0, 0, 0, 0, 1, 0, 0],
    KIND_treeids = [0, 0, 0, 1, 1], KIND_nodeids = [2, 3, 4, 1, 2]"""
WEIGHTS, SHARES = "[0.5, -1.0, 2.0, 0.25, -0.75]", "[0.1, 0.45, 0.3, 0.25, 0.0]"
CLASSIFIER = "(float[20,3] x) => (int64[20] l, float[20,%d] p) { l, p = ai.onnx.ml.TreeEnsembleClassifier<%s, %s>(x) }"
CLASSES = TREES.replace("KIND", "class")


def einsum(equation, result, *shapes):
    inputs = ", ".join(f"float[{shape}] x{index}" for index, shape in enumerate(shapes))
    names = ", ".join(f"x{index}" for index in range(len(shapes)))
    return (
        f'({inputs}) => (float{f"[{result}]" if result else ""} y) {{ y = Einsum<equation = "{equation}">({names}) }}'
    )


def microsoft(inputs, result, call, constants=""):
    return f"({inputs}) => ({result} y) {constants} {{ y = com.microsoft.{call} }}"


def numbers(kind, shape, name):
    """An initializer in ONNX's text format."""
    rng, count = np.random.default_rng(len(name)), int(np.prod(shape))
    values = {"float": rng.uniform(0.01, 0.1, count).round(3), "uint8": rng.integers(0, 256, count)}
    listed = ", ".join(map(str, values.get(kind, rng.integers(-60, 60, count))))
    return f"{kind}{list(shape)} {name} = {{{listed}}}"


def nbits(bits, more="", width=32):
    blocks = -(-width // 16)
    codes, zeros = numbers("uint8", (3, blocks, 2 * bits), "w"), numbers("uint8", (3 * -(-blocks * bits // 8),), "zero")
    constants = f"<{codes}, {zeros}, {numbers('float', (3 * blocks,), 's')}, float[3] b = {{1, 2, 3}}>"
    call = f"MatMulNBits<K = {width}, N = 3, bits = {bits}, block_size = 16>(x, w, s{more})"
    return microsoft(f"float[2,{width}] x", "float[2,3]", call, constants)


def through_rank_6(body, constants=""):
    """`body` computes "z" from "h", which has six axes."""
    return f"""(float[2,72] x) => (float[N] y) <int64[6] six = {{2, 3, 2, 1, 3, 4}}, int64[1] flat = {{-1}}{constants}>
        {{ h = Reshape(x, six)  {body}  y = Reshape(z, flat) }}"""


def recurrent(op, gates, settings, more=""):
    return f"""(float[4,2,3] x, float[2,{5 * gates},3] w, float[2,{5 * gates},5] r, float[2,{10 * gates}] b,
        float[2,2,5] h) => (float[4,2,2,5] y, float[2,2,5] last) {{
        y, last = {op}<hidden_size = 5, direction = "bidirectional"{settings}>(x, w, r, b, "", h{more}) }}"""


TEXTS = [
    "(int64[9] x) => (int32[9] y, int64[9] z) { z = Cast<to = 7>(x) y = Cast<to = 6>(z) }",
    "(int32[9] x) => (float[9] y) { z = Cast<to = 7>(x) y = Cast<to = 1>(z) }",
    "(float[9] x) => (float[9] y) { z = Cast<to = 6>(x) y = Cast<to = 1>(z) }",
    "(int8[9] x) => (bool[9] y) { y = Cast<to = 9>(x) }",
    "(bool[9] x) => (int64[9] y) { y = Cast<to = 7>(x) }",
    "(int32[9] x) => (int8[9] y, uint8[9] z) <int32 k = {77}> { m = Mul(x, k) s = Cast<to = 3>(m) y = Identity(s) "
    "u = Cast<to = 2>(m) z = Identity(u) }",
    "(float[300,2] x, int8[4] i) => (float[4,2] y) { j = Cast<to = 7>(i) y = Gather(x, j) }",
    "(float[2,4,3] x) => (float[2,5,3] y) <int64[5] i = {2, 1, 0, 3, 1}> { y = Gather<axis = 1>(x, i) }",
    "(int32[9] a, int32[3,1] b) => (int32[3,9] x, int32[3,9] y, int32[3,9] z) <int32 k = {16777259}> "
    "{ c = Mul(a, k) d = Mul(b, k) x = BitwiseAnd(c, d) y = BitwiseOr(c, d) z = BitwiseXor(c, d) }",
    "(int64[9] a, int64[9] b) => (int64[9] y) <int64 k = {72057594037927941}> { c = Mul(a, k) y = BitwiseXor(c, b) }",
    '(float[2,3] x) => (float y) { y = ReduceSum<keepdims = 0>(x, "") }',
    "(float[2,3,4] x) => (float[2,3,1] y) { y = GlobalLpPool<p = 3>(x) }",
    "(float[3,4,4] x) => (float[3] y) { y = Det(x) }",
    "(float[200] x, float[200] d) => (float[200] y) { y = Mod<fmod = 1>(x, d) }",
    "(float[200] x) => (float[200] y) <float d = {0.3}> { y = Mod<fmod = 1>(x, d) }",
    "(float[1,1,2,2] x, float[1,3,3,2] p) => (float[1,1,3,3] y) { y = GridSample(x, p) }",
    """(float[8] x) => (int64[1] y) <int64 z = {0}, float t = {0.5}, int64[1] none = {-1}> {
        h = Greater(x, t) i = NonZero(h) n = Size(i) c = Greater(n, z) y = If(c) <
        then_branch = a () => (int64[1] p) { p = Gather<axis = 1>(i, z) },
        else_branch = b () => (int64[1] q) { q = Identity(none) }> }""",
    "(float[2,3] x) => (float[2,3] y) <float[2,3] s = {1, 2, 3, 4, 5, 6}, float far = {30}> "
    "{ z = Add(x, far) y = LayerNormalization<axis = 0>(z, s) }",
    einsum("ii", "", "3,3"),
    einsum("i,ij->i", "3", "3", "3,4"),
    einsum("iji->ji", "2,3", "3,2,3"),
    einsum("...ik,kj...->ij...", "3,5,2", "2,3,4", "4,5,2"),
    einsum("...ij,...jk->...ik", "2,6,3,5", "2,1,3,4", "1,6,4,5"),
    einsum("ab,bc,cd,d->da", "5,2", "2,3", "3,4", "4,5", "5"),
    einsum("bhqd,bkhd->bqkh", "2,4,6,3", "2,3,4,5", "2,6,3,5"),
    einsum("abcd,dcef->fabe", "7,2,3,6", "2,3,4,5", "5,4,6,7"),
    einsum("ij,jk->ik", "2,4", "2,1", "3,4"),
    einsum("ca,ab", "4,2", "2,3", "3,4"),
    recurrent("RNN", 1, ', activations = ["Relu", "Tanh"], clip = 1.5'),
    recurrent("GRU", 3, ""),
    recurrent("GRU", 3, ", linear_before_reset = 1"),
    recurrent("LSTM", 4, "", ", h"),
    "(float[2,7] x, float[2,3] z) => (float[2,8] y, int64 n, float[2,3] at) <int64 three = {3}, int64 one = {1}> "
    "{ a = SplitToSequence<axis = 1>(x, three) b = SequenceInsert(a, z, one) c = SequenceInsert(b, z) "
    "d = SequenceErase(c, one) e = SequenceErase(d) f = SequenceAt(e, one) at = Identity(f) n = SequenceLength(e) "
    "g = SequenceErase(c) h = SequenceErase(g, one) j = ConcatFromSequence<axis = 1>(h) k = SequenceAt(h, two) "
    "y = Concat<axis = 1>(j, k) }".replace("int64 one", "int64 two = {2}, int64 one"),
    "(float[3,2] x, bool p) => (float[2] y, float[2,3] z) { s = SplitToSequence<keepdims = 0>(x) i = Cast<to = 7>(p) "
    "y = SequenceAt(s, i) z = ConcatFromSequence<axis = -1, new_axis = 1>(s) }",
    "(float[2] x) => (float[2] y, bool has) { o = Optional(x) y = OptionalGetElement(o) has = OptionalHasElement(o) }",
    """(float[2] x, bool c) => (float[2] y, bool[2] z) { y, z = If(c) <
        then_branch = t () => (float[2] a, bool[2] p) <float k = {3}> { a = Mul(x, k) p = Less(a, x) },
        else_branch = e () => (float[2] b, bool[2] q) { b = Relu(x) q = Equal(b, x) }> }""",
    """(float[2] x) => (float[2] y, float[3,2] all) <int64 n = {3}, bool go = {1}> { y, all = Loop(n, go, x) <
        body = b (int64 i, bool c, float[2] s) => (bool d, float[2] t, float[2] u) <float k = {2}> {
            d = Identity(c) f = Cast<to = 1>(i) u = Mul(s, k) v = Add(u, f) t = Add(v, x) }> }""",
    """(float[2] h, float[2,3] x) => (float[2] y, float[2,3] all) { y, all = Scan(h, x) <num_scan_inputs = 1,
        scan_input_axes = [1], scan_input_directions = [1], scan_output_axes = [1], scan_output_directions = [1],
        body = b (float[2] s, float[2] e) => (float[2] t, float[2] u) { t = Add(s, e) u = Mul(t, e) }> }""",
    *(
        f"(float[2,4] x, float[4] b) => (float[2,4] y) {{ y = com.microsoft.{call} }}"
        for call in ("Gelu(x)", "BiasGelu(x, b)", "FastGelu(x, b)", "QuickGelu<alpha = 1.5>(x)")
    ),
    "(float[1,2,4] x, float[1,2,4] k, float[4] s, float[4] b) => (float[1,2,4] y) "
    "{ y = com.microsoft.SkipLayerNormalization<epsilon = 1e-5>(x, k, s, b, s) }",
    *(
        f"(uint8[1,2,5] a, uint8[1,2,5] b) => (uint8[1,2,N] y) {QUANTIZED} {{ y = com.microsoft.QLinear{call} }}"
        for call in (
            "Add(a, s, z, b, t, o, t, z)",
            "Mul(a, s, z, b, t, o, t, z)",
            "Sigmoid(a, s, z, t, o)",
            "LeakyRelu<alpha = 0.13>(a, s, z, t, o)",
            "GlobalAveragePool(a, s, z, t, o)",
            "AveragePool<kernel_shape = [3]>(a, s, z, t, o)",
            "Concat<axis = 2>(t, o, a, s, z, b, t, z)",
        )
    ),
    "(uint8[1,2,4] x, uint8[3,2,2] w) => (uint8[1,3,4] y) <float s = {0.05}, float[3] k = {0.001, 0.002, 0.003}, "
    "uint8 z = {120}, int32[3] b = {900, -400, 7}> { y = QLinearConv<pads = [1, 0]>(x, s, z, w, k, z, s, z, b) }",
    *(
        f"(float[20,3] x) => (float[20,N] y) <int64[2] i = {{2, 0}}> {{ y = ai.onnx.ml.{call} }}"
        for call in (
            "Scaler<offset = [1.0, 2.0, 3.0], scale = [0.5, 2.0, 1.0]>(x)",
            "Binarizer<threshold = 0.25>(x)",
            *(f'Normalizer<norm = "{norm}">(x)' for norm in ("L1", "L2", "MAX")),
            "ArrayFeatureExtractor(x, i)",
            "LinearRegressor<targets = 2, coefficients = [1.0, 2.0, 3.0, -1.0, 0.5, 0.0], intercepts = [1.0, 2.0]>(x)",
        )
    ),
    f"""(float[20,3] x) => (float[20,2] y) {{ root = Sqrt(x) y = ai.onnx.ml.TreeEnsembleRegressor<n_targets = 2,
        base_values = [0.5, 1.0], target_ids = [0, 0, 0, 1, 1], target_weights = {WEIGHTS},
        {TREES.replace("KIND", "target")}>(root) }}""",
    """(float[20,3] x) => (int64[20] l, float[20,2] p) { l, p = ai.onnx.ml.LinearClassifier<classlabels_ints = [7, 3],
        coefficients = [1.0, 2.0, 3.0, -1.0, 0.5, 0.0], intercepts = [1.0, 2.0], post_transform = "LOGISTIC">(x) }""",
    CLASSIFIER
    % (
        3,
        CLASSES,
        f"classlabels_int64s = [4, 5, 6], class_ids = [0, 1, 2, 1, 0], class_weights = {SHARES}, "
        'post_transform = "SOFTMAX"',
    ),
    CLASSIFIER % (2, CLASSES, f"classlabels_int64s = [0, 1], class_ids = [0, 0, 0, 0, 0], class_weights = {SHARES}"),
    CLASSIFIER
    % (
        2,
        CLASSES,
        f"classlabels_int64s = [0, 1], class_ids = [0, 0, 0, 0, 0], class_weights = {WEIGHTS}, "
        'post_transform = "LOGISTIC"',
    ),
]
INTEGER_WEIGHT = f"{numbers('int8', (4, 12), 'w')}, {numbers('float', (12,), 'b')}, {numbers('float', (12,), 'each')}"
TEXTS += [
    *(
        microsoft("float[1,2,5] x, float[2,2,3] w, float[2] b, float[1,2,3] z", "float[1,2,3]", f"FusedConv<{call}")
        for call in (
            'activation = "Relu">(x, w)',
            'activation = "Clip", activation_params = [-0.5, 0.7]>(x, w, b, z)',
            'activation = "HardSigmoid", activation_params = [0.3, 0.4]>(x, w, b)',
        )
    ),
    microsoft(
        "float[2,3] x, float[4,3] w, float[4] b",
        "float[2,4]",
        'FusedGemm<transB = 1, beta = 0.5, activation = "LeakyRelu", activation_alpha = 0.2>(x, w, b)',
    ),
    microsoft("float[2,3,4] x, float[2,5,4] w", "float[2,3,5]", "FusedMatMul<alpha = 0.5, transB = 1>(x, w)"),
    microsoft("float[4,2,3] x, float[2,4,5] w", "float[2,3,5]", "FusedMatMul<transA = 1, transBatchA = 1>(x, w)"),
    microsoft(
        "float[1,2,4] x, float[1,2,4] k, float[4] s",
        "float[1,2,4]",
        "SkipSimplifiedLayerNormalization<epsilon = 1e-5>(x, k, s, s)",
    ),
    """(float[5,4] w, float[6,4] p, float[4] s) => (float[1,3,4] y, int32[1] n)
        <int32[1,3] i = {4, 0, 2}, int32[1,3] m = {1, 1, 0}> {
        y, n = com.microsoft.EmbedLayerNormalization<epsilon = 1e-5>(i, i, w, p, w, s, s, m) }""",
    *(
        microsoft(
            "float[2,3,4] x, float[4,12] w, float[12] b, float[2,3,4] k",
            "float[2,3,4]",
            call,
            "<int32[2] lengths = {3, 2}, int32[2,3] flags = {1, 1, 0, 1, 0, 1}>",
        )
        for call in (
            "Attention<num_heads = 2>(x, w, b, lengths)",
            "Attention<num_heads = 2, unidirectional = 1, scale = 0.3>(x, w, b)",
            "MultiHeadAttention<num_heads = 2>(x, k, k, b, flags)",
        )
    ),
    *(
        microsoft(
            "uint8[2,3,4] a, float[2,3,4] x",
            result,
            call,
            QUANTIZED.replace(">", f", int8 n = {{3}}, {INTEGER_WEIGHT}>"),
        )
        for result, call in (
            ("float[2,3,12]", "MatMulIntegerToFloat(a, w, s, each, z, n, b)"),
            ("float[2,3,12]", "DynamicQuantizeMatMul(x, w, t, n, b)"),
            ("float[2,3,4]", 'QAttention<num_heads = 2>(a, w, b, s, t, "", z, n)'),
            ("uint8[2,3,4]", "QuantizeLinear(x, s, z)"),
            ("float[2,3,4]", "DequantizeLinear(a, s, z)"),
            ("uint8[2,1,4]", "QLinearGlobalAveragePool<channels_last = 1>(a, s, z, t, o)"),
            ("uint8[2,2,4]", "NhwcMaxPool<kernel_shape = [2]>(a)"),
        )
    ),
    *(
        microsoft(
            "uint8[2,4] a",
            result,
            f"QGemm<transB = 1, alpha = 0.03>(a, s, z, w, each, zeros, c{more})",
            QUANTIZED.replace(
                ">",
                f", {numbers('int8', (3, 4), 'w')}, {numbers('float', (3,), 'each')}, int8[3] zeros = {{0, 0, 0}}, "
                "int32[3] c = {900, -400, 7}>",
            ),
        )
        for result, more in (("uint8[2,3]", ", t, o"), ("float[2,3]", ""))
    ),
    microsoft(
        "uint8[2,5] a",
        "uint8[2,5]",
        "QLinearSoftmax<axis = -1, opset = 13>(a, s, z, step, none)",
        QUANTIZED.replace(">", ", float step = {0.00390625}, uint8 none = {0}>"),
    ),
    microsoft("uint8[9] a, uint8[9] b, bool[9] c", "uint8[9]", "QLinearWhere(c, a, s, z, b, t, o, t, z)", QUANTIZED),
    microsoft(
        "uint8[1,4,2] x",
        "uint8[1,3,3]",
        "QLinearConv<channels_last = 1>(x, s, z, w, k, z, s, z)",
        QUANTIZED.replace(">", f", float k = {{0.002}}, {numbers('uint8', (3, 2, 2), 'w')}>"),
    ),
    nbits(4, ', zero, "", b', width=40),
    nbits(8, ", zero"),
    microsoft(
        "float[1] x",
        "float[2,32]",
        "GatherBlockQuantized<block_size = 16>(w, i, s, zero)",
        f"<int64[2] i = {{2, 0}}, {numbers('uint8', (3, 16), 'w')}, {numbers('float', (3, 2), 's')}, "
        f"{numbers('uint8', (3, 1), 'zero')}>",
    ),
    through_rank_6("z = Transpose<perm = [5, 1, 3, 0, 4, 2]>(h)"),
    through_rank_6("a, b, c = Split<axis = 1, num_outputs = 3>(h)  m = Mul(a, b)  z = Concat<axis = -2>(m, c)"),
    through_rank_6("s = Softmax<axis = 2>(h)  z = ReduceMax(s, axes)", ", int64[2] axes = {1, -1}"),
    through_rank_6(
        "z = Slice(h, first, last, at)", ", int64[2] first = {1, 0}, int64[2] last = {9, -1}, int64[2] at = {1, 5}"
    ),
    through_rank_6(
        "g = Gather<axis = 1>(h, i)  z = Add(g, k)", f", int64 i = {{-1}}, {numbers('float', (2, 1, 1, 3, 1), 'k')}"
    ),
    through_rank_6("z = Add(h, k)", f", {numbers('float', (2, 1, 2, 1, 1, 4), 'k')}"),
    through_rank_6("t = Transpose<perm = [0, 1, 2, 3, 5, 4]>(h)  z = MatMul(h, t)"),
    "(int64[9] x, uint32[9] u) => (int64[9] y, uint32[9] z) { v = Cast<to = 12>(x)  s = Sub(u, v)  p = Mul(s, s) "
    "z = Max(p, u)  y = Cast<to = 7>(p) }",
    through_rank_6("z = Expand(h, more)", ", int64[7] more = {2, 1, 1, 1, 3, 1, 1}"),
    "(float[2,7,3] x) => (float[2,3,3,3] y) <int64[3,3] i = {0, 2, 4, 1, 3, 5, 2, 4, -1}> "
    "{ y = Gather<axis = 1>(x, i) }",
    "(float[2,4] x) => (float[2,8] y) <int64[8] i = {0, 1, 1, 2, 2, 3, 3, 3}> { y = Gather<axis = 1>(x, i) }",
    "(float[2,3,4] x, float[4,2] w) => (float[2,3,2] y) <float[1,1,2] b = {1, 2}> { p = MatMul(x, w)  y = Add(p, b) }",
    "(float[3,4] x, float[4,2] w) => (float[1,3,2] y) <float[1,1,2] b = {1, 2}> { p = MatMul(x, w)  y = Add(b, p) }",
]
OTHER_OPSETS = {
    nbits(4): 21,
    "(float[2,3,4] x) => (float[2,3,4] y) { y = Hardmax(x) }": 11,
    "(float[2,3] x) => (float[2] y) { y = ReduceL1<axes = [1], keepdims = 0>(x) }": 6,
    "(float[2,3] x) => (float[2,3] y) { y = HardSigmoid(x) }": 7,
}


def feeds_for(model, seed=0):
    rng, feeds = np.random.default_rng(seed), {}
    for value in model.graph.input:
        dtype = helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        shape = [axis.dim_value or 3 for axis in value.type.tensor_type.shape.dim]
        low, high = {"b": (0, 2), "u": (0, 256)}.get(dtype.kind, (-128, 128))
        values = rng.standard_normal(shape) if dtype.kind == "f" else rng.integers(low, high, shape)
        feeds[value.name] = np.asarray(values).astype(dtype)
    return feeds


@cache
def own_cases():
    """(name, model, feeds, expected)."""
    cases = []
    for text, opset in (dict.fromkeys(TEXTS, 18) | OTHER_OPSETS).items():
        model = parse(f"g {text}", opset, domains=[each for each in ("com.microsoft", "ai.onnx.ml") if each in text])
        feeds = feeds_for(model)
        cases.append((" ".join(text.split()), model, feeds, list(run(model, feeds).values())))
    return cases
