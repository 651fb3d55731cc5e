"""Operator tables: the operators that a backend has, and the limits that it puts on them.

A table is a `.tsv` file in the backend's folder, under a header that gives its source and version.

A limit, such as `dilations=1` or `axes.source=constant`, is one or more tests joined by ` or `. A test compares a
subject with values separated by `|`, by `=`, `!=` or `<=`. The subject is an attribute, `outputs` (their number), or an
input by its name in ONNX's schema with `.rank`, `.values` or `.source` (constant, foldable or data). Whatever is
omitted or unknown passes; so `=absent` forbids it.
"""

import csv
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

import numpy as np
import onnx

from pipeline.backends.analysis import Analysis, Dependence
from pipeline.graph import operators
from pipeline.graph.index import Node, Tensor
from pipeline.onnx_io import tensor_refs

_TEST = re.compile(r"(\w+)(?:\.(\w+))?(=|!=|<=)(.+)")
_SOURCE_WORDS = {"constant": "a stored constant", "foldable": "computed from constants", "absent": "left out"}


@dataclass(frozen=True, slots=True)
class Entry:
    since: int
    """The backend's first major version with this operator."""
    types: tuple[str, ...]
    requires: tuple[str, ...]
    """Limits, past which the backend is known to refuse."""
    advises: tuple[str, ...]
    """Limits that are documented, but were never seen to be enforced."""


@dataclass(frozen=True, slots=True)
class Table:
    source: str
    version: str
    operators: Mapping[str, Entry]

    @property
    def citation(self) -> str:
        return f"the operator table is that of {self.version}, from {self.source}"


@cache
def read_table(package: str, name: str) -> Table:
    lines = files(package).joinpath(f"{name}.tsv").read_text("utf-8").splitlines()
    header = dict(line[2:].partition(": ")[::2] for line in lines if line.startswith("#"))
    rows = csv.DictReader((line for line in lines if not line.startswith("#")), delimiter="\t", restval="")
    operators = {
        row["operator"]: Entry(
            int(row.get("since", 0)),
            tuple(row.get("types", "").split()),
            _limits(row.get("requires", "")),
            _limits(row.get("advises", "")),
        )
        for row in rows
    }
    return Table(header["source"], header["version"], operators)


def _limits(cell: str) -> tuple[str, ...]:
    return tuple(filter(None, cell.split("; ")))


def holds(limit: str, node: Node, analysis: Analysis) -> bool:
    return any(_passes(test, node, analysis) for test in limit.split(" or "))


def in_words(limit: str) -> str:
    return " or ".join(map(_test_in_words, limit.split(" or ")))


def folding_cures(limit: str, node: Node, analysis: Analysis) -> bool:
    """Whether the limit asks for a constant input, and this node's could be made one."""
    name, aspect, _, wanted = _parse(limit.split(" or ")[0])
    value = _input(node, name, analysis.opset) if aspect == "source" and "constant" in wanted else None
    return value is not None and analysis.dependence(value) < Dependence.DATA


@cache
def _parse(test: str) -> tuple[str, str, str, list[str]]:
    match = _TEST.fullmatch(test)
    assert match, test
    return match[1], match[2] or "", match[3], match[4].split("|")


def _passes(test: str, node: Node, analysis: Analysis) -> bool:
    name, aspect, relation, wanted = _parse(test)
    if aspect:
        value = _input(node, name, analysis.opset)
        found = _aspect(value, aspect, analysis) if value else []
    else:
        found = [len(node.results)] if name == "outputs" else _attribute(node, name, analysis.opset)
    if wanted == ["last"]:
        rank = node.inputs[0].rank if node.inputs else None
        return rank is None or all(axis in (-1, rank - 1) for axis in found)
    if relation == "<=":
        return all(isinstance(item, str) or item <= float(wanted[0]) for item in found)
    texts = (item if isinstance(item, str) else f"{item:g}" for item in found)
    return all((text in wanted) == (relation == "=") for text in texts)


def _aspect(value: Tensor, aspect: str, analysis: Analysis) -> Sequence[str | float]:
    stored = value.sparse_initializer.values if value.sparse_initializer else value.initializer or value.constant
    if aspect == "source":
        computed = "foldable" if analysis.dependence(value) < Dependence.DATA else "data"
        return [computed if stored is None else "constant"]
    if aspect == "rank":
        return [] if value.rank is None else [value.rank]
    if stored is None or tensor_refs.is_lazy(stored):
        return []
    try:
        return [float(item) for item in np.unique(onnx.numpy_helper.to_array(stored).astype(np.float64))]
    except (TypeError, ValueError):
        return []


def _input(node: Node, name: str, opset: int) -> Tensor | None:
    position = _formals(node.op_type, opset)[0].get(name, len(node.inputs))
    return node.inputs[position] if position < len(node.inputs) and node.inputs[position].name else None


def _attribute(node: Node, name: str, opset: int) -> Sequence[str | float]:
    default = _formals(node.op_type, opset)[1].get(name)
    attribute = next((attribute for attribute in node.proto.attribute if attribute.name == name), default)
    if attribute is None or attribute.ref_attr_name:
        return []
    value = onnx.helper.get_attribute_value(attribute)
    items = value if isinstance(value, list) else [value]
    texts = [item.decode(errors="replace") for item in items if isinstance(item, bytes) and item]
    return texts or [item for item in items if isinstance(item, int | float)]


@cache
def _formals(operator: str, opset: int) -> tuple[dict[str, int], dict[str, onnx.AttributeProto]]:
    """The positions of an operator's inputs, and the defaults of its attributes."""
    if (schema := operators.schema(operator, "", opset)) is None:
        return {}, {}
    return {formal.name: at for at, formal in enumerate(schema.inputs)}, operators.attribute_defaults(schema)


def _test_in_words(test: str) -> str:
    name, aspect, relation, wanted = _parse(test)
    if name == "outputs":
        return "it has a single output"
    subject = {"": name, "rank": f"the rank of input {name}"}.get(aspect, f"input {name}")
    if aspect == "source" or wanted == ["absent"]:
        wanted = [_SOURCE_WORDS[word] for word in wanted]
    verb = {"=": "is", "!=": "is not", "<=": "is at most"}[relation]
    return f"{subject} {verb} {' or '.join(wanted)}"
