"""Whether tensors of two models are the same expression: the same operators, attributes and constants, under any names.

The walk goes from the outputs to the inputs. It sees through Identity, and takes a Constant node for an initializer.
Nodes must pair one to one, since two random or custom nodes are not the same as one that is read twice.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import onnx
from onnx import AttributeProto, TensorProto

from pipeline.graph import operators
from pipeline.graph.initializers import overridable_inputs
from pipeline.onnx_io import walk

Imports = Mapping[str, list[int]]


@dataclass
class Isomorphism:
    """Two models' structures agree. They compute the same if each pair of constants holds the same bytes."""

    constants: list[tuple[TensorProto, TensorProto]] = field(default_factory=list)
    """Of the old model and of the new. Their types and shapes are equal."""
    redeclares: bool = False
    """Whether the new model declares a type or shape for an input or inner tensor that the old one does not."""


def match(
    old: onnx.ModelProto, new: onnx.ModelProto, inputs: Mapping[str, str], origin: Callable[[str], str | None]
) -> Isomorphism | None:
    """Pair each output and node of `new` with one of `old`. None if they are not the same expressions.

    `inputs` has the old input for each new one. `origin` names the old tensor that a new one is claimed to be.
    """
    try:
        return _Matcher(old, new).run(inputs, origin)
    except _Different:
        return None


def imports(owner: onnx.ModelProto | onnx.FunctionProto) -> Imports:
    """The versions at which each domain is imported, in order. Of several, runtimes choose differently."""
    found: dict[str, list[int]] = {}
    for entry in owner.opset_import:
        versions = found.setdefault(walk.plain_domain(entry.domain), [])
        if versions[-1:] != [entry.version]:
            versions.append(entry.version)
    return found


