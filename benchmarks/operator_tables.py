"""Write the operator table of web, ncnn or litert, by running ONNX's node tests through the backend.

    python -m benchmarks.operator_tables BACKEND [--extend] [MODEL.onnx ...]

An operator is listed once one of its tests comes out right. Converters recognise some operators only in the form that
exporters write, so those of each graph in usual_uses.toml, and of each MODEL, that comes out right are listed too.
"""

import argparse
import contextlib
import json
import os
import subprocess
import tempfile
import tomllib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx
import onnxruntime
from onnx.backend.test.case import node as node_tests
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

from pipeline.backends import converters, runner
from pipeline.backends.analysis import Analysis, Dependence
from pipeline.backends.base import TargetModel
from pipeline.backends.registry import BUILT_IN
from pipeline.engine.code import version_of
from pipeline.engine.own_code import PACKAGE
from pipeline.errors import BuildError
from pipeline.onnx_io import walk
from pipeline.onnx_io.reader import read_model
from pipeline.runtimes.refusal import Refused
from pipeline.util.process import ChildBug

Case = tuple[str, onnx.ModelProto, dict[str, Any]]

_VERSIONS = {
    "web": {"onnxruntime-web": "npm:onnxruntime-web"},
    "ncnn": {"pnnx": "program:pnnx", "ncnn": "ncnn"},
    "litert": {"onnx2tf": "program:onnx2tf", "LiteRT": "ai-edge-litert"},
}
_NO_TEST = "(no test)"
_USUAL_USES = Path(__file__).with_name("usual_uses.toml")
_STANDARD = {schema.name for schema in onnx.defs.get_all_schemas()}
_TESTS_TRIED = 4
_USUAL_OPSETS, _USUAL_IR = (17, 21), 10
_RANDOM = ("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
# onnx2tf takes seconds to start, so one process imports it and forks for each case. Small graphs need no onnxsim.
_ONNX2TF_SERVER = """
import json, os, signal, sys
import onnx2tf.onnx2tf, onnx2tf.tflite_builder
for line in sys.stdin:
    folder, arguments = json.loads(line)
    if not os.fork():
        os.chdir(folder)
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        signal.alarm(60)
        sys.argv[1:] = [*arguments, "-nuo"]
        try:
            onnx2tf.main()
        finally:
            os._exit(0)
    os.wait()
    print(flush=True)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("backend", choices=_VERSIONS)
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--extend", action="store_true", help="keep the table's rows, and run no node test")
    arguments = parser.parse_intermixed_args()
    backend = arguments.backend
    table = Path(PACKAGE, *BUILT_IN[backend].split(".")[1:], f"{backend}.tsv")
    onnxruntime.set_default_logger_severity(4)
    os.environ.setdefault("ZOOMAKE_TIMEOUT", "20")  # pnnx never ends on some tests
    with _quick_onnx2tf() if backend == "litert" else contextlib.nullcontext():
        if arguments.extend:
            rows = [line.split("\t") for line in table.read_text().splitlines() if not line.startswith("#")]
            listed = {row[0]: row[1] for row in rows[1:]}
        else:
            listed = _sweep(backend)
        for name, model, feed in chain(_usual_uses(), _models(arguments.models)):
            analysis = Analysis(model)
            used = {node.op_type for node in analysis.nodes if analysis.dependence(node) == Dependence.DATA}
            if new := sorted(used - listed.keys()):
                is_right = _is_right(backend, model, feed)
                listed |= dict.fromkeys(new if is_right else (), name)
                print(*new, name if is_right else "-", flush=True)
    versions = " and ".join(f"{name} {version_of(library)}" for name, library in _VERSIONS[backend].items())
    lines = [
        f"# source: running the node tests of ONNX {onnx.__version__} through it",
        f"# version: {versions}",
        "# Written by benchmarks/operator_tables.py. The second column is the test or the model that came out right.",
        "operator\tevidence",
        *(f"{operator}\t{evidence}" for operator, evidence in sorted(listed.items())),
    ]
    table.write_text("".join(f"{line}\n" for line in lines))


def _sweep(backend: str) -> dict[str, str]:
    """By operator, the first of its node tests that came out right."""
    outcomes = {}
    for operator, cases in sorted(_cases(backend).items()):
        for name, model, feed in cases:
            outcomes[operator] = name if _is_right(backend, model, feed) else ""
            if outcomes[operator]:
                break
        print(operator, outcomes.get(operator, _NO_TEST) or "-", flush=True)
    if backend == "web":  # it is built from onnxruntime's kernels, some of which no test reaches with plain tensors
        kernels = (each.op_name for each in get_all_opkernel_def() if each.domain in ("", "ai.onnx.ml"))
        outcomes = dict.fromkeys(filter(_STANDARD.__contains__, kernels), _NO_TEST) | outcomes
    return {operator: name for operator, name in outcomes.items() if name}


def _usual_uses() -> Iterator[Case]:
    for name, graph in tomllib.loads(_USUAL_USES.read_text()).items():
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {graph}')
        yield _with_weights((f"{_USUAL_USES.name}: {name}", model, converters.probe_feed(model)))


def _models(paths: Sequence[Path]) -> Iterator[Case]:
    for path in paths:
        model = onnx.load(path)
        if all(value.type.HasField("tensor_type") for value in model.graph.input):
            yield path.name, model, converters.probe_feed(model)


def _cases(backend: str) -> dict[str, Iterator[Case]]:
    """By operator, a few of its tests: first those in FP32, and those with the most axes."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        tests = node_tests.collect_testcases(None)
    by_operator: dict[str, list[Case]] = {}
    for test in tests:
        assert test.model and test.data_sets
        arrays = [onnx.numpy_helper.to_array(a) if isinstance(a, onnx.TensorProto) else a for a in test.data_sets[0][0]]
        if len(test.model.graph.node) == 1 and all(isinstance(each, np.ndarray | np.generic) for each in arrays):
            feed = {value.name: np.asarray(array) for value, array in zip(test.model.graph.input, arrays, strict=True)}
            by_operator.setdefault(test.model.graph.node[0].op_type, []).append((test.name, test.model, feed))

    def unusual(case: Case) -> tuple[Any, ...]:
        first = next(iter(case[2].values()), np.zeros(0))
        return first.dtype != np.float32, not first.size, -min(first.ndim, 4), len(case[0])

    def tried(cases: list[Case]) -> Iterator[Case]:
        runnable = (case for case in map(_in_usual_opset, sorted(cases, key=unusual)) if _expected(*case[1:]))
        for case in islice(runnable, _TESTS_TRIED):
            if backend != "web" and len(case[2]) > 1:
                yield _with_weights(case)
            yield case

    return {operator: tried(cases) for operator, cases in by_operator.items()}


def _in_usual_opset(case: Case) -> Case:
    """The tests have each operator's newest version, which exporters do not write yet."""
    name, original, feed = case
    for opset in _USUAL_OPSETS:
        model = onnx.ModelProto.FromString(original.SerializeToString())
        model.ir_version = min(model.ir_version, _USUAL_IR)
        for entry in model.opset_import:
            entry.version = opset if entry.domain in ("", "ai.onnx") else entry.version
        with contextlib.suppress(onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
            onnx.checker.check_model(model, full_check=True)
            if _expected(model, feed):
                return name, model, feed
    return case


def _with_weights(case: Case) -> Case:
    """All inputs but the first become weights, as they mostly are in a real model."""
    name, original, feed = case
    model = onnx.ModelProto.FromString(original.SerializeToString())
    first, *others = feed
    model.graph.initializer.extend(onnx.numpy_helper.from_array(feed[each], each) for each in others)
    del model.graph.input[1:]
    model.ir_version = max(model.ir_version, 4)
    return name, model, {first: feed[first]}


def _expected(model: onnx.ModelProto, feed: Mapping[str, Any]) -> dict[str, Any]:
    """onnxruntime's results, or nothing if it has none that are plain tensors."""
    try:
        results = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    except Exception:  # its errors have no common base
        return {}
    is_plain = all(isinstance(each, np.ndarray) for each in results)
    return {value.name: each for value, each in zip(model.graph.output, results, strict=True)} if is_plain else {}


def _is_right(backend: str, model: onnx.ModelProto, feed: Mapping[str, Any]) -> bool:
    if not (expected := _expected(model, feed)):
        return False
    with tempfile.TemporaryDirectory() as scratch:
        path, folder = Path(scratch, "model.onnx"), Path(scratch, "files")
        folder.mkdir()
        onnx.save(model, path)
        target = TargetModel(backend, read_model(path), path, None, {}, (), None)
        if any(each.rule != "operator" for each in runner.review(target).broken):
            return False
        try:
            runner.write_artifact(target, folder)
            with runner.open(target, folder) as session:
                results = session.run(feed)
        except (BuildError, ChildBug):
            return False
    is_random = any(node.op_type in _RANDOM for node in walk.nodes(model))
    return all(_agree(results.get(name), each, is_random) for name, each in expected.items())


def _agree(actual: Any, expected: Any, shape_only: bool) -> bool:
    if actual is None or actual.squeeze().shape != expected.squeeze().shape:
        return False
    if expected.dtype.kind != "f":
        return shape_only or np.array_equal(actual.squeeze(), expected.squeeze())
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-3)
    return shape_only or np.allclose(actual.squeeze(), expected.squeeze(), rtol=0, atol=2e-3 * scale, equal_nan=True)


@contextlib.contextmanager
def _quick_onnx2tf() -> Iterator[None]:
    @cache
    def server(program: Path) -> subprocess.Popen[str]:
        command = [str(program.with_name("python")), "-I", "-c", _ONNX2TF_SERVER]
        return stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))

    def convert(converter: converters.Converter, program: Path, scratch: Path, options: Sequence[str]) -> None:
        process = server(program)
        assert process.stdin and process.stdout
        print(json.dumps([os.fspath(scratch), [*converter.arguments, *options]]), file=process.stdin, flush=True)
        process.stdout.readline()
        if not all((scratch / file).is_file() for file in converter.files):
            raise Refused(f"{converter.name} cannot convert the model")

    with contextlib.ExitStack() as stack, mock.patch.object(converters.Converter, "convert", convert):
        yield


if __name__ == "__main__":
    main()
