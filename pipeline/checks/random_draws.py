"""Giving random operators the same draws in every model and runtime.

Runtimes have generators of their own, whatever an operator's `seed` says. So the check runs a copy in which each random
node reads its draws from a table, with plain operators. The node's mean, scale, bounds and probabilities still apply.
"""

from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from pipeline.checks.instrument import NodeWriter, Types, rewrite_graphs
from pipeline.graph import operators
from pipeline.graph.op_groups import RANDOM
from pipeline.onnx_io import walk
from pipeline.onnx_io.weights import Array

_TABLE_SIZE = 8191  # a prime, so that the rows of a large tensor do not repeat each other
_OPSET_WITH_RANGE = 11


def random_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """The nodes that draw random numbers, in the main graph and its subgraphs."""
    return list(filter(_random_test(model), walk.nodes_in(model.graph)))


def fix_draws(model: onnx.ModelProto, streams: Mapping[str, int]) -> onnx.ModelProto:
    """A copy without random nodes. `streams` gives each of them, by its first output, the seed of its table."""
    is_random = _random_test(model)

    def rewrite(graph: onnx.GraphProto, types: Types, writer: NodeWriter) -> None:
        for node in graph.node:
            if is_random(node):
                _replace(node, np.random.default_rng(streams.get(node.output[0], 0)), types, writer)
            else:
                writer.nodes.append(node)

    return rewrite_graphs(model, rewrite)


def _random_test(model: onnx.ModelProto) -> Callable[[onnx.NodeProto], bool]:
    constants = ChainMap(*map(operators.stored_tensors, walk.bodies(model)))

    def is_random(node: onnx.NodeProto) -> bool:
        if not walk.is_standard(node):
            return False
        if node.op_type == "Dropout" and len(node.input) > 2 and node.input[2]:
            training = constants.get(node.input[2], TensorProto())
            return training.data_type != training.BOOL or bool(numpy_helper.to_array(training).any())
        return node.op_type in RANDOM

    return is_random


def _replace(node: onnx.NodeProto, rng: np.random.Generator, types: Types, writer: NodeWriter) -> None:
    given: dict[str, Any] = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    add, operator = writer.add, node.op_type
    own_type = TensorProto.INT32 if operator == "Multinomial" else node.input and types.get(node.input[0])
    if operator == "Multinomial":
        result = _multinomial(node.input[0], given.get("sample_size", 1), rng, writer)
    else:
        shape = add("Shape", node.input[0]) if node.input else np.array(given["shape"], np.int64)
        if "Normal" in operator:
            table = rng.normal(given.get("mean", 0), abs(given.get("scale", 1)), _TABLE_SIZE)
        else:
            table = given.get("low", 0) + (given.get("high", 1) - given.get("low", 0)) * rng.random(_TABLE_SIZE)
        result = _draws(table, shape, writer)
        if operator == "Bernoulli":
            result = add("Less", result, add("Cast", node.input[0], to=TensorProto.FLOAT))
        elif operator == "Dropout":
            _dropout(node, result, own_type or TensorProto.FLOAT, writer)
            return
    add("Cast", result, output=node.output[0], to=given.get("dtype") or own_type or TensorProto.FLOAT)


def _draws(table: Array, shape: Any, writer: NodeWriter) -> str:
    """An FP32 tensor of this shape, filled with the table's values over and over."""
    add, size = writer.add, np.int64(_TABLE_SIZE)
    values = table.astype(np.float32)
    if not isinstance(shape, str) and shape.prod() <= _TABLE_SIZE:
        return add("Identity", values[: shape.prod()].reshape(shape))

    def remainder(number: str) -> str:
        return add("Sub", number, add("Mul", add("Div", number, size), size))

    count = add("ReduceProd", add("Concat", shape, np.ones(1, np.int64), axis=0), keepdims=0)
    if writer.opset >= _OPSET_WITH_RANGE:
        flat = add("Gather", values, remainder(add("Range", np.int64(0), count, np.int64(1))))
    else:  # a Loop is slow, so it counts only through what is left after the whole tables
        whole = add("Tile", values, add("Div", count, size.reshape(1)))
        flat = add("Concat", whole, add("Gather", values, _count_in_a_loop(remainder(count), writer)), axis=0)
    return add("Reshape", flat, shape)


def _count_in_a_loop(count: str, writer: NodeWriter) -> str:
    turn, going, same_turn, still_going = (
        helper.make_tensor_value_info(writer.fresh(), kind, []) for kind in (TensorProto.INT64, TensorProto.BOOL) * 2
    )
    # Before opset 11 a Loop must carry a value, so it carries the count.
    carried, same_carried = (helper.make_tensor_value_info(writer.fresh(), TensorProto.INT64, []) for _ in range(2))
    pairs = (going, still_going), (carried, same_carried), (turn, same_turn)
    nodes = [helper.make_node("Identity", [old.name], [new.name]) for old, new in pairs]
    body = helper.make_graph(nodes, writer.fresh(), [turn, going, carried], [new for _, new in pairs])
    writer.add("Loop", count, np.True_, count, body=body)
    turns = writer.fresh()
    writer.nodes[-1].output.append(turns)
    return turns


def _multinomial(logits: str, count: int, rng: np.random.Generator, writer: NodeWriter) -> str:
    """The largest of the logits plus Gumbel noise is a draw from their distribution."""
    add = writer.add
    rows = add("Reshape", add("Cast", logits, to=TensorProto.FLOAT), np.array([0, 1, -1], np.int64))
    repeated = add("Tile", rows, np.array([1, count, 1], np.int64))
    noise = _draws(rng.gumbel(size=_TABLE_SIZE), add("Shape", repeated), writer)
    return add("ArgMax", add("Add", repeated, noise), axis=2, keepdims=0)


def _dropout(node: onnx.NodeProto, uniform: str, element_type: int, writer: NodeWriter) -> None:
    add = writer.add
    data, ratio, training = (add("Cast", name or np.float32(0.5), to=TensorProto.FLOAT) for name in node.input)
    ratio = add("Mul", ratio, training)
    kept = add("Not", add("Less", uniform, ratio), output=node.output[1] if len(node.output) > 1 else "")
    scaled = add("Div", add("Mul", data, add("Cast", kept, to=TensorProto.FLOAT)), add("Sub", np.float32(1), ratio))
    add("Cast", scaled, output=node.output[0], to=element_type)
