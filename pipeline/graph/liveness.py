"""Finding and removing the nodes, weights and functions that no output depends on."""

from collections.abc import Callable, Iterable

import onnx

from pipeline.graph import operators
from pipeline.graph.fields import keep_only
from pipeline.graph.initializers import drop_weights
from pipeline.onnx_io import walk


def live_names(model: onnx.ModelProto) -> set[str]:
    """The tensors, in any graph or function, that some output depends on, and the functions that are called."""
    names = _called(model)
    for body in walk.roots(model):
        _trace(body, names, None)
    return names


def remove_dead(model: onnx.ModelProto, only: set[str] | None = None) -> None:
    """Remove what no output depends on. With `only`, other tensors stay even if dead, with all that they read.

    The model's own inputs stay, since callers feed them.
    """

    def removable(name: str) -> bool:
        return only is None or name in only

    for body in walk.roots(model):
        _trace(body, set(), removable)
    if model.functions:
        called = _called(model, lambda name: not removable(name))
        keep_only(model.functions, lambda function: _entry(operators.function_id(function)) in called)


def expose(model: onnx.ModelProto, wanted: Iterable[str], *, prune: bool) -> None:
    """Make these tensors outputs, of no stated type, for a run. With `prune`, nothing else is computed."""
    chosen, present = dict.fromkeys(wanted), {value.name for value in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in chosen if name not in present)
    if prune:
        keep_only(model.graph.output, lambda value: value.name in chosen)
        remove_dead(model)


def _trace(body: walk.Body, live: set[str], removable: Callable[[str], bool] | None) -> set[str]:
    """Add the live tensors to `live`, remove dead ones that are `removable`, and return the outer tensors read."""
    nodes = list(body.node)
    outputs = [[name for name in node.output if name] for node in nodes]
    producer = {name: index for index, names in enumerate(outputs) for name in names}
    needed: set[str] = set()
    pending = walk.output_names(body)
    if removable:
        pending += [name for names in outputs if not any(map(removable, names)) for name in names]
    visited: set[int] = set()
    while pending:
        name = pending.pop()
        needed.add(name)
        index = producer.get(name)
        if index is None or index in visited:
            continue
        visited.add(index)
        node = nodes[index]
        pending += node.input
        if node.attribute:
            for subgraph in walk.subgraphs(node):
                pending += _trace(subgraph, live, removable)
    live |= needed
    local = {*producer, *walk.input_names(body)}
    if isinstance(body, onnx.GraphProto):
        local.update(walk.weight_names(body))
    if removable:
        gone = {name for name, index in producer.items() if index not in visited}
        keep_only(body.node, lambda node: not any(name in gone for name in node.output))
        if isinstance(body, onnx.GraphProto):
            gone |= _remove_dead_weights(body, lambda name: name not in needed and removable(name))
        if gone:
            keep_only(body.value_info, lambda value: value.name not in gone)
    return needed - local


def _remove_dead_weights(graph: onnx.GraphProto, is_dead: Callable[[str], bool]) -> set[str]:
    gone = set(filter(is_dead, walk.weight_names(graph)))
    if gone:
        drop_weights(graph, gone)
        keep_only(graph.input, lambda value: value.name not in gone)
    return gone


def _called(model: onnx.ModelProto, is_root: Callable[[str], bool] = lambda name: False) -> set[str]:
    functions = operators.functions_by_id(model)
    roots = {key: function for key, function in functions.items() if is_root(_entry(key))}
    bodies: list[walk.Body] = [model.graph, *roots.values()]
    nodes = (node for body in bodies for node in walk.nodes_in(body))
    return set(map(_entry, roots | operators.called_functions(functions, nodes)))


def _entry(function: operators.FunctionId) -> str:
    """A function's entry among tensor names, which no exporter's name will equal."""
    return f"\0{function}"
