"""Show the interface, nodes and tensors in which two model files differ, matched by name.

With --run, both also run on the same inputs, and the largest error of each output is shown.
"""

import argparse
import hashlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from pipeline.checks.baseline import Baseline, run_source
from pipeline.checks.input_settings import require_known_names
from pipeline.checks.model_file import only
from pipeline.checks.plan import CheckPlan
from pipeline.checks.real_samples import read_real_samples
from pipeline.checks.samples import Sampler
from pipeline.checks.tolerance import EXACT, arrays_in, measure, worst
from pipeline.checks.transition import transitions_of
from pipeline.cli.common.options import add_verify_option
from pipeline.cli.common.output import report, section
from pipeline.cli.common.parameters import VERIFY, from_arguments, verify_settings
from pipeline.errors import BuildError
from pipeline.graph.elements import element_name
from pipeline.graph.interface import shape_of, type_name
from pipeline.manifest.model import Verify
from pipeline.onnx_io import tensor_refs, walk
from pipeline.onnx_io.external import data_file
from pipeline.onnx_io.reader import read_model
from pipeline.runtimes.refusal import Refused
from pipeline.store.digest import hash_bytes
from pipeline.store.files import read_chunks
from pipeline.util.process import ChildDied
from pipeline.util.text import changed_order, quoted, readable, shape_text
from pipeline.work.workspace import temporary_workspace

EXAMPLE = """
zoomake diff before.onnx after.onnx
zoomake diff before.onnx after.onnx --run --verify dims.batch=2
"""

_SIGNS = {"removed": "-", "added": "+", "changed": "~"}


SECTIONS = ("model", "inputs", "outputs", "nodes", "tensors")

Part = dict[str, str]
"""A node, a tensor or the like, as the text of each of its properties. The first says what it is."""

_DIGEST_SHOWN = 16
_VALUES_SHOWN = 8


_ADVICE = "say what to feed with --verify, such as --verify shapes.NAME=1,3,224,224 or --verify inputs=real.npz"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", type=Path, metavar="A", help="an .onnx or .onnxtxt file")
    parser.add_argument("second", type=Path, metavar="B", help="another")
    parser.add_argument("--run", action="store_true", help="measure the numeric drift; --verify implies it")
    add_verify_option(parser)


def run(arguments: argparse.Namespace) -> int:
    verify = verify_settings(from_arguments(arguments.verify, VERIFY))
    sections = compare_files(arguments.first, arguments.second)
    document: dict[str, Any] = {"same": not any(sections.values()), **sections}
    lines = [line for title, rows in sections.items() for line in section(title, list(map(_difference_row, rows)))]
    lines = lines[1:] or ["no differences"]
    if arguments.run or arguments.verify:
        drift = document["drift"] = measure_drift(arguments.first, arguments.second, verify)
        lines += section(f"drift, fed {drift['inputs']}", list(map(_drift_row, drift["outputs"])))
    report(arguments, document, lines)
    return 0


def _difference_row(row: dict[str, Any]) -> list[str]:
    return [f"{_SIGNS[row['change']]} {row['name']}", "; ".join(row["details"])]


def _drift_row(row: dict[str, Any]) -> list[str]:
    if row["max_error"] is None:
        return [row["name"], row["note"]]
    return [row["name"], f"largest error {row['max_error']:.3g}, among values up to {row['largest_value']:.3g}"]


def compare_files(first: Path, second: Path) -> dict[str, list[dict[str, Any]]]:
    """For each section, what was removed, added or changed on the way from the first file to the second."""
    old, new = _Inventory(first).parts, _Inventory(second).parts
    for group in ("inputs", "outputs"):
        if orders := changed_order(old[group], new[group]):
            for side, order in zip((old, new), orders, strict=True):
                side["model"][f"order of {group}"] = {"value": order}
    return {group: list(_differences(old[group], new[group])) for group in SECTIONS}


