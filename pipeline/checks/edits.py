"""Where the graphs before and after a step differ: the nodes, the branches, and the numbers that they hold."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np
import onnx
from onnx import numpy_helper

from pipeline.checks.model_file import ModelFile
from pipeline.checks.transition import Transition
from pipeline.graph import dataflow, operators
from pipeline.graph.fields import replace_all
from pipeline.graph.names import FreshNames
from pipeline.onnx_io import tensor_refs, walk

Turn = tuple[str, str, bool]
"""An If, by its first output before and after the step, and the value of its condition."""
Route = tuple[Turn, ...]
"""The turns that lead into a branch, from the outermost If."""

_MOST_LITERALS = 4096
"""A constant with more values is a weight, and holds no thresholds or keys."""


class Edit:
    """What one step did to the nodes that the tensors `ends` need."""

    def __init__(self, step: Transition, ends: Sequence[str]) -> None:
        self._step = step
        self._stored = (
            operators.stored_tensors(step.before.model.graph),
            operators.stored_tensors(step.after.model.graph),
        )
        old, new = step.before.model, step.after.model
        changed_call = operators.function_calls(new) if old.functions != new.functions else lambda _: False
        self._calls_changed_function = operators.holding(new, changed_call)
        live = dataflow.upstream(new.graph, ends)
        self.nodes = [node for node in live if node.output[0] not in self._stored[1] and not self._is_kept(node)]
        """Those of the later file that are new, or have other attributes, operands or weights."""

    @cached_property
    def routes(self) -> dict[Route, bool]:
        """The ways into the edited nodes' branches, each with whether that branch itself differs. Those come first."""
        step = self._step
        pairs = [(former, node) for node in self.nodes if (former := self._former(node))]
        functions = operators.functions_by_id(step.before.model)
        for key, function in operators.functions_by_id(step.after.model).items():
            if key in functions and functions[key] != function:
                pairs += _namesakes(functions[key], function)
        return dict(sorted(((route, not same) for same, route in _routes(pairs, ())), key=lambda each: not each[1]))

    def _former(self, node: onnx.NodeProto) -> onnx.NodeProto | None:
        origins = (self._step.origin(name) or "" for name in node.output if name)
        return next(filter(None, map(self._step.before.producers.get, origins)), None)

    def _is_kept(self, node: onnx.NodeProto) -> bool:
        former = self._former(node)
        if not former or self._calls_changed_function(node):
            return False
        if (former.op_type, former.domain, former.attribute) != (node.op_type, node.domain, node.attribute):
            return False
        was, now = dataflow.reads(former), dataflow.reads(node)
        return len(was) == len(now) and all(map(self._is_same_operand, was, now))

    def _is_same_operand(self, former: str, name: str) -> bool:
        old, new = self._stored[0].get(former), self._stored[1].get(name)
        if old is None or new is None:
            return old is new and self._step.origin(name) == former
        # A large tensor refers to a file that is named after its content.
        return _without_name(old) == _without_name(new)


def _without_name(tensor: onnx.TensorProto) -> onnx.TensorProto:
    copy = onnx.TensorProto()
    copy.CopyFrom(tensor)
    copy.ClearField("name")
    return copy


def _namesakes(old: walk.Body, new: walk.Body) -> list[tuple[onnx.NodeProto, onnx.NodeProto]]:
    formers = {node.output[0]: node for node in old.node if node.output}
    return [(formers[node.output[0]], node) for node in new.node if node.output and node.output[0] in formers]


def _routes(pairs: Iterable[tuple[onnx.NodeProto, onnx.NodeProto]], route: Route) -> Iterator[tuple[bool, Route]]:
    """Each route, with whether its branch is written the same in both files."""
    for former, node in pairs:
        bodies = {each.name: each.g for each in former.attribute if each.HasField("g")}
        for attribute in node.attribute if former.op_type == node.op_type else ():
            if attribute.name not in bodies:
                continue
            inner = route
            if node.op_type == "If":
                inner = (*route, (former.output[0], node.output[0], attribute.name == "then_branch"))
                yield bodies[attribute.name] == attribute.g, inner
            yield from _routes(_namesakes(bodies[attribute.name], attribute.g), inner)


def force_branches(model: onnx.ModelProto, conditions: Mapping[str, bool]) -> None:
    """Give each If whose first output is a key of `conditions` that condition."""
    fresh = FreshNames(model.graph)
    for body in reversed(list(walk.bodies(model))) if conditions else ():
        nodes = []
        for node in body.node:
            if node.op_type == "If" and node.output[0] in conditions:
                node.input[0] = fresh.take("forced")
                value = numpy_helper.from_array(np.array(conditions[node.output[0]]))
                nodes.append(onnx.helper.make_node("Constant", [], [node.input[0]], value=value))
            nodes.append(node)
        replace_all(body.node, nodes)


def literals(file: ModelFile, nodes: Sequence[onnx.NodeProto]) -> list[float | str]:
    """The numbers and strings that the nodes hold or read, which is where their behaviour may turn. Scalars lead."""
    stored = operators.stored_tensors(file.model.graph)
    tensors = [stored[name] for node in nodes for name in dataflow.reads(node) if name in stored]
    tops: list[walk.Body] = [subgraph for node in nodes for subgraph in walk.subgraphs(node)]
    tops += operators.called_functions(operators.functions_by_id(file.model), nodes).values()
    bodies = [body for top in tops for body in walk.nested(top)]
    tensors += [tensor for body in bodies for tensor in operators.stored_tensors(body).values()]
    groups: list[list[float | str]] = []
    for node in (*nodes, *(inner for body in bodies for inner in body.node)):
        for each in node.attribute:
            tensors += [each.t] if each.HasField("t") else []
            groups += [[each.f]] if each.type == each.FLOAT else []
            if node.domain:  # the lists of ONNX's own operators are sizes and axes
                groups += [list(each.floats), list(each.ints), [text.decode(errors="replace") for text in each.strings]]
    groups += [_values(tensor) for tensor in tensors]
    return list(dict.fromkeys(value for group in sorted(groups, key=len) for value in group))


def _values(tensor: onnx.TensorProto) -> list[float | str]:
    if tensor_refs.is_lazy(tensor) or np.prod(tensor.dims) > _MOST_LITERALS:
        return []
    array = numpy_helper.to_array(tensor).ravel()
    if array.dtype.kind in "OU":
        return list(map(str, array))
    numbers = array.real.astype(np.float64)
    return list(numbers[np.isfinite(numbers)].tolist())
