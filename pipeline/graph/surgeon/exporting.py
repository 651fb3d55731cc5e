"""From an edited `gs.Graph` to a model: the imported protos are copied, and only what the step changed is changed."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import onnx
import onnx_graphsurgeon as gs

from pipeline.errors import BuildError
from pipeline.graph.fields import replace_all
from pipeline.graph.initializers import OVERRIDABLE_FROM_IR
from pipeline.graph.operators import schema
from pipeline.graph.surgeon.attributes import is_untouched, write_attribute
from pipeline.graph.surgeon.declarations import declare
from pipeline.graph.surgeon.lookup import label
from pipeline.graph.surgeon.origins import origin_of
from pipeline.graph.surgeon.scopes import Scope, lay_out
from pipeline.graph.surgeon.values import export_constant, is_sparse, named_part
from pipeline.onnx_io import walk

_FIRST_IR_WITH_FUNCTIONS = 8
_GRAPH_LISTS = ("node", "initializer", "sparse_initializer", "input", "output", "value_info", "quantization_annotation")
_FUNCTION_LISTS = ("node", "value_info", "attribute", "attribute_proto")


def export_model(graph: gs.Graph, source: onnx.ModelProto) -> tuple[onnx.ModelProto, dict[str, str]]:
    """The edited model, and the new name of each tensor that was renamed."""
    model = onnx.ModelProto()
    _start_from(source, model, ("graph", "functions"))
    _assign(model, producer_name=graph.producer_name, producer_version=graph.producer_version)
    _assign(model, ir_version=graph.ir_version or source.ir_version)
    lists_weights = model.ir_version < OVERRIDABLE_FROM_IR
    functions = list({id(function): function for function in graph.functions}.values())
    if len(functions) > len(source.functions):
        model.ir_version = max(model.ir_version, _FIRST_IR_WITH_FUNCTIONS)
    # An old IR's list of initializers would make them all overridable in a newer one.
    unlists_weights = source.ir_version < OVERRIDABLE_FROM_IR <= model.ir_version
    lists_weights &= not unlists_weights
    roots = [lay_out(graph, hoist_constants=lists_weights), *map(lay_out, functions)]
    writer = _Writer(graph.opset, lists_weights, unlists_weights)
    writer.graph(roots[0], model.graph)
    for root in roots[1:]:
        writer.function(root, model.functions.add())
    _write_opsets(roots, model)
    return model, _renamed(roots)


def export_alone(graph: gs.Graph) -> tuple[onnx.ModelProto, dict[str, str]]:
    """`export_model` for a working copy, which has none of the source model's metadata."""
    ir_version = graph.ir_version or _FIRST_IR_WITH_FUNCTIONS
    return export_model(graph, onnx.ModelProto(ir_version=ir_version, opset_import=graph.import_domains))


