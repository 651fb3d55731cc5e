"""graphsurgeon's classes, with those methods replaced that lose information, fail on valid models or are quadratic."""

import copy
from collections import ChainMap
from collections.abc import Iterator, Mapping
from typing import Any

import onnx
import onnx_graphsurgeon as gs

from pipeline.errors import unknown
from pipeline.graph.dataflow import in_order
from pipeline.graph.operators import schema
from pipeline.graph.surgeon import folding
from pipeline.graph.surgeon.lookup import is_op
from pipeline.graph.surgeon.origins import is_overridable, origin_of, unread_in
from pipeline.graph.surgeon.traversal import Producers, chosen_graphs, graphs_in, reads, sorted_nodes, subgraphs_of

_SORT_MODES = ("full", "nodes", "functions")


class Node(gs.Node):  # type: ignore[misc]
    def subgraphs(self, recursive: bool = False) -> Iterator[gs.Graph]:
        for subgraph in subgraphs_of(self):
            yield from graphs_in(subgraph) if recursive else [subgraph]

    def copy(self, inputs: Any = None, outputs: Any = None, tensor_map: Any = None) -> gs.Node:
        def copy_of(value: Any) -> Any:
            if isinstance(value, list):
                return [copy_of(item) for item in value]
            if isinstance(value, gs.Graph):
                return value.copy(tensor_map)
            return _copy_tensor(value) if isinstance(value, gs.Constant) else value

        attributes = {name: copy_of(value) for name, value in self.attrs.items()}
        copied = Node(self.op, self.name, attributes, inputs, outputs, self.domain)
        copied.origin = self.origin
        return copied


class Graph(gs.Graph):  # type: ignore[misc]
    def cleanup(
        self,
        remove_unused_node_outputs: bool = False,
        recurse_subgraphs: bool = True,
        remove_unused_graph_inputs: bool = False,
        recurse_functions: bool = True,
    ) -> "Graph":
        """Takes linear time, and keeps every input and output whose position has a meaning."""
        graphs = chosen_graphs(self, recurse_subgraphs, recurse_functions)
        _remove_unused_nodes(graphs)
        if remove_unused_graph_inputs:  # not in a Loop's body or a function, whose inputs go by position
            _remove_unused_inputs(self)
        for graph in graphs if remove_unused_node_outputs else ():
            _remove_unused_outputs(graph)
        return self

    def toposort(self, recurse_subgraphs: bool = True, recurse_functions: bool = True, mode: str = "full") -> "Graph":
        """Unlike graphsurgeon's, this has no recursion limit, and leaves a sorted graph as it is."""
        if mode not in _SORT_MODES:
            raise unknown("mode of toposort", mode, _SORT_MODES)
        for graph in chosen_graphs(self, recurse_subgraphs, recurse_functions) if mode != "functions" else ():
            graph.nodes = sorted_nodes(graph.nodes)
        if mode != "nodes" and self.functions:
            self.functions[:] = _sorted_functions(self.functions)
        return self

    fold_constants = folding.fold_constants

    def layer(self, *arguments: Any, **keywords: Any) -> Any:
        """Like graphsurgeon's, but it collects the names in use once, and not for every new node."""
        if "names" not in vars(self):
            self.names = {item.name for node in self.nodes for item in (node, *node.inputs, *node.outputs)}
            self.names.update(tensor.name for tensor in self.inputs)
        empty = gs.Graph()
        empty._generate_name = lambda prefix, _: self._generate_name(prefix, self.names)
        outputs = empty.layer(*arguments, **keywords)
        self.nodes += empty.nodes
        self.names.update(item.name for item in (*empty.nodes, *outputs))
        return outputs

    def copy(self, tensor_map: Mapping[str, gs.Tensor] | None = None) -> gs.Graph:
        """`tensor_map` gives by name what the copy reads in place of the tensors of the graphs around this one."""
        own = [*self.inputs, *(tensor for node in self.nodes for tensor in node.outputs), *unread_in(self)]
        read = {id(tensor): tensor for node in self.nodes for tensor in reads(node)}
        own += [tensor for tensor in (*read.values(), *self.outputs) if self._stores(tensor)]
        outer: Any = {} if tensor_map is None else tensor_map
        copies = ChainMap({tensor.name: _copy_tensor(tensor) for tensor in own}, outer)

        def copies_of(tensors: list[gs.Tensor]) -> list[gs.Tensor]:
            for tensor in tensors:
                if tensor.name not in copies:  # a new constant, or a reference by name to an outer tensor
                    copies[tensor.name] = _copy_tensor(tensor) if isinstance(tensor, gs.Constant) else tensor.copy()
            return [copies[tensor.name] if tensor.name else gs.Variable.empty() for tensor in tensors]

        copied: gs.Graph = object.__new__(type(self))
        vars(copied).update(vars(self), import_domains=copy.deepcopy(self.import_domains))
        vars(copied).pop("names", None)
        if tensor_map is None:
            copied._functions = list(self.functions)
        copied.nodes = [node.copy(copies_of(node.inputs), copies_of(node.outputs), copies) for node in self.nodes]
        copied.inputs, copied.outputs, copied.unread = map(copies_of, (self.inputs, self.outputs, unread_in(self)))
        return copied

    def _stores(self, tensor: gs.Tensor) -> bool:
        origin = origin_of(tensor)
        return isinstance(tensor, gs.Constant) and origin is not None and origin.home is self.origin


