"""The edits that steps on a `gs.Graph` are made of. They work at any opset, in subgraphs and in functions."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from pipeline.api import Report
from pipeline.errors import BuildError, Declined, DeclinedNode, require_known
from pipeline.graph.dataflow import reachable
from pipeline.graph.elements import numpy_type
from pipeline.graph.surgeon.arguments import CastLike, bind, constant_argument, read_argument
from pipeline.graph.surgeon.lookup import handle, is_op, is_standard, label, writer
from pipeline.graph.surgeon.origins import origin_of, unread_in
from pipeline.graph.surgeon.tensor_types import ElementTypes, InferredTypes
from pipeline.graph.surgeon.traversal import all_graphs, reads, subgraphs_of
from pipeline.onnx_io.weights import Array


def producer(node: gs.Node, op: str) -> gs.Node:
    """The node that writes the first input of `node`. Declines unless it is an `op`."""
    source = writer(node.inputs[0]) if node.inputs else None
    if not is_op(source, op):
        found = "no node" if source is None else label(source) + ("" if is_standard(source) else f" of {source.domain}")
        raise Declined(f"the input of {label(node)} comes from {found}, not from {op}")
    return source


class Editor:
    """Reads and edits one model's graph, and collects the step's `report`."""

    def __init__(self, graph: gs.Graph) -> None:
        self.graph = graph
        self.scope = graph
        """The graph, subgraph or function that new nodes go into."""
        self.report = Report()
        self._added: dict[int, tuple[gs.Node, gs.Graph]] = {}
        self._numbers: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))
        self.refresh()

    def refresh(self) -> None:
        """Forget all that was looked up. Call it after changing types, shapes or subgraphs by other means."""
        self._elements, self._inferred = ElementTypes(), InferredTypes(self.graph)
        for cached in ("_graphs", "_names"):
            vars(self).pop(cached, None)

    @property
    def opset(self) -> int:
        return int(self.scope.opset)

    @contextmanager
    def inside(self, scope: gs.Graph) -> Iterator[None]:
        """Add nodes to this subgraph or function. If the block declines, those that it added are removed again."""
        outer, self.scope, count = self.scope, scope, len(self._added)
        try:
            yield
        except Declined:
            while len(self._added) > count:
                _remove(self._added.popitem()[1][0])
            raise
        finally:
            self.scope = outer

    # Reading

    def nodes(self, *ops: str) -> list[tuple[gs.Graph, gs.Node]]:
        """Every node of these operators, with the graph, subgraph or function that holds it."""
        return [
            (owner, node)
            for owner in all_graphs(self.graph)
            for node in owner.nodes
            if node.outputs and is_op(node, *ops)
        ]

    def dtype(self, tensor: gs.Tensor, *, infer: bool = True) -> Any:
        """The NumPy type, or None. With `infer=False` only declarations and the operators' schemas are asked."""
        dtype = numpy_type(self._elements.of(tensor, self.opset))
        return self._inferred.of(tensor, self.opset).dtype if dtype is None and infer else dtype

    def shape(self, tensor: gs.Tensor) -> list[int | str | None] | None:
        """A size, a name or None for each axis, as it follows from the model's inputs. None if the rank is unknown."""
        shape = self._inferred.of(tensor, self.opset).shape
        return None if shape is None else list(shape)

    def argument(self, node: gs.Node, name: str, default: Any = None) -> Any:
        """The input tensor or the attribute of that name; else `default`; else the operator's default, or None."""
        return read_argument(node, name, self.opset, default)

    def constant(self, value: Any) -> Array | None:
        """The read-only values of a tensor or an `argument`, or None if they are not fixed."""
        values: Array | None = constant_argument(value)
        return values

    def is_used(self, tensor: gs.Tensor) -> bool:
        """Whether a node reads the tensor, or a graph returns it."""
        return bool(tensor.outputs) or any(tensor is output for owner in self._graphs for output in owner.outputs)

    # Writing nodes

    def fresh_name(self, stem: str) -> str:
        """A name that no tensor or node of the model has."""
        name = stem
        while name in self._names:
            name = f"{stem}_{next(self._numbers[stem])}"
        self._names.add(name)
        return name

    def add(self, op: str, /, *inputs: Any, **arguments: Any) -> gs.Variable:
        """Add a node, written as the newest version of `op` is documented, and return its output.

        Each argument becomes an input or an attribute as the opset requires. Python numbers take the type that the
        operator asks for, and NumPy values keep theirs. Declines if the opset cannot express the node.
        """
        return self.add_with_outputs(1, op, *inputs, **arguments)[0]

    def add_with_outputs(self, count: int, op: str, /, *inputs: Any, **arguments: Any) -> list[gs.Variable]:
        """`add` for a node with several outputs, such as Split or TopK."""
        name = self.fresh_name(op.rpartition(".")[2])
        outputs = [gs.Variable(self.fresh_name(f"{name}_output_{index}")) for index in range(count)]
        node = gs.Node(op, name, outputs=outputs)
        self.rewrite(node, op, *inputs, **arguments)
        self.scope.nodes.append(node)
        self._added[id(node)] = node, self.scope
        return outputs

    def rewrite(self, node: gs.Node, op: str, /, *inputs: Any, **arguments: Any) -> None:
        """Turn `node` into an `op`, with arguments as for `add`. Its name and its outputs stay."""
        call = bind(op, self.opset, inputs, arguments, len(node.outputs), self)
        node.inputs = [self._as_tensor(value, f"{node.outputs[0].name}_{name}") for name, value in call.inputs]
        domain, _, node.op = op.rpartition(".")
        node.attrs = call.attributes
        if domain or not is_standard(node):
            node.domain = domain or None
        if subgraphs_of(node):
            vars(self).pop("_graphs", None)

    # Rewiring

    def replace_uses(self, old: gs.Tensor, new: gs.Tensor | Array) -> None:
        """Make all that reads or returns `old` use `new`, except the nodes that were added to compute `new`.

        An output of the model keeps its name and its declaration, so `new` must have the type and shape of `old`.
        """
        if new is old:
            return
        new = new if isinstance(new, gs.Tensor) else gs.Constant(self.fresh_name(f"{old.name}_value"), np.asarray(new))
        spared = self._added_upstream(new, old) if old.outputs else set()
        _redirect([node for node in old.outputs if id(node) not in spared], {id(old): new})
        list.__setitem__(old.outputs, slice(None), [node for node in old.outputs if id(node) in spared])
        for owner in self._graphs:
            if any(tensor is old for tensor in owner.outputs):
                result = self._own_result(new, owner)
                owner.outputs = [result if tensor is old else tensor for tensor in owner.outputs]
                if all(tensor.name != old.name for tensor in owner.inputs):
                    self._take_over(old, result)
                    # The cleanup after a step goes by names, so it would miss the renamed tensor.
                    if (source := writer(old)) is not None and not any(map(self.is_used, source.outputs)):
                        _remove(source)

    def replace_node(self, node: gs.Node, *results: gs.Tensor | Array | None) -> None:
        """Remove `node` in favour of one result for each of its outputs. Added tensors take over the outputs' names."""
        self.require_results(node, results)
        for old, new in itertools.zip_longest(list(node.outputs), results):
            if old is not None and old.name and new is not None:
                self.replace_uses(old, new)
                if isinstance(new, gs.Tensor) and origin_of(old) and self._can_rename(new, self.scope):
                    self._take_over(old, new)
        _remove(node)

    def require_results(self, node: gs.Node, results: Sequence[gs.Tensor | Array | None]) -> None:
        """Decline unless there is a result for each of the node's outputs that is used."""
        for old, new in itertools.zip_longest(node.outputs, results):
            if new is None and old is not None and self.is_used(old):
                raise Declined(f'its output "{old.name}" is used')

    def bypass(self, nodes: Iterable[gs.Node]) -> None:
        """Remove nodes that only pass their first input on. One that writes an output of its graph becomes Identity."""
        returned = {id(tensor) for owner in self._graphs for tensor in owner.outputs}
        removed = []
        for node in nodes:
            node.op, node.attrs = "Identity", {}
            while len(node.inputs) > 1:
                node.inputs.pop()
            if id(node.outputs[0]) not in returned:
                removed.append(node)
        replacements = {id(node.outputs[0]): node.inputs[0] for node in removed}
        for key in replacements:
            trail = [key]
            while id(replacements[trail[-1]]) in replacements:
                trail.append(id(replacements[trail[-1]]))
            replacements.update(dict.fromkeys(trail, replacements[trail[-1]]))
        _redirect([reader for node in removed for reader in node.outputs[0].outputs], replacements)
        gone = [tensor for node in self.graph.nodes for tensor in node.outputs if id(tensor) in replacements]
        self.report.renamed |= {tensor.name: replacements[id(tensor)].name for tensor in gone}
        for node in removed:
            list.clear(node.outputs[0].outputs)
            node.outputs.clear()

    def insert_before(
        self,
        old: gs.Variable,
        convert: Callable[[gs.Variable], gs.Tensor],
        *,
        name: str = "",
        dtype: Any = None,
        shape: Sequence[int | str | None] | None = None,
    ) -> gs.Variable:
        """Replace the model's input `old` by a new one, from which `convert` computes what `old` held.

        The new input, which is returned, has the position of `old`, and by default its name, type and shape.
        """
        position = _position(old, self.graph.inputs, "input")
        self._claim(name or old.name, old)
        shape = old.shape if shape is None else shape
        dtype = old.dtype if dtype is None else np.dtype(dtype)
        new = gs.Variable(name or old.name, dtype, None if shape is None else list(shape))
        with self.inside(self.graph):
            result = convert(new)
        self.graph.inputs[position] = new
        self.replace_uses(old, result)
        return new

    def insert_after(
        self, old: gs.Tensor, convert: Callable[[gs.Tensor], gs.Tensor | Mapping[str, gs.Tensor]], *, name: str = ""
    ) -> list[gs.Tensor]:
        """Replace the model's output `old` by what `convert` computes from it: a tensor, or several by their names.

        The new outputs, which are returned, have the position of `old`. A single one has its name by default.
        """
        position = _position(old, self.graph.outputs, "output")
        with self.inside(self.graph):
            results = convert(old)
        outputs = []
        for wanted, result in (results if isinstance(results, Mapping) else {name or old.name: results}).items():
            if result is not old or wanted != old.name:
                self._claim(wanted, None if any(tensor is old for tensor in self.graph.inputs) else old)
                result = self._own_result(result, self.graph)
                if wanted == old.name:
                    old.name = self.fresh_name(old.name)
                result.name = wanted
            outputs.append(result)
            self.graph.outputs.insert(position + len(outputs), result)
        del self.graph.outputs[position]
        return outputs

    # Matching

    def decline(self, node: gs.Node, reason: str | Declined) -> None:
        """Report that `node` stays as it is, and why."""
        self.report.declined.append(DeclinedNode(label(node), str(reason)))

    def rewrite_each(self, op: str, rule: Callable[["Editor", gs.Node], None], only: Sequence[str] = ()) -> Report:
        """Call `rule` on each `op` node, inside the graph that holds it, and report what came of it.

        A rule may decline until it changes an existing node. `only` names the nodes (an unnamed one goes by its
        output), and each of those must be rewritten.
        """
        found = self.nodes(op)
        if only:
            known, wanted = dict.fromkeys(handle(node) for _, node in found), set(only)
            require_known(f"{op} node", only, known)
            found = [(owner, node) for owner, node in found if handle(node) in wanted]
        for owner, node in found:
            if not node.outputs:  # the rule removed it along with an earlier one
                continue
            name = label(node)
            try:
                with self.inside(owner):
                    rule(self, node)
            except Declined as reason:
                if only:
                    raise Declined(DeclinedNode(name, str(reason))) from None
                self.decline(node, reason)
            else:
                self.report.changed.append(f"rewrote {name}")
        return self.report

    @cached_property
    def _graphs(self) -> list[gs.Graph]:
        return list(all_graphs(self.graph))

    @cached_property
    def _names(self) -> set[str]:
        names = {node.name for owner in self._graphs for node in owner.nodes}
        return names | {tensor.name for owner in self._graphs for tensor in _tensors_in(owner)}

    def _as_tensor(self, value: Any, name: str) -> gs.Tensor:
        if value is None:
            return gs.Variable.empty()
        if isinstance(value, CastLike):
            return self.add("CastLike", value.values, value.like)
        return value if isinstance(value, gs.Tensor) else gs.Constant(name, value)

    def _claim(self, name: str, replaced: gs.Tensor | None) -> None:
        """Reserve `name` for an input or output of the model. An inner tensor that has it gets another."""
        if any(tensor.name == name and tensor is not replaced for tensor in (*self.graph.inputs, *self.graph.outputs)):
            raise BuildError(f'the model already has an input or output "{name}"', fix="choose another name")
        self._names.add(name)
        for owner in self._graphs:
            for tensor in _tensors_in(owner):
                if tensor.name == name and tensor is not replaced:
                    tensor.name = self.fresh_name(name)

    def _added_upstream(self, tensor: gs.Tensor, stop: gs.Tensor) -> set[int]:
        """The identities of the tensor's node, and of the added nodes that lead to it."""

        def added_writers(node: gs.Node) -> list[gs.Node]:
            return [writer(read) for read in reads(node) if read is not stop and id(writer(read)) in self._added]

        found = reachable(tensor.inputs, added_writers)
        subgraphs = (graph for node in found.values() for graph in node.subgraphs(recursive=True))
        return {*found, *(id(inner) for graph in subgraphs for inner in graph.nodes)}

    def _can_rename(self, tensor: gs.Tensor, owner: gs.Graph) -> bool:
        """Whether the tensor was added to `owner`, and has not yet taken a name that others know."""
        _, home = self._added.get(id(writer(tensor)), (None, None))
        return home is owner and not origin_of(tensor) and all(tensor is not output for output in owner.outputs)

    def _own_result(self, tensor: gs.Tensor, owner: gs.Graph) -> gs.Tensor:
        """The tensor if `owner` can return it under any name, and else a copy."""
        if self._can_rename(tensor, owner):
            return tensor
        with self.inside(owner):
            return self.add("Identity", tensor)

    def _take_over(self, old: gs.Tensor, new: gs.Tensor) -> None:
        """Give `new` the name and the declaration of `old`."""
        new.name, old.name = old.name, self.fresh_name(old.name)
        new.dtype, new.shape = old.dtype, None if old.shape is None else list(old.shape)
        if isinstance(old, gs.Variable) and origin_of(old):
            new.type, new.origin = old.type, vars(old).pop("origin")


def _position(tensor: gs.Tensor, tensors: list[gs.Tensor], kind: str) -> int:
    names = [each.name for each in tensors]
    require_known(kind, [tensor.name], names)
    return names.index(tensor.name)


def _tensors_in(graph: gs.Graph) -> Iterator[gs.Tensor]:
    yield from (*graph.inputs, *graph.outputs, *unread_in(graph))
    for node in graph.nodes:
        yield from (*node.inputs, *node.outputs)


def _redirect(readers: list[gs.Node], replacements: Mapping[int, gs.Tensor]) -> None:
    """Change the readers' inputs, by identity. The caller updates the old tensors' lists of readers.

    Assigning to `Node.inputs` would search those lists each time, which is quadratic for a tensor with many readers.
    """
    for reader in {id(reader): reader for reader in readers}.values():
        for index, tensor in enumerate(reader.inputs):
            if id(tensor) in replacements:
                list.__setitem__(reader.inputs, index, replacements[id(tensor)])
                list.append(replacements[id(tensor)].outputs, reader)


def _remove(node: gs.Node) -> None:
    """A node without outputs is left out on export."""
    node.inputs.clear()
    node.outputs.clear()
