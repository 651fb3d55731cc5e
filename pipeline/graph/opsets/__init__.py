"""Moving a model to another version of the standard operator set, one node and one version at a time.

ONNX's converter sees only single nodes. Given a whole model it skips the functions, drops metadata, cannot see a
constant from inside a subgraph, and does not say which node it stumbled over.
"""

from collections import ChainMap
from collections.abc import Iterator

import onnx
from onnx import helper

from pipeline.errors import BuildError, Declined, NoEqual
from pipeline.graph import declared, inference, operators, value_info
from pipeline.graph.fields import replace_all
from pipeline.graph.initializers import raise_ir_version
from pipeline.graph.names import FreshNames
from pipeline.graph.opsets.converter import Converter
from pipeline.graph.opsets.rules import rule_for
from pipeline.graph.opsets.version_change import Scope, VersionChange
from pipeline.onnx_io import walk
from pipeline.util.text import some_quoted

_MOST_LINES_SHOWN = 4


def convert_opset(model: onnx.ModelProto, version: int) -> tuple[int, list[str]]:
    """Returns how many nodes were rewritten, and warnings. Raises `BuildError` if a node has no equivalent."""
    newest = onnx.defs.onnx_opset_version()
    if not 1 <= version <= newest:
        raise BuildError(f"there is no opset {version}", fix=f"give a version from 1 to {newest}")
    owners: list[onnx.ModelProto | onnx.FunctionProto] = [model, *model.functions]
    if all(walk.opset(owner) in (0, version) for owner in owners):
        return 0, []
    was_valid = not _type_errors(model)
    conversion = _Conversion(model.ir_version, version)
    warnings = [] if was_valid else correct_ranks(model)
    inferred = inference.infer_shapes(model, ignore="sizes", data_prop=True)
    for owner, root, typed in zip(owners, walk.roots(model), walk.roots(inferred), strict=True):
        if start := walk.opset(owner):
            scope = Scope(FreshNames(walk.graph_view(root)), ChainMap(), ChainMap())
            conversion.body(root, typed, scope, start)
        for entry in owner.opset_import:
            if entry.domain in walk.STANDARD_DOMAINS:
                entry.version = version
    raise_ir_version(model, helper.find_min_ir_version_for([helper.make_opsetid("", version)], True))
    if was_valid and (errors := _type_errors(model)):
        raise BuildError(
            f"the model's types or shapes are not valid in opset {version}",
            details=errors,
            fix="choose another version",
        )
    return conversion.rewritten, warnings


class _Conversion:
    def __init__(self, ir_version: int, target: int) -> None:
        self.rewritten = 0
        self._ir_version, self._target = ir_version, target
        self._converter = Converter()

    def body(self, body: walk.Body, typed: walk.Body, outer: Scope, start: int) -> None:
        """`typed` is the same body with its types inferred."""
        constants = operators.constants(body, self._ir_version)
        types = dict.fromkeys(constants, onnx.TypeProto()) | value_info.recorded_types(walk.graph_view(typed))
        scope = outer.enter(constants, types)
        nodes: list[onnx.NodeProto] = []
        changed = False
        for node, typed_node in zip(body.node, typed.node, strict=True):
            if node.attribute:
                for graph, typed_graph in zip(walk.subgraphs(node), walk.subgraphs(typed_node), strict=True):
                    self.body(graph, typed_graph, scope, start)
            replacement = list(self._node(node, scope, start, node))
            if len(replacement) != 1 or replacement[0] is not node:
                self.rewritten += 1
                changed = True
            nodes += replacement
        if changed:
            replace_all(body.node, nodes)

    def _node(self, node: onnx.NodeProto, scope: Scope, at: int, origin: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
        """The nodes of the target opset that replace `node`, which is of opset `at`. Errors name `origin`."""
        change = VersionChange.first(node, origin.op_type, scope, at, self._target)
        if change is None:
            yield node
            return
        try:
            if change.new is None:
                raise Declined(f"{node.op_type} exists only from opset {change.start} on")
            (rule_for(change) or self._converter.convert)(change)
        except Declined as reason:
            error = NoEqual(
                f"{walk.label(origin)} cannot go from opset {change.start} to {change.end}: {reason}",
                fix=f"ask for version {change.start} instead, or export the model again at opset {self._target}",
            )
            error.operator = origin.op_type
            raise error from None
        for each in change.builder.nodes or [node]:
            yield from self._node(each, scope, change.end, origin)


def correct_ranks(model: onnx.ModelProto) -> list[str]:
    """Correct the declared ranks that inference contradicts, since many conversions use them. Returns warnings."""
    bare = inference.infer_shapes(model, ignore="shapes")
    corrected = []
    for graph, inferred in zip(walk.graphs(model.graph), walk.graphs(bare.graph), strict=True):
        found = value_info.recorded_types(inferred)
        for value in (*graph.value_info, *graph.output):
            stated, real = declared.shape(value.type), declared.shape(found[value.name])
            if stated is not None and real is not None and len(stated) != len(real):
                declared.set_shape(value.type, [None] * len(real))
                corrected.append(value.name)
    return [f"the ranks recorded for {some_quoted(corrected)} were false, and are corrected"] if corrected else []


def _type_errors(model: onnx.ModelProto) -> list[str]:
    return inference.strict_error(model).splitlines()[:_MOST_LINES_SHOWN]