def _differences(old: dict[str, Part], new: dict[str, Part]) -> Iterator[dict[str, Any]]:
    for name in old | new:
        if name not in old or name not in new:
            part = old.get(name) or new[name]
            change = "added" if name in new else "removed"
            yield {"name": name, "change": change, "details": [next(iter(part.values()))]}
        elif (before := old[name]) != (after := new[name]):
            keys = [key for key in before | after if before.get(key) != after.get(key)]
            details = [f"{key}: {before.get(key, 'none')} -> {after.get(key, 'none')}" for key in keys]
            yield {"name": name, "change": "changed", "details": details}


class _Inventory:
    """Every part of a model file as text, by section and name, so that two files can be compared."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.parts: dict[str, dict[str, Part]] = {group: {} for group in SECTIONS}
        model = read_model(path)
        self._add("model", "IR version", {"value": str(model.ir_version)})
        for opset in model.opset_import:
            self._add("model", f"opset {opset.domain or 'ai.onnx'}", {"version": str(opset.version)})
        for entry in model.metadata_props:
            self._add("model", f"metadata {entry.key}", {"value": str(entry.value)})
        for group, values in (("inputs", model.graph.input), ("outputs", model.graph.output)):
            for value in values:
                self._add(group, str(value.name), {"type": _declared_type(value)})
        self._add_body(model.graph, "")
        for function in model.functions:
            name = f"function {function.domain}.{function.name} {function.overload}".strip()
            signature = f"{function.input[:]} to {function.output[:]}"
            self._add("model", name, {"signature": signature} | self._attributes(function.attribute_proto, name))
            self._add_body(function, f"{name} > ")

    def _add(self, group: str, name: str, part: Part) -> None:
        self.parts[group][self._free_name(group, name, part.get("outputs", ""))] = part

    def _free_name(self, group: str, name: str, mark: str) -> str:
        while name in self.parts[group]:  # nodes may share a name
            name += f" ({mark or 'again'})"
        return name

    def _add_body(self, body: walk.Body, scope: str) -> None:
        if isinstance(body, onnx.GraphProto):
            for tensor in body.initializer:
                self._add("tensors", f"{scope}{tensor.name}", self._tensor(tensor))
            for sparse in body.sparse_initializer:
                self._add("tensors", f"{scope}{sparse.values.name}", self._sparse(sparse))
        for node in body.node:
            name = scope + (str(node.name) if node.name else walk.label(node))
            part = {
                "operator": walk.operator_name(node),
                "overload": str(node.overload),
                "inputs": f"[{', '.join(map(str, node.input))}]",
                "outputs": f"[{', '.join(map(str, node.output))}]",
            }
            name = self._free_name("nodes", name, part["outputs"])
            self._add("nodes", name, part | self._attributes(node.attribute, name))

    def _attributes(self, attributes: Any, owner: str) -> Part:
        part = {}
        for attribute in attributes:
            value = f"@{attribute.ref_attr_name}" if attribute.ref_attr_name else _value_of(attribute)
            place = f"{owner} > {attribute.name} > "
            texts = [self._value(item, place) for item in (value if isinstance(value, list) else [value])]
            part[f"attribute {attribute.name}"] = f"[{', '.join(texts)}]" if isinstance(value, list) else texts[0]
        return part

    def _value(self, value: object, scope: str) -> str:
        if isinstance(value, onnx.GraphProto):
            self._add_body(value, scope)
            sides = ([f"{v.name} {_declared_type(v)}" for v in side] for side in (value.input, value.output))
            return "a graph from {} to {}".format(*sides)
        if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
            part = self._tensor(value) if isinstance(value, onnx.TensorProto) else self._sparse(value)
            return " ".join(part.values())
        if isinstance(value, bytes):
            return readable(value)
        return f"{value:.9g}" if isinstance(value, float) else " ".join(str(value).split())

    def _sparse(self, sparse: onnx.SparseTensorProto) -> Part:
        values, indices = self._tensor(sparse.values)["values"], self._tensor(sparse.indices)["values"]
        kind = f"sparse {element_name(sparse.values.data_type)} {sparse.dims[:]}"
        return {"type": kind, "values": values, "indices": indices}

    def _tensor(self, tensor: onnx.TensorProto) -> Part:
        return {"type": f"{element_name(tensor.data_type)} {tensor.dims[:]}", "values": self._values(tensor)}

    def _values(self, tensor: onnx.TensorProto) -> str:
        """Up to a few values in full, and more as a hash. The text does not depend on how the file stores them."""
        if tensor_refs.is_lazy(tensor):
            location, span = tensor_refs.location(tensor), tensor_refs.range_of(tensor, self._path.parent)
            file = self._path if location == self._path.name else data_file(self._path, location)
            chunks = read_chunks(file, span.offset, tensor_refs.byte_size(tensor))
            if tensor_refs.is_large(tensor):
                digest = hashlib.sha256()
                for chunk in chunks:
                    digest.update(chunk)
                return f"sha256 {digest.hexdigest()[:_DIGEST_SHOWN]}"
            tensor_refs.embed(tensor, b"".join(chunks))
        try:
            array = numpy_helper.to_array(tensor)
            if array.size <= _VALUES_SHOWN:
                return f"[{', '.join(map(str, array.flat))}]"
            data = numpy_helper.from_array(array).raw_data or repr(tensor.string_data[:]).encode()
        except (ValueError, TypeError, KeyError):  # its values do not fit its type or its shape
            data = tensor.SerializeToString()
        return f"sha256 {hash_bytes(data)[:_DIGEST_SHOWN]}"


def _value_of(attribute: onnx.AttributeProto) -> Any:
    return onnx.helper.get_attribute_value(attribute) if attribute.type else attribute


def _declared_type(value: onnx.ValueInfoProto) -> str:
    return f"{type_name(value.type)} {shape_text(shape_of(value))}".rstrip()


def measure_drift(first: Path, second: Path, verify: Verify) -> dict[str, Any]:
    """Run both files on the same inputs, and give the largest error of each output, paired by name or position."""
    with temporary_workspace() as workspace:
        models = workspace.load_file(first), workspace.load_file(second)
        chain = workspace.chain(*models, str(second), "precision", verify)
        source, [transition] = transitions_of(chain)
        plan = CheckPlan(source, [transition])
        origins = {name: transition.origin(name) for name in transition.after.outputs}
        pairs = {name: old for name, old in origins.items() if old in plan.fetched[0]}
        if not pairs:
            raise BuildError("the two models have no output in common that can be run", fix="leave out --run")
        require_known_names(verify, [source], source)
        real = read_real_samples(chain, source, [transition])
        baseline = run_source(plan, Sampler(plan, verify, chain.seed, real.at(0, [transition]) if real else None))
        if not isinstance(baseline, Baseline):
            raise BuildError(
                f"{first} runs on none of the inputs that were tried", details=[baseline.text], fix=_ADVICE
            )
        expected = baseline.samples
        carried = [only(plan.carry(values, 0, 1), transition.after.inputs) for values in expected]
        if missing := [name for name in transition.after.inputs if any(name not in feed for feed in carried)]:
            raise BuildError(
                f"{first} has no input with a name and a shape to match {quoted(missing)} of {second}",
                fix="leave out --run",
            )
        try:
            actual = transition.after.run(carried, list(pairs))
        except ChildDied as death:
            raise BuildError(f"onnxruntime {death} on {second}", fix=_ADVICE) from None
        except Refused as refusal:
            raise refusal.at(str(second)) from None
    rows = [
        _row(name, [each[old] for each in expected], [each[name] for each in actual]) for name, old in pairs.items()
    ]
    return {"inputs": baseline.feeds.description, "outputs": rows}


def _row(name: str, expected: list[Any], actual: list[Any]) -> dict[str, Any]:
    diff = worst([measure(want, got, EXACT) for want, got in zip(expected, actual, strict=True)])
    sizes = [np.abs(array.astype(np.float64)) for array in arrays_in(expected) if array.dtype.kind not in "OUS"]
    largest = max((float(each[np.isfinite(each)].max(initial=0)) for each in sizes), default=0.0)
    measured = math.isfinite(diff.error)
    return {
        "name": name,
        "max_error": diff.error if measured else None,
        "largest_value": largest,
        "note": "" if measured else diff.fault,
    }
