"""Applying the rules: which nodes to rewrite, and with which rule, so that the backend takes what comes of it."""

from collections.abc import Collection, Sequence

import onnx
import onnx.inliner
import onnx_graphsurgeon as gs

from pipeline.api import Report
from pipeline.errors import BuildError, Declined
from pipeline.graph.dataflow import reachable
from pipeline.graph.elements import onnx_type
from pipeline.graph.inference import INFERENCE_ERRORS
from pipeline.graph.surgeon.arguments import OpsetTooOld
from pipeline.graph.surgeon.exporting import export_alone
from pipeline.graph.surgeon.lookup import constant_value, is_op, label, operator_of, writer
from pipeline.graph.surgeon.lowering import ANY_OPERATOR, LoweringSettings, NotApplicable, Rewriter, Rule, Value
from pipeline.graph.surgeon.toolkit import raise_opset, reload
from pipeline.graph.surgeon.traversal import all_graphs, reads, sorted_nodes
from pipeline.util.text import counted

_MOST_ROUNDS = 32
_LONGEST_CHAIN = 6
_READS_THROUGH_CASTS = ("Cast", "Gather", "GatherElements", "ScatterElements")
"""These have rules that leave the Cast ahead of them unread."""


class Lowering:
    """Works in rounds, because a rewrite can make shapes known, or leave a refused node unread."""

    def __init__(
        self, graph: gs.Graph, rules: Sequence[Rule], settings: LoweringSettings, ops: Collection[str]
    ) -> None:
        self.rewritten = 0
        self._graph, self._rules, self._settings, self._ops = graph, rules, settings, ops
        self._edit = Rewriter(graph)
        self._reasons: dict[str, Declined] = {}
        self._settled: dict[int, gs.Node] = {}
        """The nodes that rules wrote. Where a rule keeps its operator, `ops` must not lead to them again."""
        self._folded = False

    def run(self) -> Report:
        if not self._wanted():
            return self._edit.report
        self._inline_functions()
        self._remove_unread()
        for _ in range(_MOST_ROUNDS):
            if not (wanted := self._wanted()):
                return self._edit.report
            if not (self._rewrite(wanted) or self._raise_opset() or self._fold(wanted)):
                break
            self._graph.cleanup()
            self._edit.refresh()
        for node in self._wanted():
            self._edit.decline(node, self._reasons.get(label(node), "no rule applies"))
        return self._edit.report

    def _wanted(self) -> list[gs.Node]:
        nodes = [node for owner in all_graphs(self._graph) for node in owner.nodes if node.outputs]
        if self._ops:
            return [node for node in nodes if operator_of(node) in self._ops and id(node) not in self._settled]
        refused = self._settings.refused_nodes(export_alone(self._graph)[0])
        # The backend sees a function's nodes inlined, under other names.
        return nodes if refused and self._graph.functions else [node for node in nodes if label(node) in refused]

    def _rewrite(self, wanted: list[gs.Node]) -> bool:
        """One round. Subgraphs come first, since a rule may move their nodes outwards."""
        edit, before, chosen = self._edit, self.rewritten, set(map(id, wanted))
        self._reasons = {}
        for owner in reversed(list(all_graphs(self._graph))):
            for node in sorted_nodes([node for node in owner.nodes if node.outputs]):
                if id(node) in edit.narrowings or not (id(node) in chosen or self._frees_a_cast(node, chosen)):
                    continue
                name = label(node)
                try:
                    with edit.inside(owner):
                        rule, results = self._expand(node, ())
                        edit.replace_node(node, *results)
                except Declined as reason:
                    self._reasons[name] = reason
                else:
                    self.rewritten += 1
                    edit.report.changed.append(f"rewrote {name} by the rule {rule.name}")
        return self.rewritten > before

    def _frees_a_cast(self, node: gs.Node, chosen: set[int]) -> bool:
        """Whether the node reads a Cast that had better go, and which will once its readers are rewritten."""
        casts = [] if self._ops else [id(source) for source in map(writer, node.inputs) if is_op(source, "Cast")]
        if id(node) in self._settled and not is_op(node, "Cast"):
            return False
        return any(
            cast in self._edit.narrowings or (cast in chosen and is_op(node, *_READS_THROUGH_CASTS)) for cast in casts
        )

    def _expand(self, node: gs.Node, chain: tuple[Rule, ...]) -> tuple[Rule, list[Value]]:
        """The first rule whose nodes the backend takes, with its results. `chain` holds the rules that led here."""
        reasons: list[Declined] = []
        for rule in self._rules_for(node):
            # One operator's body may call another that has a body.
            if (rule in chain and ANY_OPERATOR not in rule.operators) or len(chain) >= _LONGEST_CHAIN:
                continue
            try:
                with self._edit.inside(self._edit.scope):
                    return rule, self._apply(rule, node, chain)
            except NotApplicable:
                continue
            except Declined as reason:
                reasons.append(reason)
        if late := [reason for reason in reasons if isinstance(reason, OpsetTooOld)]:
            raise late[0]
        raise Declined("; ".join(dict.fromkeys(map(str, reasons))) or f"there is no rule for {operator_of(node)}")

    def _rules_for(self, node: gs.Node) -> list[Rule]:
        return [rule for rule in self._rules if {operator_of(node), ANY_OPERATOR}.intersection(rule.operators)]

    def _apply(self, rule: Rule, node: gs.Node, chain: tuple[Rule, ...]) -> list[Value]:
        edit, count = self._edit, len(self._edit.scope.nodes)
        returned = rule.function(edit, node)
        results = list(returned) if isinstance(returned, list | tuple) else [returned]
        results = results[: len(node.outputs)]
        edit.require_results(node, results)
        added = [new for new in edit.scope.nodes[count:] if new.outputs and id(new) not in edit.copies]
        refused = self._refused_among([new for new in added if not self._is_passing(new, node)], results)
        for new in added:
            is_listed = operator_of(new) in self._ops and not self._is_kept(new, rule)
            if not is_listed and label(new) not in refused:
                continue
            try:
                _, replacements = self._expand(new, (*chain, rule))
            except OpsetTooOld:
                raise
            except Declined:
                why = "which is in ops" if is_listed else "which the backend does not take"
                raise Declined(f"{rule.name} needs {new.op}, {why}") from None
            replaced = {id(old): value for old, value in zip(new.outputs, replacements, strict=False)}
            results = [replaced.get(id(result), result) for result in results]
            edit.replace_node(new, *replacements)
        self._settled |= {id(new): new for new in added}
        return results

    def _is_passing(self, new: gs.Node, node: gs.Node) -> bool:
        """Whether it narrows to 16 or 32 bits only for the node's readers, which are lowered in their turn."""
        is_wide = id(new) in self._edit.narrowings and self._edit.type_of(new.outputs[0]).itemsize > 1
        return is_wide and all(tensor.outputs for tensor in node.outputs if tensor.name)

    def _is_kept(self, node: gs.Node, author: Rule) -> bool:
        """Whether naming the node's operator in `ops` asks only for its usual form, which is what rules write."""
        if author.keeps_operator and ANY_OPERATOR in author.operators:
            return True
        return any(rule.keeps_operator and operator_of(node) in rule.operators for rule in self._rules)

    def _refused_among(self, nodes: list[gs.Node], results: list[Value]) -> set[str]:
        """Show the backend a model of these nodes alone, with the constants that they read."""
        if not nodes:
            return set()
        shown, inputs = {id(node): node for node in nodes}, {}
        pending = [tensor for node in nodes for tensor in node.inputs]
        while pending:
            tensor = pending.pop()
            source = writer(tensor)
            if not tensor.name or id(source) in shown or isinstance(tensor, gs.Constant):
                continue
            if source is not None and constant_value(tensor) is not None:
                shown[id(source)] = source
                pending += source.inputs
            else:
                inputs[tensor.name] = tensor
        outputs = {id(each): each for each in results if isinstance(each, gs.Tensor) and id(writer(each)) in shown}
        part = gs.Graph([*shown.values()], [*inputs.values()], [*outputs.values()], opset=self._edit.opset)
        model, _ = export_alone(part)
        for value in model.graph.input:
            if (dtype := self._edit.dtype(inputs[value.name])) is not None:
                shape = self._edit.shape(inputs[value.name])
                value.type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx_type(dtype), shape))
        return self._settings.refused_nodes(model)

    def _raise_opset(self) -> bool:
        late = {name: reason.needed for name, reason in self._reasons.items() if isinstance(reason, OpsetTooOld)}
        if not late:
            return False
        name = min(late, key=late.__getitem__)
        if late[name] > (self._settings.highest_opset or late[name]):
            return False
        try:
            raise_opset(self._edit, late[name], name)
        except BuildError as error:
            self._reasons[name] = Declined(f"{self._reasons[name]}, and {error.what}")
            return False
        return True

    def _fold(self, wanted: list[gs.Node]) -> bool:
        """Fold what is constant among the nodes that stayed, and ahead of them. It is done once."""
        if self._folded:
            return False
        self._folded = True
        ahead = reachable(wanted, lambda node: [source for tensor in reads(node) for source in tensor.inputs])
        before = self._count_nodes()
        self._graph.fold_constants(should_exclude_node=lambda node: id(node) not in ahead, size_threshold=1 << 26)
        self._graph.cleanup()
        if count := before - self._count_nodes():
            self._edit.report.changed.append(f"folded {counted(count, 'node')} of constants and fixed shapes")
        return bool(count)

    def _inline_functions(self) -> None:
        if count := len(self._graph.functions):
            model, renamed = export_alone(self._graph)
            try:
                reload(self._edit, onnx.inliner.inline_local_functions(model), renamed)
            except INFERENCE_ERRORS as error:
                raise Declined(f"ONNX cannot inline the model's functions: {error}") from None
            if self._graph.functions:
                raise Declined(f'ONNX cannot inline the function "{self._graph.functions[0].name}"')
            self._edit.report.changed.append(f"inlined {counted(count, 'function')}")

    def _remove_unread(self) -> None:
        before = self._count_nodes()
        self._graph.cleanup()
        if count := before - self._count_nodes():
            self._edit.report.changed.append(f"removed {counted(count, 'node')} that nothing reads")

    def _count_nodes(self) -> int:
        return sum(bool(node.outputs) for owner in all_graphs(self._graph) for node in owner.nodes)