class _Writer:
    def __init__(self, opset: int, lists_weights: bool, unlists_weights: bool) -> None:
        self._opset = opset
        self._lists_weights = lists_weights
        self._unlists_weights = unlists_weights

    def graph(self, scope: Scope, target: onnx.GraphProto) -> None:
        source = _source(scope, onnx.GraphProto)
        _start_from(source, target, _GRAPH_LISTS)
        _assign(target, name=scope.graph.name, doc_string=scope.graph.doc_string)
        self._nodes(scope, scope.nodes, target)
        known = [
            scope.tensor_once_named(named_part(item).name) for item in (*source.initializer, *source.sparse_initializer)
        ]
        own = set(map(id, scope.constants))
        weights = {id(tensor): tensor for tensor in known + scope.constants if id(tensor) in own}
        for weight in weights.values():
            export_constant(weight, (target.sparse_initializer if is_sparse(weight) else target.initializer).add())
        inputs = self._inputs(scope, source, weights)
        for tensors, entries, written in (
            (inputs, source.input, target.input),
            (scope.graph.outputs, source.output, target.output),
        ):
            by_tensor = {id(scope.tensor_once_named(entry.name)): entry for entry in entries}
            by_name = {entry.name: entry for entry in entries if scope.tensor_once_named(entry.name) is None}
            for tensor in tensors:
                declare(tensor, written.add(), by_tensor.get(id(tensor)) or by_name.get(tensor.name))
        _write_value_info(scope, source, target, [*inputs, *scope.graph.outputs])
        _write_annotations(scope, source, target)

    def function(self, scope: Scope, target: onnx.FunctionProto) -> None:
        function, source = scope.graph, _source(scope, onnx.FunctionProto)
        _start_from(source, target, _FUNCTION_LISTS)
        _assign(target, name=function.name, domain=function.domain, doc_string=function.doc_string)
        target.input[:] = [tensor.name for tensor in function.inputs]
        target.output[:] = [tensor.name for tensor in function.outputs]
        # A function has no initializers.
        constants = [gs.Node("Constant", attrs={"value": c}, outputs=[gs.Variable(c.name)]) for c in scope.constants]
        self._nodes(scope, constants + scope.nodes, target)
        target.attribute[:] = [name for name, default in function.attrs.items() if default is None]
        originals = {attribute.name: attribute for attribute in source.attribute_proto}
        for name, default in function.attrs.items():
            if default is not None:
                attribute = target.attribute_proto.add()
                attribute.CopyFrom(originals.get(name) or onnx.AttributeProto(name=name))
                write_attribute(attribute, default, attribute.type, lambda graph, to: self.graph(lay_out(graph), to))
        _write_value_info(scope, source, target, [])

    def _inputs(self, scope: Scope, source: onnx.GraphProto, weights: Mapping[int, gs.Constant]) -> list[gs.Tensor]:
        """`Graph.inputs`, with the initializers that were listed as inputs back in their places."""
        shown = set(map(id, scope.graph.inputs))
        pending = iter(scope.graph.inputs)
        inputs = []
        for entry in source.input:
            tensor = scope.tensor_once_named(entry.name)
            if not scope.origin or scope.origin.tensors[entry.name].stored is None or id(tensor) in shown:
                inputs.append(next(pending, None))
            elif id(tensor) in weights and not self._unlists_weights:
                inputs.append(tensor)
        inputs = [tensor for tensor in inputs if tensor is not None] + list(pending)
        if self._lists_weights:
            listed = set(map(id, inputs))
            stored = {named_part(item).name for item in source.initializer}
            inputs += [weight for key, weight in weights.items() if key not in listed and weight.name not in stored]
        return inputs

    def _nodes(self, scope: Scope, nodes: list[gs.Node], body: onnx.GraphProto | onnx.FunctionProto) -> None:
        for node in nodes:
            target, origin = body.node.add(), origin_of(node)
            if origin:
                target.CopyFrom(origin.proto)
            inputs, outputs = [tensor.name for tensor in node.inputs], [tensor.name for tensor in node.outputs]
            if not origin or inputs != origin.inputs:
                target.input[:] = inputs
            if not origin or outputs != origin.outputs:
                target.output[:] = outputs
            if target.op_type != node.op or target.domain != (node.domain or ""):
                target.ClearField("overload")
                _assign(target, op_type=node.op, domain=node.domain)
            if target.name != node.name:
                _assign(target, name=node.name)
            before = origin.attributes if origin else {}
            if node.attrs or before:
                self._attributes(scope, node, before, target)

    def _attributes(self, scope: Scope, node: gs.Node, before: Mapping[str, Any], target: onnx.NodeProto) -> None:
        changed = [
            name for name, value in node.attrs.items() if name not in before or not is_untouched(value, before[name])
        ]
        if not changed and len(node.attrs) == len(before):
            return
        for index in reversed(range(len(target.attribute))):
            if target.attribute[index].name not in node.attrs:
                del target.attribute[index]
        present = {attribute.name: attribute for attribute in target.attribute}
        expected = _attribute_types(target.op_type, target.domain, self._opset)
        for name in changed:
            attribute = present.get(name) or target.attribute.add(name=name)
            try:
                write_attribute(
                    attribute,
                    node.attrs[name],
                    expected.get(name, attribute.type),
                    lambda graph, to: self.graph(scope.children[id(graph)], to),
                )
            except BuildError as error:
                error.details.append(f"of {label(node)}")
                raise


@cache
def _attribute_types(op_type: str, domain: str, opset: int) -> dict[str, int]:
    known = schema(op_type, domain, opset)
    attributes: Mapping[str, Any] = known.attributes if known else {}
    return {name: int(attribute.type) for name, attribute in attributes.items()}


def _write_value_info(scope: Scope, source: Any, target: Any, interface: list[gs.Tensor]) -> None:
    declared = set(map(id, interface))
    names = {tensor.name for tensor in scope.variables + scope.constants} if source.value_info else set()
    for entry in source.value_info:
        if (tensor := scope.tensor_once_named(entry.name)) is not None:
            written = target.value_info.add()
            declare(tensor, written, entry)
            declared.add(id(tensor))
            if tensor.dtype is None and written.type != entry.type:
                del target.value_info[-1]
        elif scope.origin and entry.name not in scope.origin.tensors and entry.name not in names:
            target.value_info.append(entry)  # a stray entry of the source, which describes no tensor
    for tensor in scope.variables:
        if tensor.dtype is not None and id(tensor) not in declared:
            declare(tensor, target.value_info.add())


