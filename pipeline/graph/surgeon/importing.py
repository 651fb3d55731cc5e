"""From a model to a `gs.Graph` whose objects each remember the proto that they came from."""

from collections import ChainMap
from typing import Any

import onnx
import onnx_graphsurgeon as gs
from onnx_graphsurgeon.util.misc import SynchronizedList

from pipeline.graph.initializers import OVERRIDABLE_FROM_IR
from pipeline.graph.surgeon.attributes import read_attributes, snapshot
from pipeline.graph.surgeon.declarations import read_declaration
from pipeline.graph.surgeon.objects import Function, Graph, Node
from pipeline.graph.surgeon.origins import GraphOrigin, NodeOrigin, Stored, TensorOrigin
from pipeline.graph.surgeon.values import lazy_values, named_part
from pipeline.onnx_io import walk


def import_model(model: onnx.ModelProto) -> gs.Graph:
    functions = [_Importer(function, model).function(function) for function in model.functions]
    return _Importer(model, model).graph(
        model.graph,
        ChainMap(),
        functions=functions,
        producer_name=model.producer_name,
        producer_version=model.producer_version,
    )


class _Importer:
    """Imports the main graph or one function, with the graphs inside it."""

    def __init__(self, owner: onnx.ModelProto | onnx.FunctionProto, model: onnx.ModelProto) -> None:
        self._opset = walk.opset(owner) or walk.opset(model) or Graph.DEFAULT_OPSET
        self._lists_overrides = model.ir_version >= OVERRIDABLE_FROM_IR
        self._settings = {
            "opset": self._opset,
            "import_domains": onnx.ModelProto(opset_import=owner.opset_import).opset_import,
            "ir_version": model.ir_version,
        }

    def graph(self, proto: onnx.GraphProto, outer: ChainMap[str, gs.Tensor], **settings: Any) -> gs.Graph:
        origin, scope = GraphOrigin(proto, opset=self._opset), outer.new_child()
        own = scope.maps[0]
        stored: list[Stored] = [*proto.initializer, *proto.sparse_initializer]
        weights = [_constant(item, origin) for item in stored]
        own.update((weight.name, weight) for weight in weights)
        inputs = []
        for value in proto.input:
            if isinstance(own.get(value.name), gs.Constant):
                own[value.name].origin.overridable = self._lists_overrides
            else:
                inputs.append(_defined(value.name, origin, own))
        nodes = self._nodes(proto, origin, scope)
        outputs = [_resolved(value.name, scope) for value in proto.output]
        _read_declarations([*proto.input, *proto.output, *proto.value_info], origin, scope)
        returned = set(map(id, outputs))
        graph = Graph(nodes, inputs, outputs, proto.name, proto.doc_string, **self._settings, **settings)
        graph.origin = origin
        graph.unread = [weight for weight in weights if not weight.outputs and id(weight) not in returned]
        return graph

    def function(self, proto: onnx.FunctionProto) -> gs.Function:
        origin = GraphOrigin(proto, opset=self._opset)
        scope: ChainMap[str, gs.Tensor] = ChainMap()
        inputs = [_defined(name, origin, scope.maps[0]) for name in proto.input]
        nodes = self._nodes(proto, origin, scope)
        outputs = [_resolved(name, scope) for name in proto.output]
        _read_declarations(list(proto.value_info), origin, scope)
        defaults = read_attributes(proto.attribute_proto, lambda graph: self.graph(graph, ChainMap()))
        attributes = dict.fromkeys(proto.attribute) | defaults
        function = Function(
            proto.name, proto.domain, nodes, inputs, outputs, proto.doc_string, attrs=attributes, **self._settings
        )
        function.origin = origin
        return function

    def _nodes(self, body: walk.Body, home: GraphOrigin, scope: ChainMap[str, gs.Tensor]) -> list[gs.Node]:
        own = scope.maps[0]
        # All outputs come first, since a file's nodes may be out of order.
        origins = [NodeOrigin(proto, proto.input[:], proto.output[:], {}) for proto in body.node]
        written = [[_defined(name, home, own) for name in origin.outputs] for origin in origins]
        nodes = []
        for origin, outputs in zip(origins, written, strict=True):
            proto, attributes = origin.proto, {}
            if proto.attribute:
                attributes = read_attributes(proto.attribute, lambda graph: self.graph(graph, scope))
                origin.attributes = snapshot(attributes)
            inputs = [own[name] if name in own else _resolved(name, scope) for name in origin.inputs]
            node: gs.Node = Node.__new__(Node)
            vars(node).update(
                op=proto.op_type,
                name=proto.name,
                attrs=attributes,
                inputs=_links(node, "outputs", inputs),
                outputs=_links(node, "inputs", outputs),
                domain=proto.domain if proto.HasField("domain") else None,
                origin=origin,
            )
            nodes.append(node)
        return nodes


def _read_declarations(values: list[onnx.ValueInfoProto], home: GraphOrigin, scope: ChainMap[str, gs.Tensor]) -> None:
    """The first declaration with a type counts, so the interface wins over `value_info`."""
    for value in values:
        if (tensor := scope.get(value.name)) is None:
            continue
        origin = home.tensors[value.name] = tensor.origin
        if origin.home is not home or (origin.declaration is not None and origin.declaration.HasField("type")):
            continue
        if origin.stored is not None:
            origin.declaration = value
            continue
        read_declaration(origin, value)
        shape = None if origin.shape is None else list(origin.shape)
        vars(tensor).update(dtype=origin.dtype, shape=shape, type=origin.kind)


def _constant(stored: Stored, home: GraphOrigin) -> gs.Constant:
    name, values = named_part(stored).name, lazy_values(stored)
    constant = gs.Constant(name, values)
    constant.origin = home.tensors[name] = TensorOrigin(name, home, stored, dtype=values.dtype, shape=values.shape)
    return constant


def _defined(name: str, home: GraphOrigin, own: Any) -> gs.Variable:
    if not name:
        return gs.Variable.empty()
    if name not in own:
        own[name] = _variable(name, home)
        home.tensors[name] = own[name].origin
    return own[name]


def _resolved(name: str, scope: ChainMap[str, gs.Tensor]) -> gs.Tensor:
    if not name:
        return gs.Variable.empty()
    if name not in scope:  # undefined in the source; it stays so, for the checker to report
        scope[name] = _variable(name, None)
    return scope[name]


def _variable(name: str, home: GraphOrigin | None) -> gs.Variable:
    """Skips graphsurgeon's constructor, which raises and catches an exception per list and triples the import time."""
    variable = gs.Variable.__new__(gs.Variable)
    vars(variable).update(
        name=name,
        inputs=_links(variable, "outputs", []),
        outputs=_links(variable, "inputs", []),
        dtype=None,
        shape=None,
        type="tensor_type",
        origin=TensorOrigin(name, home),
    )
    return variable


def _links(owner: object, reverse: str, items: list[Any]) -> SynchronizedList:
    links = SynchronizedList.__new__(SynchronizedList)
    links.parent_obj, links.field_name = owner, reverse
    for item in items:
        list.append(links, item)
        list.append(getattr(item, reverse), owner)
    return links
