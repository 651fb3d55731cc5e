"""Storing the weights that a model computes from constants on each run, such as FP16 ones behind a Cast."""

import math
from collections.abc import Callable, Iterable

import onnx

from pipeline.graph import folding, liveness, operators
from pipeline.graph.builder import Insertions
from pipeline.graph.dataflow import reachable
from pipeline.graph.index import Node, Scope, Tensor
from pipeline.graph.initializers import OVERRIDABLE_FROM_IR, raise_ir_version
from pipeline.graph.op_groups import QDQ, RANDOM
from pipeline.onnx_io import tensor_refs

_WIDEST_BYTES = 8


def store_computed(
    model: onnx.ModelProto,
    main: Scope,
    tensors: Iterable[Tensor],
    is_wanted: Callable[[Tensor, onnx.TensorProto], bool],
) -> int:
    """Give each of `tensors` that is constant, and is wanted with that value, an initializer. Returns their number."""
    order, insertions = _constant_nodes(main), Insertions(main)
    replaced: dict[Tensor, onnx.TensorProto] = {}
    removable: set[str] = set()
    for tensor in (each for each in tensors if each.producer in order):
        upstream = reachable(_writers([tensor]), lambda node: _writers(node.inputs))
        nodes = sorted(upstream.values(), key=order.__getitem__)
        if (value := _value(model, nodes, tensor)) and is_wanted(tensor, value):
            replaced[tensor] = value
            removable.update(each.name for node in nodes for each in (*node.inputs, *node.outputs))
    for tensor, value in replaced.items():
        assert tensor.producer
        stored = insertions.initializer(main, f"{tensor.name}_stored")
        value.name = stored.name
        stored.CopyFrom(value)
        unread = insertions.names.take(f"{tensor.name}_computed")
        tensor.producer.proto.output[tensor.producer.outputs.index(tensor)] = unread
        insertions.after[tensor.producer].add("Identity", stored.name, output=tensor.name)
        removable |= {unread, stored.name}
    if replaced:
        raise_ir_version(model, OVERRIDABLE_FROM_IR)
        insertions.finish()
        liveness.remove_dead(model, only=removable)
    return len(replaced)


def _constant_nodes(main: Scope) -> dict[Node, int]:
    """The nodes that depend on constants alone, numbered in order. Weights that are quantized already are left so."""
    found: dict[Node, int] = {}

    def is_constant(tensor: Tensor) -> bool:
        if (stored := tensor.constant) is None:
            return not tensor or tensor.producer in found
        is_table = tensor_refs.is_large(stored) or len(stored.dims) > 1
        is_codes = is_table and tensor_refs.element_bits(stored.data_type) <= 8
        return not is_codes or stored.data_type == onnx.TensorProto.BOOL

    for node in (node for scope in main.nested() for node in scope.nodes):
        is_plain = node.standard_op and node.standard_op not in QDQ | RANDOM and not node.subgraphs
        if is_plain and node.inputs and all(map(is_constant, node.inputs)):
            found[node] = len(found)
    return found


def _writers(tensors: Iterable[Tensor]) -> list[Node]:
    return [each.producer for each in tensors if each and each.producer and each.constant is None]


def _value(model: onnx.ModelProto, nodes: list[Node], tensor: Tensor) -> onnx.TensorProto | None:
    """None if it cannot be computed, or has more elements than the constants that it comes from."""
    part = onnx.ModelProto(ir_version=max(model.ir_version, OVERRIDABLE_FROM_IR), opset_import=model.opset_import)
    part.graph.node.extend(node.proto for node in nodes)
    part.graph.output.add(name=tensor.name)
    for each in dict.fromkeys(each for node in nodes for each in node.inputs):
        if each.constant is not None:
            part.graph.initializer.append(each.constant)
            part.graph.initializer[-1].name = each.name
    elements = sum(math.prod(each.dims) for each in part.graph.initializer)
    folding.fold(part, elements * _WIDEST_BYTES, set())
    value = operators.stored_tensors(part.graph).get(tensor.name)
    return value if value and math.prod(value.dims) <= elements else None
