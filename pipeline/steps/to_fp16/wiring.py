"""The model as linked objects, so that a name means one tensor whatever its scope."""

from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass, field

import onnx
from onnx.defs import OpSchema

from pipeline.graph import inference, operators
from pipeline.onnx_io import walk


@dataclass(eq=False, slots=True)
class Tensor:
    name: str
    weight: onnx.TensorProto | None = None
    declared: int = 0
    """The element type that the model or ONNX's inference gives it."""
    fits: bool = True
    """FP16 can hold its values, as far as the constants show."""
    half: bool = False
    """It is stored as FLOAT16 from now on."""
    read_as_half: bool = False
    read_as_float: bool = False
    exact: bool = False
    """It decides a size, so nothing that leads to it may round."""


@dataclass(frozen=True, slots=True)
class Narrowing:
    """The positions of a node's operands that become FLOAT16."""

    inputs: frozenset[int] = frozenset()
    outputs: frozenset[int] = frozenset()


UNCHANGED = Narrowing()


@dataclass(eq=False, slots=True)
class Op:
    node: onnx.NodeProto
    kind: str
    """The standard operator's name, or empty for any other."""
    schema: OpSchema | None
    inputs: list[Tensor | None]
    outputs: list[Tensor | None]
    bodies: list["Body"]
    callee: "Body | None"
    narrowing: Narrowing | None = None
    """None until the op has been looked at."""
    reason: str = ""
    """Why it stays FP32."""
    follows_readers: bool = True
    """It only prepares a value, so it is narrowed only if all its readers are."""


@dataclass(eq=False)
class Body:
    proto: walk.Body
    inputs: list[Tensor] = field(default_factory=list)
    weights: list[Tensor] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)

    def nested(self) -> Iterator["Body"]:
        yield self
        for op in self.ops:
            for body in op.bodies:
                yield from body.nested()


class Wiring:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._protos = operators.functions_by_id(model)
        self.functions: dict[operators.FunctionId, Body] = {}
        """The functions that are called, each after those that it calls."""
        inferred = inference.infer_shapes(model).graph
        self.main = self._body(model.graph, inferred, ChainMap(), operators.versions(model))

    def _function(self, key: operators.FunctionId) -> Body | None:
        if proto := self._protos.pop(key, None):
            self.functions[key] = self._body(proto, proto, ChainMap(), operators.versions(proto))
        return self.functions.get(key)

    def _body(self, proto: walk.Body, typed: walk.Body, outer: ChainMap[str, Tensor], versions: dict[str, int]) -> Body:
        """`typed` is the same body with more of its types declared."""
        body, local = Body(proto), dict[str, Tensor]()
        scope = outer.new_child(local)
        values = walk.declarations(typed)
        types = {value.name: found for value in values if (found := value.type.tensor_type.elem_type)}

        def define(name: str) -> Tensor:
            local[name] = Tensor(name, declared=types.get(name, 0))
            return local[name]

        def find(name: str) -> Tensor:
            return local.get(name) or scope.get(name) or define(name)

        body.inputs = [define(name) for name in walk.input_names(proto)]
        if isinstance(proto, onnx.GraphProto):
            for weight in proto.initializer:
                body.weights.append(local.get(weight.name) or define(weight.name))
                body.weights[-1].weight, body.weights[-1].declared = weight, weight.data_type
            for sparse in proto.sparse_initializer:
                define(sparse.values.name)
        for node, typed_node in zip(proto.node, typed.node, strict=True):
            schema = operators.schema(node.op_type, node.domain, versions.get(node.domain, 0))
            inputs = [find(name) if name else None for name in node.input]
            pairs = zip(walk.subgraphs(node), walk.subgraphs(typed_node), strict=True) if node.attribute else ()
            bodies = [self._body(graph, typed_graph, scope, versions) for graph, typed_graph in pairs]
            outputs = [define(name) if name else None for name in node.output]
            kind = node.op_type if schema and walk.is_standard(node) else ""
            callee = None if schema else self._function(operators.called_id(node))
            body.ops.append(Op(node, kind, schema, inputs, outputs, bodies, callee))
        body.outputs = [find(name) for name in walk.output_names(proto)]
        return body
