"""The types and shapes of a skeleton's tensors, worked out from its inputs and not from what it declares.

Real exports record shapes that were true only of the input that they were traced with. So a recorded shape counts only
where inference finds nothing, and only while no record contradicts inference.
"""

from collections.abc import Iterable, Mapping
from copy import deepcopy

import onnx

from pipeline.graph import dataflow, declared, records
from pipeline.graph.initializers import withhold_defaults
from pipeline.graph.refinement import Refinement
from pipeline.onnx_io import walk

_UNNAMED = "\x01"
"""Starts the symbol that an unnamed axis of an input bears during inference."""


def infer_types(
    model: onnx.ModelProto, tensors: Iterable[str], in_passing: Iterable[str] = ()
) -> dict[str, onnx.TypeProto]:
    """The best type that can be found for each of these tensors of the main graph. It may be empty or lack a rank.

    The result also has what turned up for the tensors `in_passing`, on which no more work is spent.
    """
    tensors = list(tensors)
    wanted = dict.fromkeys([*tensors, *in_passing])
    bare = _without_recorded_shapes(model)
    symbols = {
        axis.dim_param for value in (*bare.graph.input, *bare.graph.value_info) for axis in declared.axes(value.type)
    }
    bare = records.with_inferred(bare, data_prop=True)
    types = records.recorded_types(bare.graph, only=wanted)
    for found in types.values():
        declared.forget_symbols(found, symbols)
    if vague := [name for name in tensors if name not in types or not declared.is_complete(types[name])]:
        types = _refined(bare, model.graph, vague, symbols)

    results = {name: types.get(name, onnx.TypeProto()) for name in wanted}
    for found in results.values():
        for axis in declared.axes(found):
            if axis.dim_param.startswith(_UNNAMED):
                declared.set_axis(axis, None)
    return results


def _refined(
    inferred: onnx.ModelProto, original: onnx.GraphProto, vague: list[str], symbols: set[str]
) -> dict[str, onnx.TypeProto]:
    main = inferred.graph
    for graph in walk.graphs(main):
        for value in (*graph.value_info, *graph.output):
            declared.forget_symbols(value.type, symbols)
    types = records.recorded_types(main)
    Refinement(inferred, main, types).sweep(dataflow.upstream(main, vague), _credible_hints(original, types))
    return types


def _without_recorded_shapes(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy that declares only its inputs and the results of operators that ONNX does not know."""
    bare = deepcopy(model)
    main = bare.graph
    opaque = records.opaque_outputs(model, main)
    hints = records.hints(model.graph) if opaque else {}
    del main.value_info[:], main.output[:]
    withhold_defaults(bare, but=(value.name for value in main.input if not declared.has_rank(value.type)))
    for name in sorted(opaque & hints.keys()):
        main.value_info.add(name=name, type=hints[name])
    for index, value in enumerate(main.input):
        for position, axis in enumerate(declared.axes(value.type)):
            if not axis.dim_param and not declared.is_fixed(axis):
                axis.dim_param = f"{_UNNAMED}{index}.{position}"
    for graph in walk.graphs(main)[1:]:
        records.drop_inferable(model, graph)
        for value in graph.output:
            declared.forget_sizes(value.type)
    return bare


def _credible_hints(graph: onnx.GraphProto, inferred: Mapping[str, onnx.TypeProto]) -> dict[str, onnx.TypeProto]:
    hints = records.hints(graph)
    if any(name in inferred and declared.contradicts(inferred[name], hint) for name, hint in hints.items()):
        outputs = {value.name for value in graph.output}
        for name, hint in hints.items():
            if name not in outputs:
                declared.forget_sizes(hint)
    return hints
