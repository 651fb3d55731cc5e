"""Mistakes that a step could make. Each edits a model, and returns the first tensor that it spoils."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from pipeline.onnx_io import walk
from tests.checks.chains import change_weight, nodes, set_attribute


def middle(model, op_type):
    found = nodes(model, op_type)
    return found[len(found) // 2]


def weight(change, op_type="Conv", position=1):
    def fault(model):
        known = {tensor.name for tensor in model.graph.initializer}
        layers = [node for node in nodes(model, op_type) if known.intersection(node.input[position : position + 1])]
        node = layers[len(layers) // 2]
        change_weight(model, node.input[position], change)
        return node.output[0]

    return fault


def two_percent(op_type="Conv"):
    return weight(lambda values: values * 1.02, op_type)


def with_last_value(values, value):
    values.flat[-1] = value
    return values


def operator(op_type, new_type):
    def fault(model):
        node = middle(model, op_type)
        node.op_type = new_type
        return node.output[0]

    return fault


def attribute(op_type, name, value):
    def fault(model):
        node = middle(model, op_type)
        set_attribute(node, name, value)
        return node.output[0]

    return fault


def reversed_operands(op_type):
    def fault(model):
        node = middle(model, op_type)
        node.input.reverse()
        return node.output[0]

    return fault


def lost_bias(model):
    node = middle(model, "Conv")
    del node.input[2]
    return node.output[0]


def lost_residual(model):
    node = middle(model, "Add")
    node.op_type = "Identity"
    del node.input[1]
    return node.output[0]


def ignored_padding(model):
    """Right for a text that fills the whole length."""
    node = nodes(model, "Sub")[0]
    node.input[0] = node.input[1]
    return node.output[0]


def inner_constant(model):
    """Scales a weight of the branch that runs at 16 kHz."""
    [branch] = nodes(model, "If")
    taken = next(each.g for each in branch.attribute if each.name == "then_branch")
    read = [node.input[1] for body in walk.nested(taken) for node in body.node if node.op_type == "Conv"][2]
    tensor = next(node.attribute[0].t for node in walk.nodes(model) if node.output[0] == read)
    tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) * np.float32(1.02), tensor.name))
    return read


def detour(op_type, text):
    """Send a tensor `x` through the nodes of `text`, the last of which writes `y` in its place."""

    def fault(model):
        node = middle(model, op_type)
        names = {"x": "undamaged", "y": node.output[0]}
        added = [onnx.parser.parse_node(line) for line in text.split(";")]
        for each in added:
            each.input[:] = [names.get(name, name) for name in each.input]
            each.output[:] = [names.get(name, name) for name in each.output]
        node.output[0] = names["x"]
        after = list(model.graph.node).index(node) + 1
        for each in reversed(added):
            model.graph.node.insert(after, each)
        return names["y"]

    return fault


def _constant(name, value):
    return f"{name} = Constant<value = int64[1] {{{value}}}>()"


def first_row_for_all(op_type):
    """Right for a batch of 1."""
    return detour(op_type, f"{_constant('first', 0)}; row = Gather(x, first); sizes = Shape(x); y = Expand(row, sizes)")


def squeezed_batch(op_type):
    """Right unless the batch is 1: a Squeeze with no axes then takes it away, and the mean is over time."""
    return detour(
        op_type,
        "tight = Squeeze(x); mean = ReduceMean<axes = [0]>(tight); exact = ReduceMean<axes = [0]>(x);"
        "error = Sub(mean, exact); y = Add(x, error)",
    )


def short_window(op_type):
    """Right for up to 64 frames before a stride of 2: later ones repeat the last."""
    return detour(
        op_type,
        f"{_constant('time', 2)}; {_constant('last', 31)}; sizes = Shape(x); length = Gather(sizes, time);"
        "ones = ConstantOfShape<value = float[1] {1}>(length); found = NonZero(ones);"
        "steps = Squeeze<axes = [0]>(found); many = Cast<to = 1>(steps); most = Cast<to = 1>(last);"
        "cut = Min(many, most); index = Cast<to = 7>(cut); y = Gather<axis = 2>(x, index)",
    )


def crossed_outputs(model):
    """The detections' classes and scores, which have one shape and one type."""
    first, second = (value.name for value in model.graph.output[1:3])
    crossed = {first: second, second: first}
    for node in model.graph.node:
        node.input[:] = [crossed.get(name, name) for name in node.input]
        node.output[:] = [crossed.get(name, name) for name in node.output]
    return next(name for node in model.graph.node for name in node.output if name in crossed)


def reordered_outputs(model):
    model.graph.output.reverse()
    return model.graph.output[0].name


def dropped_output(model):
    return model.graph.output.pop().name


def retyped_output(position, data_type):
    def fault(model):
        value = model.graph.output[position]
        next(node for node in model.graph.node if value.name in node.output).output[0] = "as_it_was"
        model.graph.node.append(helper.make_node("Cast", ["as_it_was"], [value.name], to=data_type))
        value.type.tensor_type.elem_type = data_type
        return value.name

    return fault
