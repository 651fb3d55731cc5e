"""A read-only index of a model: every tensor with its producer, consumers, type and constant value.

Names are resolved by ONNX's scoping rules, through subgraphs and local functions, so two branches that both define "x"
give two `Tensor` objects. Tensors and nodes compare by identity: an analysis keeps what it finds in sets and dicts of
its own. No weights are read, and the index does not follow later edits of the model.
"""

from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass, field

import onnx
from onnx.defs import OpSchema

from pipeline.graph import operators, value_info
from pipeline.graph.initializers import settable_inputs
from pipeline.onnx_io import walk


@dataclass(eq=False, slots=True, repr=False)
class Tensor:
    """An optional input or output that a node omits is a tensor with no name, and is false."""

    name: str
    type: onnx.TypeProto | None = None
    element_type: int = onnx.TensorProto.UNDEFINED
    producer: "Node | None" = None
    consumers: list["Node"] = field(default_factory=list)
    """The nodes that read it, in subgraphs too, once for each input at which they do."""
    initializer: onnx.TensorProto | None = None
    sparse_initializer: onnx.SparseTensorProto | None = None
    is_overridable: bool = False
    """Its initializer is only a default, since a caller may feed it as an input."""
    is_model_output: bool = False

    def __bool__(self) -> bool:
        return bool(self.name)

    def __repr__(self) -> str:
        return f"Tensor({self.name!r})"

    @property
    def rank(self) -> int | None:
        if self.type is None or not self.type.tensor_type.HasField("shape"):
            return None
        return len(self.type.tensor_type.shape.dim)

    @property
    def constant(self) -> onnx.TensorProto | None:
        """Its value, if that is a dense initializer which no caller can override, or the result of a Constant."""
        if self.producer:
            return operators.constant_of(self.producer.proto)
        return None if self.is_overridable else self.initializer


@dataclass(eq=False, slots=True, repr=False)
class Node:
    proto: onnx.NodeProto
    op_type: str
    schema: OpSchema | None
    """At the opset that is imported where the node stands."""
    inputs: list[Tensor]
    outputs: list[Tensor]
    subgraphs: list["Scope"]
    function: "Scope | None"
    """The local function that it calls."""
    standard_op: str
    """`op_type` if the node is one of ONNX's standard operators, and else empty."""

    def __repr__(self) -> str:
        return f"Node({self.label})"

    @property
    def label(self) -> str:
        return walk.label(self.proto)

    @property
    def results(self) -> list[Tensor]:
        """The outputs that are not omitted."""
        return [tensor for tensor in self.outputs if tensor.name]


@dataclass(eq=False, slots=True, repr=False)
class Scope:
    """The main graph, a subgraph or a local function."""

    proto: walk.Body
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """Those that it defines itself, by name."""
    inputs: list[Tensor] = field(default_factory=list)
    initializers: list[Tensor] = field(default_factory=list)
    sparse_initializers: list[Tensor] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)

    def nested(self) -> Iterator["Scope"]:
        """This scope and every subgraph in it, outer ones first."""
        yield self
        for node in self.nodes:
            for subgraph in node.subgraphs:
                yield from subgraph.nested()

    def all_nodes(self) -> Iterator[Node]:
        """The nodes in order, those of a subgraph ahead of the node that holds it."""
        for node in self.nodes:
            for subgraph in node.subgraphs:
                yield from subgraph.all_nodes()
            yield node


class GraphIndex:
    """`typed` is a copy of the model that records more types, as shape inference gives it. The types are taken from
    that copy, while the nodes and initializers of the index are those of `model` itself.
    """

    def __init__(self, model: onnx.ModelProto, typed: onnx.ModelProto | None = None) -> None:
        self.model = model
        self.functions: dict[operators.FunctionId, Scope] = {}
        self._unindexed = operators.functions_by_id(model)
        self.main = self._scope(model.graph, (typed or model).graph, ChainMap(), operators.versions(model))
        self.called_functions = list(self.functions.values())
        """The functions that the main graph reaches, each after those that it calls."""
        for key in list(self._unindexed):
            self._function(key)
        for tensor in self.main.outputs:
            tensor.is_model_output = True

    def _function(self, key: operators.FunctionId) -> Scope | None:
        if proto := self._unindexed.pop(key, None):
            self.functions[key] = self._scope(proto, proto, ChainMap(), operators.versions(proto))
        return self.functions.get(key)

    def _scope(self, body: walk.Body, typed: walk.Body, outer: ChainMap[str, Tensor], opsets: dict[str, int]) -> Scope:
        scope = Scope(body)
        own, visible = scope.tensors, outer.new_child(scope.tensors)
        types = value_info.recorded_types(walk.graph_view(typed))
        # A name may be declared twice, and only once with its element type.
        elements = {v.name: found for v in walk.declarations(typed) if (found := v.type.tensor_type.elem_type)}

        def define(name: str) -> Tensor:
            tensor = Tensor(name, types.get(name), elements.get(name, 0))
            if name:
                own[name] = tensor
            return tensor

        def find(name: str) -> Tensor:
            return own.get(name) or visible.get(name) or define(name)

        scope.inputs = [define(name) for name in walk.input_names(body)]
        if isinstance(body, onnx.GraphProto):
            settable = settable_inputs(body, self.model.ir_version)
            for dense in body.initializer:
                tensor = own.get(dense.name) or define(dense.name)
                tensor.initializer, tensor.element_type = dense, dense.data_type
                scope.initializers.append(tensor)
            for sparse in body.sparse_initializer:
                tensor = define(sparse.values.name)
                tensor.sparse_initializer, tensor.element_type = sparse, sparse.values.data_type
                scope.sparse_initializers.append(tensor)
            for tensor in (*scope.initializers, *scope.sparse_initializers):
                tensor.is_overridable = tensor.name in settable
        for proto, typed_proto in zip(body.node, typed.node, strict=True):
            op_type, domain = proto.op_type, proto.domain
            schema = operators.schema(op_type, domain, opsets.get(domain, 0))
            inputs = [find(name) for name in proto.input[:]]
            pairs = zip(walk.subgraphs(proto), walk.subgraphs(typed_proto), strict=True) if proto.attribute else ()
            subgraphs = [self._scope(graph, typed_graph, visible, opsets) for graph, typed_graph in pairs]
            outputs = [define(name) for name in proto.output[:]]
            function = None if schema else self._function(operators.called_id(proto))
            standard_op = op_type if schema and domain in walk.STANDARD_DOMAINS else ""
            node = Node(proto, op_type, schema, inputs, outputs, subgraphs, function, standard_op)
            for tensor in inputs:
                tensor.consumers.append(node)
            for tensor in outputs:
                tensor.producer = node
            scope.nodes.append(node)
        scope.outputs = [find(name) for name in walk.output_names(body)]
        return scope
