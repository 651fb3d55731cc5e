"""The parts in which two model files differ, matched by name."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from onnx import numpy_helper

from pipeline.graph.elements import element_name
from pipeline.graph.interface import shape_of, type_name
from pipeline.onnx_io import tensor_refs, walk
from pipeline.onnx_io.external import data_file
from pipeline.onnx_io.reader import read_model
from pipeline.store.digest import hash_bytes
from pipeline.store.files import read_chunks
from pipeline.util.text import changed_order, readable, shape_text

SECTIONS = ("model", "inputs", "outputs", "nodes", "tensors")

Part = dict[str, str]
"""A node, a tensor or the like, as the text of each of its properties. The first says what it is."""

_DIGEST_SHOWN = 16
_VALUES_SHOWN = 8


def compare_files(first: Path, second: Path) -> dict[str, list[dict[str, Any]]]:
    """For each section, what was removed, added or changed on the way from the first file to the second."""
    old, new = _Inventory(first).parts, _Inventory(second).parts
    for section in ("inputs", "outputs"):
        if orders := changed_order(old[section], new[section]):
            for side, order in zip((old, new), orders, strict=True):
                side["model"][f"order of {section}"] = {"value": order}
    return {section: list(_differences(old[section], new[section])) for section in SECTIONS}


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
    def __init__(self, path: Path) -> None:
        self._path = path
        self.parts: dict[str, dict[str, Part]] = {section: {} for section in SECTIONS}
        model = read_model(path)
        self._add("model", "IR version", {"value": str(model.ir_version)})
        for opset in model.opset_import:
            self._add("model", f"opset {opset.domain or 'ai.onnx'}", {"version": str(opset.version)})
        for entry in model.metadata_props:
            self._add("model", f"metadata {entry.key}", {"value": str(entry.value)})
        for section, values in (("inputs", model.graph.input), ("outputs", model.graph.output)):
            for value in values:
                self._add(section, str(value.name), {"type": _declared_type(value)})
        self._add_body(model.graph, "")
        for function in model.functions:
            name = f"function {function.domain}.{function.name} {function.overload}".strip()
            signature = f"{function.input[:]} to {function.output[:]}"
            self._add("model", name, {"signature": signature} | self._attributes(function.attribute_proto, name))
            self._add_body(function, f"{name} > ")

    def _add(self, section: str, name: str, part: Part) -> None:
        self.parts[section][self._free_name(section, name, part.get("outputs", ""))] = part

    def _free_name(self, section: str, name: str, mark: str) -> str:
        while name in self.parts[section]:  # nodes may share a name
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
        """A few values as they are, and more by their hash: the same text however the file stores them."""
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
