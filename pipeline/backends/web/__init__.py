"""The `web` backend: the model as it is, run by onnxruntime-web's wasm provider under Node."""

import json
import tempfile
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
from onnx import TensorProto

from pipeline.backends import converters, loading, rules
from pipeline.backends.base import Feeds, Results, TargetModel
from pipeline.backends.declaration import backend
from pipeline.backends.findings import Review, Violation
from pipeline.backends.operator_table import read_table
from pipeline.backends.registry import MODEL_FILE
from pipeline.backends.script import literal
from pipeline.graph.interface import fed_inputs, type_name
from pipeline.onnx_io.weights import Array
from pipeline.runtimes import programs
from pipeline.runtimes.refusal import Refused, refusal
from pipeline.util.installed import NPM, PROGRAM, find_npm_package, find_program, npm_version
from pipeline.util.paths import DATA_SUFFIX
from pipeline.util.process import describe_exit

_PACKAGE = "onnxruntime-web"
_INSTALL = f"install Node.js, and run npm install {_PACKAGE} in the zoo"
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


def _run_feeds(target: TargetModel, folder: Path, feeds: Feeds) -> Results:
    if (node := find_program("node")) is None:
        raise Refused("node is not on PATH", fix=_INSTALL)
    if not (package := find_npm_package(_PACKAGE)) or not npm_version(_PACKAGE):
        raise Refused(f"{_PACKAGE} is not installed", fix=f"run npm install {_PACKAGE} in the zoo")
    try:
        return _run(node, package, folder / target.file(MODEL_FILE), _data_files(target, folder), feeds)
    except Refused as refusal:
        if not refusal.loaded and not refusal.timed_out:
            converters.require_working(node, _INSTALL, lambda model: _run(node, package, model, [], []))
        raise


def _run(node: Path, package: Path, path: Path, data_files: list[str], feeds: Feeds) -> Results:
    name = f"{_PACKAGE} {npm_version(_PACKAGE)}"
    with tempfile.TemporaryDirectory(dir=path.parent.parent) as temporary:
        scratch = Path(temporary)
        request = {
            "package": str(package),
            "model": str(path),
            "data": [{"path": file, "data": str(path.with_name(file))} for file in data_files],
            "feeds": [
                {key: _sent(np.asarray(feed[key]), scratch / f"feed{number}-{at}") for at, key in enumerate(feed)}
                for number, feed in enumerate(feeds)
            ],
        }
        (scratch / "request.json").write_text(json.dumps(request))
        status, said = loading.call(_PACKAGE, programs.run, node, [str(Path(__file__).with_name("run.cjs"))], scratch)
        if status or not (scratch / "answer.json").is_file():
            raise Refused(f"node {describe_exit(status)} while it ran {name}", details=converters.last_words(said))
        answer = json.loads((scratch / "answer.json").read_bytes())
        if "error" in answer:
            loaded = answer["loaded"]
            what = f"{name} cannot {'run' if loaded else 'load'} the model"
            raise refusal(what, answer["error"], path, loaded=loaded, lacks_operator=not loaded)
        outputs = [{key: _received(tensor, scratch) for key, tensor in each.items()} for each in answer["results"]]
    return Results(f"{name} (wasm)", outputs)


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
    files=[MODEL_FILE],
    operators=read_table(__package__, "web").operators,
    opsets=(1, _HIGHEST_OPSET),
    runtime_libraries=[f"{PROGRAM}node", f"{NPM}{_PACKAGE}"],
    onnx_file=MODEL_FILE,
    rules=apply_rules,
    rule_names=("opset", "operator", "type", "size"),
    run_feeds=_run_feeds,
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


def _sent(array: Array, file: Path) -> dict[str, Any]:
    if array.dtype.kind in "OSU":
        strings = [item.decode() if isinstance(item, bytes) else str(item) for item in array.flat]
        return {"type": "string", "dims": array.shape, "strings": strings}
    array.tofile(file)
    return {"type": array.dtype.name, "dims": array.shape, "file": file.name}


def _received(tensor: dict[str, Any], scratch: Path) -> Array:
    if "strings" in tensor:
        return np.array(tensor["strings"], object).reshape(tensor["dims"])
    return np.fromfile(scratch / tensor["file"], tensor["type"]).reshape(tensor["dims"])