class _Different(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _Different


class _Scope:
    """The tensors that one graph or function defines."""

    def __init__(self, body: walk.Body, opsets: Imports, outer: "_Scope | None" = None) -> None:
        self.opsets, self.outer = opsets, outer
        self.nodes = body.node[:]
        self.inputs, self.outputs = walk.input_names(body), walk.output_names(body)
        self.types = {value.name: value.type for value in walk.declarations(body)}
        self.inner_types = {value.name for value in body.value_info}
        self.constants: dict[str, TensorProto] = {}
        self.sparse: dict[str, onnx.SparseTensorProto] = {}
        if isinstance(body, onnx.GraphProto):
            self.constants = {tensor.name: tensor for tensor in body.initializer}
            self.sparse = {tensor.values.name: tensor for tensor in body.sparse_initializer}
            _require(len(self.constants | self.sparse) == len(body.initializer) + len(body.sparse_initializer))
        self.defined = {*self.inputs, *self.constants, *self.sparse}
        self.aliases: dict[str, str] = {}
        self.writers: dict[str, tuple[onnx.NodeProto, int]] = {}
        for node in self.nodes:
            self._define(node)
        self.paired: dict[str, tuple[_Scope, str]] = {}
        """In the new model: the old tensor that each input is."""
        self.partner: _Scope | None = None
        """In the new model: the old body that this one is."""

    def _define(self, node: onnx.NodeProto) -> None:
        kind = node.op_type if walk.is_standard(node) else ""
        for position, name in enumerate(node.output):
            if not name:
                continue
            _require(name not in self.defined)
            self.defined.add(name)
            if kind == "Identity" and len(node.input) == 1:
                self.aliases[name] = node.input[0]
            elif kind == "Constant" and (tensor := operators.constant_of(node)) is not None:
                self.constants[name] = tensor
            else:
                self.writers[name] = node, position

    def find(self, name: str) -> tuple["_Scope", str]:
        """Where a tensor is defined, and its name there, before any Identity."""
        scope: _Scope | None = self
        seen = set()
        while scope:
            if name not in scope.defined:
                scope = scope.outer
            elif name not in scope.aliases:
                return scope, name
            else:
                _require((scope, name) not in seen)
                seen.add((scope, name))
                name = scope.aliases[name]
        raise _Different


class _Matcher:
    def __init__(self, old: onnx.ModelProto, new: onnx.ModelProto) -> None:
        self._models = old, new
        self._functions = operators.functions_by_id(old), operators.functions_by_id(new)
        self._result = Isomorphism()
        self._pending: list[tuple[_Scope, str, _Scope, str]] = []
        self._seen: set[tuple[_Scope, str, _Scope, str]] = set()
        self._bodies: list[tuple[_Scope, _Scope, Callable[[str], str | None]]] = []
        self._called: set[tuple[operators.FunctionId, operators.FunctionId]] = set()
        self._imports = imports(old), imports(new)
        self._weights: list[tuple[_Scope, str, _Scope, str]] = []
        self._partners: dict[int, int] = {}
        """By `id`, each node's partner in the other model. The scopes keep the nodes alive."""

    def run(self, inputs: Mapping[str, str], origin: Callable[[str], str | None]) -> Isomorphism:
        old, new = (_Scope(model.graph, imports(model)) for model in self._models)
        _require(len(set(inputs.values())) == len(inputs))
        self._enter(old, new, ((former, name) for name, former in inputs.items()), origin)
        self._pending += [(old, origin(name) or "", new, name) for name in new.outputs]
        self._drain()
        # A runtime runs the nodes that no output needs, too. The list grows as their subgraphs are entered.
        for former, scope, claimed in self._bodies:
            for name, (node, _) in reversed(scope.writers.items()):
                if id(node) not in self._partners:
                    self._pending.append((former, claimed(name) or "", scope, name))
                    self._drain()
        self._match_overridable(old, new, origin)
        return self._result

    def _match_overridable(self, old: _Scope, new: _Scope, origin: Callable[[str], str | None]) -> None:
        """A weight that is also an input is only a default, so equal bytes do not make two of them the same."""
        was, now = map(overridable_inputs, self._models)
        claimed = {name: former for name in now if (former := origin(name)) in was}
        kept, partners = set(claimed.values()), dict[str, object]()
        for old_scope, former, scope, name in self._weights:
            was_input, is_input = old_scope is old and former in was, scope is new and name in now
            if (was_input and former in kept) or (is_input and name in claimed):
                _require(was_input and is_input and claimed.get(name) == former)
            if is_input:
                _require(partners.setdefault(name, was_input and former) == (was_input and former))

    def _enter(
        self, old: _Scope, new: _Scope, inputs: Iterable[tuple[str, str]], origin: Callable[[str], str | None]
    ) -> None:
        self._bodies.append((old, new, origin))
        new.partner = old
        for former, name in inputs:
            _require(former in old.inputs)
            new.paired[name] = old, former
            self._result.redeclares |= new.types.get(name) != old.types.get(former)

    def _enter_inner(self, old: _Scope, new: _Scope) -> None:
        """A subgraph's or a function's inputs and outputs go by position."""
        _require((len(old.inputs), len(old.outputs)) == (len(new.inputs), len(new.outputs)))
        _require([name in old.constants for name in old.inputs] == [name in new.constants for name in new.inputs])
        self._enter(old, new, zip(old.inputs, new.inputs, strict=True), lambda name: name)
        for former, name in zip(old.outputs, new.outputs, strict=True):
            self._pending.append((old, former, new, name))
            self._result.redeclares |= new.types.get(name) != old.types.get(former)

    def _drain(self) -> None:
        while self._pending:
            old, former, new, name = self._pending.pop()
            if name in new.inner_types:
                self._result.redeclares |= new.types[name] != old.types.get(former)
            if (pair := (*old.find(former), *new.find(name))) not in self._seen:
                self._seen.add(pair)
                self._match_tensors(*pair)

    def _match_tensors(self, old: _Scope, former: str, new: _Scope, name: str) -> None:
        if name in new.paired:
            _require(new.paired[name] == (old, former))
        if name in new.constants:
            _require(former in old.constants)
            self._weights.append((old, former, new, name))
            self._match_constants(old.constants[former], new.constants[name])
        elif name in new.sparse:
            _require(former in old.sparse and _same(old.sparse[former], new.sparse[name]))
        elif name not in new.paired:
            _require(former in old.writers and name in new.writers)
            (old_node, old_position), (node, position) = old.writers[former], new.writers[name]
            _require(old_position == position)
            if self._partners.get(id(node)) != id(old_node):
                _require(id(node) not in self._partners and id(old_node) not in self._partners)
                self._partners |= {id(node): id(old_node), id(old_node): id(node)}
                self._match_nodes(old, old_node, new, node)

    def _match_constants(self, old: TensorProto, new: TensorProto) -> None:
        _require(old.data_type == new.data_type and old.dims == new.dims)
        self._result.constants.append((old, new))

    def _match_nodes(self, old: _Scope, old_node: onnx.NodeProto, new: _Scope, node: onnx.NodeProto) -> None:
        _require(new.partner is old)  # a node that moved out of a Loop or an If runs at other times
        called = operators.called_id(old_node), operators.called_id(node)
        if called[0] in self._functions[0] or called[1] in self._functions[1]:
            self._match_functions(*called)
        _require(
            old_node.op_type == node.op_type and walk.plain_domain(old_node.domain) == walk.plain_domain(node.domain)
        )
        domain = walk.plain_domain(node.domain)
        _require(old.opsets.get(domain) == new.opsets.get(domain))
        # onnxruntime reads a function's nodes at the model's version.
        _require(self._imports[0].get(domain) == self._imports[1].get(domain))
        _require(list(map(bool, old_node.output)) == list(map(bool, node.output)))
        old_inputs, inputs = _given(old_node.input), _given(node.input)
        _require(list(map(bool, old_inputs)) == list(map(bool, inputs)))
        self._pending += [(old, former, new, name) for former, name in zip(old_inputs, inputs, strict=True) if name]
        self._match_attributes(old, old_node.attribute, new, node.attribute)

    def _match_functions(self, old_id: operators.FunctionId, new_id: operators.FunctionId) -> None:
        _require(old_id in self._functions[0] and new_id in self._functions[1])
        if (old_id, new_id) not in self._called:
            self._called.add((old_id, new_id))
            old, new = self._functions[0][old_id], self._functions[1][new_id]
            scopes = _Scope(old, imports(old)), _Scope(new, imports(new))
            self._enter_inner(*scopes)
            self._match_attributes(scopes[0], old.attribute_proto, scopes[1], new.attribute_proto)

    def _match_attributes(
        self, old: _Scope, old_attributes: Iterable[AttributeProto], new: _Scope, attributes: Iterable[AttributeProto]
    ) -> None:
        formers, news = (sorted(each, key=lambda attribute: attribute.name) for each in (old_attributes, attributes))
        _require(len(formers) == len(news))
        for former, attribute in zip(formers, news, strict=True):
            if attribute.type not in _NESTING or attribute.ref_attr_name or former.ref_attr_name:
                _require(_same(former, attribute))
                continue
            _require((former.name, former.type) == (attribute.name, attribute.type))
            _require((len(former.tensors), len(former.graphs)) == (len(attribute.tensors), len(attribute.graphs)))
            single = attribute.type == AttributeProto.TENSOR
            for tensors in [(former.t, attribute.t)] if single else zip(former.tensors, attribute.tensors, strict=True):
                self._match_constants(*tensors)
            single = attribute.type == AttributeProto.GRAPH
            for was, now in [(former.g, attribute.g)] if single else zip(former.graphs, attribute.graphs, strict=True):
                self._enter_inner(_Scope(was, old.opsets, old), _Scope(now, new.opsets, new))


_NESTING = (AttributeProto.TENSOR, AttributeProto.TENSORS, AttributeProto.GRAPH, AttributeProto.GRAPHS)


def _given(names: Iterable[str]) -> list[str]:
    """Without the omitted optional inputs at the end."""
    given = list(names)
    while given and not given[-1]:
        given.pop()
    return given


def _same(old: AttributeProto | onnx.SparseTensorProto, new: AttributeProto | onnx.SparseTensorProto) -> bool:
    """By their bytes, since NaN differs from itself and -0.0 equals 0.0."""
    return old.SerializeToString() == new.SerializeToString()
