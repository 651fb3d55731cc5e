"""Letting another library rewrite a model's nodes and weights, without losing the rest of the model to it."""

import tempfile
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path

import onnx

from pipeline.errors import BuildError
from pipeline.graph import dataflow, value_info
from pipeline.graph.fields import keep_only, replace_all
from pipeline.graph.inference import infer_shapes
from pipeline.onnx_io import walk
from pipeline.onnx_io.weights import current_store, take_over
from pipeline.onnx_io.writer import write_model
from pipeline.util.paths import TRIAL_PREFIX
from pipeline.util.process import ChildDied

_DOMAIN = "zoomake.hidden"

Tool = Callable[[Path, Path, bool], object]
"""Reads the model in the first file and writes the second, with external data if the flag says so."""


class ToolEdit:
    """An edit by another library: prepare `copy` for it, then call `rewrite`. The IR version must be 4 or more."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model
        self._hidden: list[onnx.NodeProto] = []
        self.copy = infer_shapes(model, ignore="value_info")  # a library would believe shapes left over from a trace

    def hide(self, node: onnx.NodeProto, anchor: str = "") -> None:
        """Disguise a node of `copy` as an unknown operator, so that the library leaves it alone.

        If `anchor` names a graph input, the node also reads it, and so cannot be taken for a constant.
        """
        if not self._hidden:
            self.copy.opset_import.add(domain=_DOMAIN, version=1)
        original = deepcopy(node)
        node.Clear()
        node.domain, node.op_type, node.name = _DOMAIN, f"Node{len(self._hidden)}", original.name
        node.input.extend([*original.input, *filter(None, [anchor])])
        node.output.extend(original.output)
        self._hidden.append(original)

    def rewrite(self, library: str, tool: Tool) -> None:
        """Give the model the nodes and weights that `tool` makes of `copy`. Inputs, outputs and metadata stay."""
        result = self._result(library, tool)
        for node in walk.nodes(result):
            if node.domain == _DOMAIN:
                self._reveal(node)
        _restore_node_metadata(self._model.graph, result.graph)
        graph = self._model.graph
        inputs = {value.name for value in graph.input}
        keep_only(graph.initializer, lambda tensor: tensor.name in inputs)
        graph.initializer.extend(tensor for tensor in result.graph.initializer if tensor.name not in inputs)
        del graph.node[:], graph.value_info[:]
        graph.node.extend(result.graph.node)
        graph.value_info.extend(result.graph.value_info)
        for body in walk.nested(graph):
            _sort(body)
            value_info.drop_inferable(self._model, body)
        lacking = {node.domain for node in walk.nodes(self._model)} - {e.domain for e in self._model.opset_import}
        added = [entry for entry in result.opset_import if entry.domain in lacking]
        self._model.opset_import.extend(sorted(added, key=lambda entry: entry.domain))

    def _result(self, library: str, tool: Tool) -> onnx.ModelProto:
        result = deepcopy(self._model)  # so that the weights that come back unchanged are not stored again
        store = current_store()
        with tempfile.TemporaryDirectory(prefix=TRIAL_PREFIX, suffix=".part", dir=store.folder) as name:
            given, written = Path(name, "given.onnx").absolute(), Path(name, "written.onnx").absolute()
            external = len(write_model(self.copy, store.folder, given)) > 1
            try:
                tool(given, written, external)
            except ChildDied as ending:
                raise BuildError(
                    f"{library} {ending}", fix="remove the step; or, if it needs more time, raise ZOOMAKE_TIMEOUT"
                ) from None
            take_over(result, written, f"the result of {library}")
        return result

    def _reveal(self, node: onnx.NodeProto) -> None:
        original = self._hidden[int(node.op_type.removeprefix("Node"))]
        inputs, outputs = node.input[: len(original.input)], node.output[:]
        node.CopyFrom(original)
        node.input[:], node.output[:] = inputs, outputs


def _restore_node_metadata(before: onnx.GraphProto, after: onnx.GraphProto) -> None:
    noted = (node for node in walk.nodes_in(before) if node.doc_string or node.metadata_props)
    originals = {(node.op_type, *node.output): node for node in noted}
    for node in walk.nodes_in(after) if originals else ():
        if original := originals.get((node.op_type, *node.output)):
            del node.metadata_props[:]
            node.MergeFrom(onnx.NodeProto(metadata_props=original.metadata_props))
            if original.doc_string:
                node.doc_string = original.doc_string


def _sort(body: walk.Body) -> None:
    """Put each node after those that it reads from. onnxruntime's own sort overlooks what subgraphs read."""
    nodes = body.node[:]
    writers = {name: at for at, node in enumerate(nodes) for name in node.output}

    def sources(node: onnx.NodeProto) -> list[onnx.NodeProto]:
        return [nodes[at] for at in sorted({writers[name] for name in dataflow.reads(node) if name in writers})]

    replace_all(body.node, dataflow.in_order(nodes, sources, walk.label))
