"""What the tests of the quantizing steps share."""

import numpy as np
import onnxruntime as ort

from pipeline.onnx_io import walk
from tests.models import parse, with_weights
from tests.oracle import run, run_as_declared

TIED_FEEDS = [{"ids": np.int64([[1, 5, 7]]), "cached": np.array([flag])} for flag in (True, False)]


def matrices(model, data_type):
    return [
        tensor
        for tensor in walk.tensors(model)
        if tensor.data_type == data_type and sum(size > 1 for size in tensor.dims) > 1
    ]


def run_by_default(model, feeds):
    """Outputs by name, as a user gets them. Only the optimizer's fused kernels saturate."""
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = ort.InferenceSession(model.SerializeToString(), options)
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feeds), strict=True))


def error(result, model, feeds):
    """The root mean square of the error as a fraction of the results', with the optimizer on or off: the larger."""
    expected = {name: array.astype(float) for name, array in run(model, feeds).items()}
    return np.max(
        [
            np.linalg.norm(actual[name] - array) / max(np.linalg.norm(array), 1)
            for actual in (run_as_declared(result, feeds), run_by_default(result, feeds))
            for name, array in expected.items()
        ]
    )


def tied_decoder():
    """A merged decoder: each branch reads one table through Gather, and through Transpose and MatMul."""
    model = parse("""g (int64[1, T] ids, bool[1] cached) => (float[1, T, 512] y) { y = If(cached) <
        then_branch = t () => (float[1, T, 512] a) {
            e1 = Gather(table, ids)  h1 = Tanh(e1)  w1 = Transpose<perm = [1, 0]>(table)  a = MatMul(h1, w1) },
        else_branch = e () => (float[1, T, 512] b) {
            e2 = Gather(table, ids)  h2 = Relu(e2)  w2 = Transpose<perm = [1, 0]>(table)  b = MatMul(h2, w2) }> }""")
    return with_weights(model, table=np.random.default_rng(0).standard_normal((512, 64), np.float32) / 2)
