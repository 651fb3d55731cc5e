"""Laying out an edited graph: the order of its nodes, the graph that holds each constant, and a name for each tensor.

graphsurgeon links tensors by identity and ONNX by name, so two tensors that a step gave one name are told apart here.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import onnx_graphsurgeon as gs

from pipeline.graph.surgeon.origins import GraphOrigin, TensorOrigin, origin_of, unread_in
from pipeline.graph.surgeon.traversal import reads, sorted_nodes, stands_for_its_name, subgraphs_of


@dataclass(eq=False)
class Scope:
    """The main graph, a function or one use of a subgraph, with the nodes and tensors that will be written into it."""

    graph: gs.Graph
    origin: GraphOrigin | None
    nodes: list[gs.Node]
    path: tuple["Scope", ...] = ()
    """The scopes from the outermost to this one."""
    children: dict[int, "Scope"] = field(default_factory=dict)
    """By the identity of their graphs."""
    variables: list[gs.Tensor] = field(default_factory=list)
    constants: list[gs.Constant] = field(default_factory=list)
    current: dict[TensorOrigin, gs.Tensor] = field(default_factory=dict)
    """For each imported tensor that is still there, the object that now represents it."""

    def tensor_once_named(self, name: str) -> gs.Tensor | None:
        """The tensor that this graph knew as `name` when it was imported, if it is still there."""
        origin = self.origin.tensors.get(name) if self.origin else None
        for scope in reversed(self.path):
            if origin in scope.current:
                return scope.current[origin]
        return None

    def nested(self) -> Iterator["Scope"]:
        yield self
        for child in self.children.values():
            yield from child.nested()


@dataclass
class _Placement:
    """A constant's copies, and the scopes that enclose all of its readers."""

    path: tuple[Scope, ...]
    copies: dict[int, gs.Constant]


def lay_out(graph: gs.Graph, *, hoist_constants: bool = False) -> Scope:
    """Prepare `graph` for export.

    A new constant goes to the innermost graph that encloses its readers, or with `hoist_constants` to the outermost.
    """
    placements: dict[tuple[str, int], _Placement] = {}
    root = _visit(graph, (), placements)
    copies = {}
    for placement in placements.values():
        constant, *others = placement.copies.values()
        origin = origin_of(constant)
        stays = origin and (origin.stored is not None or not hoist_constants)
        home = next((scope for scope in placement.path if stays and scope.origin is origin.home), None)
        (home or placement.path[0 if hoist_constants else -1]).constants.append(constant)
        copies[id(constant)] = others
    scopes = list(root.nested())
    for scope in scopes[1:]:
        _pass_on_outer_outputs(scope)
    for scope in scopes:
        _match_origins(scope)
        _make_node_names_unique(scope)
    _make_tensor_names_unique(scopes, copies)
    return root


def _visit(graph: gs.Graph, outer: tuple[Scope, ...], placements: dict[tuple[str, int], _Placement]) -> Scope:
    nodes = sorted_nodes([node for node in graph.nodes if node.outputs or _never_had_outputs(node)])
    scope = Scope(graph, origin_of(graph), nodes)
    scope.path = (*outer, scope)
    written = [*graph.inputs, *(tensor for node in nodes for tensor in node.outputs if tensor.name)]
    scope.variables = list({id(t): t for t in written if not isinstance(t, gs.Constant)}.values())
    read = [*graph.inputs, *(tensor for node in nodes for tensor in node.inputs), *graph.outputs]
    for tensor in read + unread_in(graph):
        if isinstance(tensor, gs.Constant):
            # Copying a graph copies its outer constants too. Those that still share their values are one.
            key = tensor.name, id(tensor._values)
            placement = placements.get(key) or placements.setdefault(key, _Placement(scope.path, {}))
            placement.copies[id(tensor)] = tensor
            while scope.path[: len(placement.path)] != placement.path:
                placement.path = placement.path[:-1]
    for node in nodes:
        for subgraph in subgraphs_of(node) if node.attrs else ():
            if id(subgraph) not in scope.children:
                scope.children[id(subgraph)] = _visit(subgraph, scope.path, placements)
    return scope


def _never_had_outputs(node: gs.Node) -> bool:
    """Tells a node that was imported without outputs from one that a step removed by clearing them."""
    origin = origin_of(node)
    return origin is not None and not origin.outputs


