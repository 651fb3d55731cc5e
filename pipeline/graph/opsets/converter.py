"""ONNX's version converter, run on one node at a time, with the result cached for equal nodes."""

import onnx
from onnx import helper, numpy_helper, version_converter

from pipeline.errors import Declined
from pipeline.graph import declared, inference
from pipeline.graph.builder import constant_node
from pipeline.graph.opsets.version_change import VersionChange, default_of

_IR_VERSION = 10
_SIZES_MATTER_BELOW = 9  # these opsets broadcast by other rules


class Converter:
    def __init__(self) -> None:
        self._cache: dict[tuple[bytes, int], list[onnx.NodeProto] | None] = {}

    def convert(self, change: VersionChange) -> None:
        single = _single_node_model(change)
        key = single.SerializeToString(), change.end
        if key not in self._cache:
            self._cache[key] = _convert(single, change.end)
        if converted := self._cache[key]:
            _add_in_place(change, converted)


def _single_node_model(change: VersionChange) -> onnx.ModelProto:
    """A model of the node alone, with its tensors named by position, so that equal nodes give equal models."""
    assert change.new
    model = onnx.ModelProto(ir_version=_IR_VERSION)
    model.opset_import.add(domain="", version=change.start)
    graph = model.graph
    node = graph.node.add(op_type=change.node.op_type)
    for attribute in change.node.attribute:
        name = attribute.name
        is_unchanged = name in change.new.attributes and default_of(change.old, name) == default_of(change.new, name)
        if attribute.ref_attr_name and is_unchanged:
            continue  # it means the same on both sides, whatever its value
        change.attribute(name)  # declines any other that a function's callers set
        node.attribute.append(attribute)
    node.input.extend(name and f"in{at}" for at, name in enumerate(change.node.input))
    while node.input and not node.input[-1]:
        node.input.pop()
    for at, name in enumerate(node.input):
        if name and at >= change.new.max_input:
            if (value := change.value(at)) is None:
                raise Declined(f'its input "{change.input(at)}" is no constant, and that opset has no such input')
            graph.initializer.append(numpy_helper.from_array(value, name))
        elif name:
            given = graph.input.add(name=name, type=change.type(at))
            if min(change.start, change.end) >= _SIZES_MATTER_BELOW:
                declared.forget_sizes(given.type)
    node.output.extend(name and f"out{at}" for at, name in enumerate(change.node.output))
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in node.output if name)
    return model


def _convert(single: onnx.ModelProto, version: int) -> list[onnx.NodeProto] | None:
    """The converted nodes, or None if the node stays as it is."""
    try:
        graph = version_converter.convert_version(single, version).graph
    except (version_converter.ConvertError, *inference.INFERENCE_ERRORS) as error:
        words = " ".join(str(error).rpartition(" failed: ")[2].split())
        reason = "knows no way" if words.startswith("No Adapter") else f"says: {words}"
        raise Declined(f"ONNX's converter {reason}") from None
    original = single.graph.node[0]
    if len(graph.node) == 1 and _comparable(graph.node[0]) == _comparable(original):
        return None
    added = [tensor for tensor in graph.initializer if tensor.name not in original.input]
    nodes = [*(constant_node(tensor.name, tensor) for tensor in added), *graph.node]
    # An operator that is replaced by another may come back with new names for its results.
    restored = {new.name: old.name for new, old in zip(graph.output, single.graph.output, strict=True)}
    for node in nodes:
        node.output[:] = [restored.get(name, name) for name in node.output]
    return nodes


def _comparable(node: onnx.NodeProto) -> object:
    attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    return node.op_type, node.input[:], node.output[:], attributes


def _add_in_place(change: VersionChange, converted: list[onnx.NodeProto]) -> None:
    original = change.node
    names = {f"in{at}": name for at, name in enumerate(original.input)} | {"": ""}
    names |= {f"out{at}": name for at, name in enumerate(original.output)}
    main = next((node for node in converted if node.op_type == original.op_type), converted[-1])
    for template in converted:
        node = onnx.NodeProto()
        if template is main:  # it inherits the name, the notes, and the attributes that a function's callers set
            node.CopyFrom(original)
            del node.attribute[:], node.input[:], node.output[:]
            node.attribute.extend(attribute for attribute in original.attribute if attribute.ref_attr_name)
        node.op_type = template.op_type
        referred = {attribute.name for attribute in node.attribute}
        node.attribute.extend(attribute for attribute in template.attribute if attribute.name not in referred)
        for name in template.output:
            if name not in names:
                names[name] = change.fresh(template.op_type.lower())
        node.input.extend(names[name] for name in template.input)
        node.output.extend(names[name] for name in template.output)
        if node.op_type == "Constant":
            change.scope.constants[node.output[0]] = node.attribute[0].t
        change.builder.nodes.append(node)
