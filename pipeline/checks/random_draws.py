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

from pipeline.checks.instrument import Types, rewrite_graphs
from pipeline.graph import operators
from pipeline.graph.builder import Builder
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

    def rewrite(graph: onnx.GraphProto, types: Types, builder: Builder) -> None:
        for node in graph.node:
            if is_random(node):
                _replace(node, np.random.default_rng(streams.get(node.output[0], 0)), types, builder)
            else:
                builder.nodes.append(node)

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


def _replace(node: onnx.NodeProto, rng: np.random.Generator, types: Types, builder: Builder) -> None:
    given: dict[str, Any] = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    add, operator = builder.add, node.op_type
    own_type = TensorProto.INT32 if operator == "Multinomial" else node.input and types.get(node.input[0])
    if operator == "Multinomial":
        result = _multinomial(node.input[0], given.get("sample_size", 1), rng, builder)
    else:
        shape = add("Shape", node.input[0]) if node.input else np.array(given["shape"], np.int64)
        if "Normal" in operator:
            table = rng.normal(given.get("mean", 0), abs(given.get("scale", 1)), _TABLE_SIZE)
        else:
            table = given.get("low", 0) + (given.get("high", 1) - given.get("low", 0)) * rng.random(_TABLE_SIZE)
        result = _draws(table, shape, builder)
        if operator == "Bernoulli":
            result = add("Less", result, add("Cast", node.input[0], to=TensorProto.FLOAT))
        elif operator == "Dropout":
            _dropout(node, result, own_type or TensorProto.FLOAT, builder)
            return
    add("Cast", result, output=node.output[0], to=given.get("dtype") or own_type or TensorProto.FLOAT)


def _draws(table: Array, shape: Any, builder: Builder) -> str:
    """An FP32 tensor of this shape, filled with the table's values over and over."""
    add, size = builder.add, np.int64(_TABLE_SIZE)
    values = table.astype(np.float32)
    if not isinstance(shape, str) and shape.prod() <= _TABLE_SIZE:
        return add("Identity", values[: shape.prod()].reshape(shape))

    def remainder(number: str) -> str:
        return add("Sub", number, add("Mul", add("Div", number, size), size))

    count = add("ReduceProd", add("Concat", shape, np.ones(1, np.int64), axis=0), keepdims=0)
    if builder.opset >= _OPSET_WITH_RANGE:
        flat = add("Gather", values, remainder(add("Range", np.int64(0), count, np.int64(1))))
    else:  # a Loop is slow, so it counts only through what is left after the whole tables
        whole = add("Tile", values, add("Div", count, size.reshape(1)))
        flat = add("Concat", whole, add("Gather", values, _count_in_a_loop(remainder(count), builder)), axis=0)
    return add("Reshape", flat, shape)


def _count_in_a_loop(count: str, builder: Builder) -> str:
    body = Builder(builder.names, "check")
    # Before opset 11 a Loop must carry a value, so it carries the count.
    kinds = TensorProto.INT64, TensorProto.BOOL, TensorProto.INT64
    turn, going, carried = (helper.make_tensor_value_info(builder.names.take("check"), kind, []) for kind in kinds)
    copies = [onnx.ValueInfoProto(name=body.add("Identity", old.name), type=old.type) for old in (going, carried, turn)]
    graph = helper.make_graph(body.nodes, "count", [turn, going, carried], copies)
    return builder.add_with_outputs(2, "Loop", count, np.True_, count, body=graph)[1]


def _multinomial(logits: str, count: int, rng: np.random.Generator, builder: Builder) -> str:
    """The largest of the logits plus Gumbel noise is a draw from their distribution."""
    add = builder.add
    rows = add("Reshape", add("Cast", logits, to=TensorProto.FLOAT), np.array([0, 1, -1], np.int64))
    repeated = add("Tile", rows, np.array([1, count, 1], np.int64))
    noise = _draws(rng.gumbel(size=_TABLE_SIZE), add("Shape", repeated), builder)
    return add("ArgMax", add("Add", repeated, noise), axis=2, keepdims=0)


def _dropout(node: onnx.NodeProto, uniform: str, element_type: int, builder: Builder) -> None:
    add = builder.add
    data, ratio, training = (add("Cast", name or np.float32(0.5), to=TensorProto.FLOAT) for name in node.input)
    ratio = add("Mul", ratio, training)
    kept = add("Not", add("Less", uniform, ratio), output=node.output[1] if len(node.output) > 1 else "")
    scaled = add("Div", add("Mul", data, add("Cast", kept, to=TensorProto.FLOAT)), add("Sub", np.float32(1), ratio))
    add("Cast", scaled, output=node.output[0], to=element_type)
