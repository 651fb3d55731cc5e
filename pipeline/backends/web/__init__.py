"""The `web` backend: the model as it is, run by onnxruntime-web's wasm provider under Node."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from onnx import TensorProto

from pipeline.backends import converters, loading, rules
from pipeline.backends.base import TargetModel, backend
from pipeline.backends.findings import Review, Violation
from pipeline.backends.operator_table import read_table
from pipeline.backends.registry import MODEL_FILE
from pipeline.backends.script import literal
from pipeline.graph.interface import fed_inputs, type_name
from pipeline.graph.quantization.precision import Precision
from pipeline.runtimes.refusal import Refused
from pipeline.runtimes.session import Session
from pipeline.runtimes.tools import find_npm_package, find_program, npm_version
from pipeline.runtimes.web import WebModel
from pipeline.util.installed import NPM, PROGRAM
from pipeline.util.paths import DATA_SUFFIX

_PACKAGE = "onnxruntime-web"
_INSTALL = "run `zoomake install web`"
_WASM_MEMORY = 4 * 2**30
_HIGHEST_OPSET, _HIGHEST_IR = 26, 13
_TYPED_ARRAYS = {
    *(TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BOOL, TensorProto.STRING),
    *(getattr(TensorProto, f"{sign}INT{bits}") for sign in ("", "U") for bits in (8, 16, 32, 64)),
}


def apply_rules(target: TargetModel, review: Review) -> None:
    model, table = target.model, read_table(__package__, "web")
    rules.check_opset(review, model, table.version, 1, _HIGHEST_OPSET)
    rules.check_ir_version(review, model, table.version, _HIGHEST_IR, _HIGHEST_OPSET)
    rules.check_operators(review, model, _PACKAGE, rules.ONNXRUNTIME_DOMAINS, table.operators)
    rules.check_interface_types(review, model, _PACKAGE, set(TensorProto.DataType.values()) - _TYPED_ARRAYS)
    if rules.weight_bytes(model) >= _WASM_MEMORY:
        message = "the weights do not fit into the 4 GiB that WebAssembly can address"
        review.broken.append(Violation("size", message, "make the model smaller, as with quantize_weights"))
    review.notes += [table.citation, "only the wasm provider is run, which says nothing of WebGPU or WebNN"]


@contextmanager
def _open(target: TargetModel, folder: Path) -> Iterator[Session[WebModel]]:
    if (node := find_program("node")) is None:
        raise Refused("node is not installed", fix=_INSTALL)
    if not (package := find_npm_package(_PACKAGE)) or not (version := npm_version(_PACKAGE)):
        raise Refused(f"{_PACKAGE} is not installed", fix=_INSTALL)

    def in_node(model: Path, data_files: list[str]) -> Session[WebModel]:
        home = folder.parent if os.access(folder.parent, os.W_OK) else None  # a pulled artifact may be read-only
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=home)))
        load = partial(WebModel, node, package, f"{_PACKAGE} {version}", model, data_files, scratch, target.threads)
        return stack.enter_context(loading.BackendSession(load, _PACKAGE))

    with ExitStack() as stack:
        try:
            session = in_node(folder / target.file(MODEL_FILE), _data_files(target, folder))
        except Refused as refusal:
            if not refusal.timed_out:
                converters.require_working(node, "web", lambda model: in_node(model, []))
            raise
        yield session


def _describe(target: TargetModel, folder: Path) -> dict[str, Any]:
    data = "".join(
        f", externalData: [{{ path: {literal(file)}, data: {_url(file)} }}]" for file in _data_files(target, folder)
    )
    lines = [
        f'import * as ort from "{_PACKAGE}";',
        f'const options = {{ executionProviders: ["wasm"]{data} }};',
        f"const session = await ort.InferenceSession.create({_url(target.file(MODEL_FILE))}, options);",
        "// Each of `inputs` has `data`, a typed array, and `dims`.",
        "const outputs = await session.run({",
    ]
    for value in fed_inputs(target.model.graph):
        key = json.dumps(value.name)
        lines.append(f'  [{key}]: new ort.Tensor("{type_name(value.type)}", inputs[{key}].data, inputs[{key}].dims),')
    return {"deploy": "\n".join([*lines, "});"])}


@backend(
    name="web",
    precision=Precision("onnxruntime"),
    files=[MODEL_FILE],
    operators=read_table(__package__, "web").operators,
    opsets=(1, _HIGHEST_OPSET),
    runtime_libraries=[f"{PROGRAM}node", f"{NPM}{_PACKAGE}"],
    onnx_file=MODEL_FILE,
    rules=apply_rules,
    rule_names=("opset", "operator", "type", "size"),
    open=_open,
    timed=True,
    describe=_describe,
)
def write(target: TargetModel, folder: Path) -> dict[str, str]:
    """A browser: the model, run by onnxruntime-web's wasm provider under Node"""
    return target.write_model(folder)


def _url(file: str) -> str:
    return literal(f"./{quote(file)}")


def _data_files(target: TargetModel, folder: Path) -> list[str]:
    name = target.file(MODEL_FILE) + DATA_SUFFIX
    return [name] if (folder / name).is_file() else []
