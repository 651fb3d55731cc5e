from collections import Counter
from collections.abc import Mapping

import onnx

from pipeline.api import Effects, Report, step
from pipeline.errors import BuildError, require_known
from pipeline.graph.dataflow import defined
from pipeline.graph.names import rename_mentions
from pipeline.graph.value_info import drop_records
from pipeline.onnx_io import walk
from pipeline.util.text import quoted


@step(weights=False, cleanup=False)
def rename(model: onnx.ModelProto, *, names: Mapping[str, str]) -> Report:
    """Rename inputs, outputs or inner tensors.

    `names` maps each old name to its new one. All change at once, so two names can be swapped. Subgraphs that read a
    renamed tensor follow it, and a subgraph's own tensors can be renamed too. A new name that another tensor keeps is
    an error. Nodes keep their names.
    """
    graphs = walk.graphs(model.graph)
    existing: dict[str, None] = {}
    for graph in graphs:
        existing.update(defined(graph))
    require_known("tensor", names, existing)
    moves = {old: new for old, new in sorted(names.items()) if old != new}
    _refuse_collisions(moves, existing)

    unused = {new for new in moves.values() if new not in existing}
    for graph in graphs:
        drop_records(graph, unused)
        rename_mentions(graph, moves)
    changed = [f'"{old}" is now "{new}"' for old, new in moves.items()]
    return Report(changed=changed, renamed=moves, effects=Effects(trades_names=bool(moves)))


def _refuse_collisions(moves: Mapping[str, str], existing: Mapping[str, None]) -> None:
    claims = Counter(moves.values())
    for old, new in moves.items():
        if not new:
            raise BuildError(f'the new name of "{old}" is empty', fix="give it a name")
        if claims[new] > 1:
            rivals = [other for other in moves if moves[other] == new]
            raise BuildError(f'{quoted(rivals, " and ")} cannot share the name "{new}"', fix="give each its own name")
        if new in existing and new not in moves:
            raise BuildError(
                f'cannot rename "{old}" to "{new}": another tensor has that name',
                fix=f'choose another name, or rename "{new}" in the same step',
            )
