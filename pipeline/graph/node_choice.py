"""Picking nodes, anywhere in a model, by the names that a user gives."""

import fnmatch
import re
from collections.abc import Callable, Sequence

import onnx

from pipeline.errors import unknown
from pipeline.graph import walk


def choose_nodes(model: onnx.ModelProto, entries: Sequence[str]) -> Callable[[onnx.NodeProto], bool]:
    """A test for the nodes that these names or globs stand for. An unnamed node goes by its first output."""
    if not entries:
        return lambda node: False
    known = dict.fromkeys(map(_name, walk.nodes(model)))
    chosen: set[str] = set()
    for entry in entries:
        matches = [entry] if entry in known else list(filter(re.compile(fnmatch.translate(entry)).match, known))
        if not matches:
            raise unknown("node", entry, known)
        chosen.update(matches)
    return lambda node: _name(node) in chosen


def _name(node: onnx.NodeProto) -> str:
    return node.name or next(filter(None, node.output), "")
