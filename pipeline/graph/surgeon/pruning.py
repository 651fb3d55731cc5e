"""`Graph.cleanup`, in linear time and keeping every input and output whose position has a meaning."""

import onnx
import onnx_graphsurgeon as gs

from pipeline.graph.operators import schema
from pipeline.graph.surgeon.lookup import is_op
from pipeline.graph.surgeon.nesting import reads
from pipeline.graph.surgeon.ordering import Producers
from pipeline.graph.surgeon.origins import is_overridable, origin_of, unread_in

_OPTIONAL = onnx.defs.OpSchema.FormalParameterOption.Optional


def remove_unused_nodes(graphs: list[gs.Graph]) -> None:
    """`graphs` has the outer ones first. Initializers that nothing read go too, unless a caller can feed them."""
    dead = []
    for graph in reversed(graphs):
        for tensor in graph.inputs:
            tensor.inputs.clear()  # making a tensor an input is graphsurgeon's way to cut a graph
        used = _used_nodes(graph)
        dead += [node for node in graph.nodes if id(node) not in used]
        graph.nodes = [node for node in graph.nodes if id(node) in used]
        annotated = _annotated(graph)
        graph.unread = [weight for weight in unread_in(graph) if is_overridable(weight) or weight.name in annotated]
    _unlink(dead)


def remove_unused_inputs(graph: gs.Graph) -> None:
    read = {tensor.name for node in graph.nodes for tensor in reads(node)} | {tensor.name for tensor in graph.outputs}
    graph.inputs = [tensor for tensor in graph.inputs if tensor.name in read]
    graph.unread = [weight for weight in unread_in(graph) if not is_overridable(weight)]


def remove_unused_outputs(graph: gs.Graph) -> None:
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


def _used_nodes(graph: gs.Graph) -> set[int]:
    producers = Producers(graph.nodes)
    used: set[int] = set()
    pending = list(producers.of(graph.outputs))
    while pending:
        node = pending.pop()
        if id(node) not in used:
            used.add(id(node))
            pending += producers.of(reads(node))
    return used


def _annotated(graph: gs.Graph) -> set[str]:
    origin = origin_of(graph)
    annotations = getattr(origin.proto, "quantization_annotation", ()) if origin else ()
    return {entry.value for annotation in annotations for entry in annotation.quant_parameter_tensor_names}


def _unlink(nodes: list[gs.Node]) -> None:
    """All at once: graphsurgeon would search a tensor's readers again for each node that it takes out."""
    gone = set(map(id, nodes))
    links = {id(tensor.outputs): tensor.outputs for node in nodes for tensor in node.inputs}
    links |= {id(tensor.inputs): tensor.inputs for node in nodes for tensor in node.outputs}
    for holder in links.values():
        list.__setitem__(holder, slice(None), [node for node in holder if id(node) not in gone])
    for node in nodes:
        list.clear(node.inputs)
        list.clear(node.outputs)