class Function(Graph, gs.Function):  # type: ignore[misc]
    def copy(self, tensor_map: Mapping[str, gs.Tensor] | None = None) -> gs.Graph:
        copied = super().copy(tensor_map)
        copied.attrs = {name: copy.copy(default) for name, default in self.attrs.items()}
        return copied


def function_key(function: gs.Function) -> tuple[str, str, str]:
    return function.domain, function.name, _overload(function)


def call_key(node: gs.Node) -> tuple[str, str, str]:
    """The `function_key` of the function that the node calls, if it calls one."""
    return node.domain or "", node.op, _overload(node)


def _overload(item: gs.Function | gs.Node) -> str:
    origin = origin_of(item)
    return origin.proto.overload if origin else ""


def _copy_tensor(tensor: gs.Tensor) -> gs.Tensor:
    """Unlike `Tensor.copy`, this keeps the origin and the kind, and does not pin a constant's type."""
    copied = tensor.copy()
    vars(copied).update({key: value for key, value in vars(tensor).items() if key not in ("inputs", "outputs")})
    if isinstance(copied, gs.Variable):
        copied.shape = copy.copy(tensor.shape)
    return copied


def _sorted_functions(functions: list[gs.Function]) -> list[gs.Function]:
    by_key = {function_key(function): function for function in functions}

    def called(function: gs.Function) -> list[gs.Function]:
        calls = (call_key(node) for graph in graphs_in(function) for node in graph.nodes)
        return [by_key[call] for call in calls if call in by_key]

    return in_order(functions, called, lambda function: f'function "{function.name}"')


_OPTIONAL = onnx.defs.OpSchema.FormalParameterOption.Optional


def _remove_unused_nodes(graphs: list[gs.Graph]) -> None:
    """`graphs` has the outer ones first. Initializers that nothing read go too, unless a caller can feed them."""
    dead = []
    for graph in reversed(graphs):
        for tensor in graph.inputs:
            tensor.inputs.clear()  # making a tensor an input is graphsurgeon's way to cut a graph
        used = Producers(graph.nodes).upstream(graph.outputs)
        dead += [node for node in graph.nodes if id(node) not in used]
        graph.nodes = [node for node in graph.nodes if id(node) in used]
        annotated = _annotated(graph)
        graph.unread = [weight for weight in unread_in(graph) if is_overridable(weight) or weight.name in annotated]
    _unlink(dead)


def _remove_unused_inputs(graph: gs.Graph) -> None:
    read = {tensor.name for node in graph.nodes for tensor in reads(node)} | {tensor.name for tensor in graph.outputs}
    graph.inputs = [tensor for tensor in graph.inputs if tensor.name in read]
    graph.unread = [weight for weight in unread_in(graph) if not is_overridable(weight)]


def _remove_unused_outputs(graph: gs.Graph) -> None:
    """Only a node's last outputs can go, or the others would shift; and only those that its operator can omit."""
    returned = {tensor.name for tensor in graph.outputs}
    for node in graph.nodes:
        while len(node.outputs) > 1 and not node.outputs[-1].outputs and node.outputs[-1].name not in returned:
            known = schema(node.op, node.domain or "", graph.opset)
            if known and known.outputs[min(len(node.outputs), len(known.outputs)) - 1].option != _OPTIONAL:
                break
            if is_op(node, "BatchNormalization"):  # the number of its outputs tells training from inference
                break
            node.outputs.pop()


def _annotated(graph: gs.Graph) -> set[str]:
    origin = origin_of(graph)
    annotations = getattr(origin.proto, "quantization_annotation", ()) if origin else ()
    return {entry.value for annotation in annotations for entry in annotation.quant_parameter_tensor_names}


def _unlink(nodes: list[gs.Node]) -> None:
    """Detach the nodes from their tensors in one pass. graphsurgeon would search a tensor's readers for each node."""
    gone = set(map(id, nodes))
    links = {id(tensor.outputs): tensor.outputs for node in nodes for tensor in node.inputs}
    links |= {id(tensor.inputs): tensor.inputs for node in nodes for tensor in node.outputs}
    for linked in links.values():
        list.__setitem__(linked, slice(None), [node for node in linked if id(node) not in gone])
    for node in nodes:
        list.clear(node.inputs)
        list.clear(node.outputs)