def _write_annotations(scope: Scope, source: onnx.GraphProto, target: onnx.GraphProto) -> None:
    def present_name(name: str) -> str:
        tensor = scope.tensor_once_named(name)
        return name if tensor is None else str(tensor.name)

    for annotation in source.quantization_annotation:
        name = annotation.tensor_name
        if scope.origin and name in scope.origin.tensors and scope.tensor_once_named(name) is None:
            continue
        target.quantization_annotation.append(annotation)
        written = target.quantization_annotation[-1]
        _assign(written, tensor_name=present_name(name))
        for parameter in written.quant_parameter_tensor_names:
            _assign(parameter, value=present_name(parameter.value))


def _renamed(roots: list[Scope]) -> dict[str, str]:
    """Old tensor name to new. Where several graphs use one name, the outermost graph's tensor counts."""
    main = roots[0].graph
    names: dict[str, str] = {}
    for scope in (scope for root in roots for scope in root.nested()):
        for origin, tensor in scope.current.items():
            names.setdefault(origin.name, tensor.name)
    # Where a new tensor took over an input's or output's name, callers go on using that name.
    interface = {tensor.name for tensor in (*main.inputs, *main.outputs)}
    return {old: new for old, new in names.items() if old != new and (old not in interface or new in interface)}


def _source(scope: Scope, kind: Any) -> Any:
    return scope.origin.proto if scope.origin and isinstance(scope.origin.proto, kind) else kind()


def _start_from(source: Any, target: Any, rewritten: tuple[str, ...]) -> None:
    target.CopyFrom(source)
    for name in rewritten:
        target.ClearField(name)


def _assign(target: Any, **values: Any) -> None:
    """Set only the fields that differ, since a field set to its default takes bytes that an absent one does not."""
    for name, value in values.items():
        if getattr(target, name) != (value or type(getattr(target, name))()):
            setattr(target, name, value) if value else target.ClearField(name)


def _write_opsets(roots: list[Scope], model: onnx.ModelProto) -> None:
    """Set the opset imports. `roots` are the main graph's scope, then those of the model's functions."""
    main, *functions = roots
    before = walk.opset(model)
    versions = {walk.plain_domain(entry.domain): entry.version for entry in model.opset_import}
    for function in functions:
        versions = {
            walk.plain_domain(entry.domain): entry.version for entry in function.graph.import_domains or ()
        } | versions
    new_domains = {walk.plain_domain(function.graph.domain) for function in functions if not function.origin}
    _write_imports(main, model, _chosen_opset(main), {"": main.graph.opset} | versions, new_domains)
    versions |= {walk.plain_domain(entry.domain): entry.version for entry in model.opset_import}
    after = walk.opset(model)
    for function, proto in zip(functions, model.functions, strict=True):
        # The checker wants each operator to have one version throughout a model.
        follows = after != before and function.graph.opset == before
        _write_imports(function, proto, _chosen_opset(function) or (after if follows else 0), versions, set())


def _chosen_opset(root: Scope) -> int:
    """The version that the step assigned to `opset`, or 0."""
    initial = root.origin.opset if root.origin else root.graph.DEFAULT_OPSET
    return 0 if root.graph.opset == initial else int(root.graph.opset)


def _write_imports(
    root: Scope, target: onnx.ModelProto | onnx.FunctionProto, opset: int, versions: Mapping[str, int], extra: set[str]
) -> None:
    # gs.export_onnx adds domains to the graph's list in hash order.
    known = {entry.domain: index for index, entry in enumerate(target.opset_import)}
    entries = sorted(root.graph.import_domains or (), key=lambda e: (known.get(e.domain, len(known)), e.domain))
    replace_all(target.opset_import, entries)
    domains = {node.domain for scope in root.nested() for node in scope.nodes}
    needed = set(map(walk.plain_domain, domains)) | extra
    if opset or (root.constants and isinstance(target, onnx.FunctionProto)):
        needed.add("")
    for domain in sorted(needed - {walk.plain_domain(entry.domain) for entry in target.opset_import}):
        target.opset_import.add(domain=domain, version=versions.get(domain, 1))
    for entry in target.opset_import:
        if opset and not walk.plain_domain(entry.domain):
            entry.version = opset