def _pass_on_outer_outputs(scope: Scope) -> None:
    """ONNX lets a subgraph return only tensors of its own, so an Identity goes between."""
    own = scope.variables + scope.constants
    identities, names = set(map(id, own)), {tensor.name for tensor in own}
    for position, tensor in enumerate(scope.graph.outputs):
        by_name = isinstance(tensor, gs.Constant) or stands_for_its_name(tensor)
        if id(tensor) not in identities and not (by_name and tensor.name in names):
            kind = vars(tensor).get("type", "tensor_type")
            result = gs.Variable(f"{tensor.name}_returned", tensor.dtype, tensor.shape, kind)
            node = gs.Node("Identity", inputs=[tensor], outputs=[result])
            scope.graph.outputs[position] = result
            scope.graph.nodes.append(node)
            scope.nodes.append(node)
            scope.variables.append(result)


def _make_node_names_unique(scope: Scope) -> None:
    """onnxruntime refuses two nodes of one name. Duplicates that the source already had stay."""
    names = [node.name for node in scope.nodes if node.name]
    taken = set(names)
    if len(taken) == len(names):
        return
    allowed = Counter(taken) | Counter(node.name for node in (scope.origin.proto.node if scope.origin else ()))
    numbers = itertools.count(1)
    for node in sorted(scope.nodes, key=lambda node: not origin_of(node) or node.origin.proto.name != node.name):
        name = node.name
        allowed[name] -= 1
        while name and allowed[name] < 0 and node.name in taken:
            node.name = f"{name}_{next(numbers)}"


def _match_origins(scope: Scope) -> None:
    """A new tensor that takes the name of one that is gone takes its doc string and its other entries too."""
    new = []
    for tensor in scope.variables + scope.constants:
        if (origin := origin_of(tensor)) is None:
            new.append(tensor)
        elif origin not in scope.current or tensor.name == origin.name:
            scope.current[origin] = tensor
    for tensor in new if scope.origin else ():
        origin = scope.origin.tensors.get(tensor.name) if scope.origin else None
        if origin is not None and origin.home is scope.origin and origin not in scope.current:
            tensor.origin = origin
            scope.current[origin] = tensor


def _make_tensor_names_unique(scopes: list[Scope], copies: dict[int, list[gs.Constant]]) -> None:
    """Number the tensors that share a name. The model's inputs and outputs keep theirs first, then imported ones."""
    by_name: dict[str, list[tuple[Scope, gs.Tensor]]] = defaultdict(list)
    for scope in scopes:
        for tensor in scope.variables + scope.constants:
            by_name[tensor.name].append((scope, tensor))
    interface = set(map(id, [*scopes[0].graph.inputs, *scopes[0].graph.outputs]))
    outer_reads: dict[Scope, set[str]] = {}
    for name, same_name in [entry for entry in by_name.items() if len(entry[1]) > 1 or not entry[0]]:
        fresh = (f"{name or 'constant'}_{number}" for number in itertools.count(1))
        same_name.sort(key=lambda entry: (id(entry[1]) not in interface, not _is_unmoved(*entry)))
        keepers: dict[Scope, bool] = {}
        enclosing: set[Scope] = set()
        for scope, tensor in same_name:
            unmoved = _is_unmoved(scope, tensor)
            if unmoved:  # the source may shadow names, as long as the edit reads nothing through the shadow
                if scope not in outer_reads:
                    outer_reads[scope] = _outer_names(scope)
                clashes = name in outer_reads[scope] or any(keepers.get(outer) is False for outer in scope.path)
            else:
                clashes = scope in enclosing or any(outer in keepers for outer in scope.path)
            if (clashes or not name) and id(tensor) not in interface:
                unused = next(candidate for candidate in fresh if candidate not in by_name)
                by_name[unused] = []
                for copy in [tensor, *copies.get(id(tensor), ())]:
                    copy.name = unused
            else:
                keepers[scope] = unmoved
                enclosing.update(scope.path)


def _is_unmoved(scope: Scope, tensor: gs.Tensor) -> bool:
    """Whether the tensor has the name and the graph that it had in the source."""
    origin = origin_of(tensor)
    return bool(
        origin and origin.name == tensor.name and origin.home is scope.origin and scope.current[origin] is tensor
    )


def _outer_names(scope: Scope) -> set[str]:
    """The source's tensors that the scope reads from the graphs around it."""
    around = {outer.origin for outer in scope.path[:-1] if outer.origin}
    read = [*(tensor for node in scope.nodes for tensor in reads(node)), *scope.graph.outputs]
    return {tensor.name for tensor in read if (origin := origin_of(tensor)) and origin.home in around}
