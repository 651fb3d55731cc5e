"""Proving from two model files, without running them, that they give the same results on every input."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import onnx
from onnx import TensorProto, numpy_helper

from pipeline.checks.ends import ChainEnds
from pipeline.checks.transition import Transition, trace
from pipeline.errors import BuildError
from pipeline.graph import declared, isomorphism
from pipeline.graph.interface import fed_inputs, shape_of
from pipeline.graph.names import repeats_node_names
from pipeline.onnx_io import tensor_refs, walk
from pipeline.onnx_io.reader import read_model
from pipeline.onnx_io.wire import FileRange
from pipeline.store.digest import BLOB_SUFFIX
from pipeline.store.files import read_chunks

_PIECE_BYTES = 256 << 10  # both pieces stay in the processor's cache


@dataclass(frozen=True)
class Proof:
    """Each output of a chain's last file is the same expression as its origin in the source."""

    changes_sizes: bool
    """Whether a size that the source fixed is now free or another."""
    needs_run: bool
    """Whether the steps changed something that computes nothing, and that a runtime may still refuse."""


def prove(ends: ChainEnds) -> Proof | None:
    """None if the graphs alone do not show it. What the steps say only suggests which tensors to pair."""
    source, artifact, steps = ends.source, ends.artifact, ends.transitions
    if not steps:
        return Proof(changes_sizes=False, needs_run=False)
    if any(step.reference or step.is_opaque or step.plugin_inputs or step.cuts for step in steps):
        return None
    inputs = {name: trace(steps, name) or "" for name in artifact.inputs}
    if not all(origin in source.inputs for origin in inputs.values()):
        return None
    pairs = [(source.inputs[origin], artifact.inputs[name]) for name, origin in inputs.items()]
    if not all(map(_takes_the_same_kind, pairs)):
        return None
    found = isomorphism.match(source.model, artifact.model, inputs, partial(trace, steps))
    if not found or _first_difference(found, _Bytes(source.folder), _Bytes(artifact.folder)):
        return None
    if any(step.undeclared_retyping() or step.undeclared_selection() for step in steps):
        return None
    axes = [axis for old, new in pairs for axis in zip(declared.axes(old.type), declared.axes(new.type), strict=False)]
    return Proof(
        changes_sizes=any(declared.is_fixed(old) and old.dim_value != new.dim_value for old, new in axes),
        needs_run=found.redeclares
        or repeats_node_names(artifact.model)
        or versions(source.model) != versions(artifact.model),
    )


def is_plain(step: Transition) -> bool:
    """Whether the graphs alone show that the step computes what the file before it did."""
    return prove(ChainEnds(step.before, [step])) is not None


def is_written_as_it_is(skeleton: onnx.ModelProto, folder: Path, path: Path, hashes: Mapping[Path, str]) -> bool:
    """Whether the complete model at `path` is the `skeleton`, whose weights are in `folder`.

    `hashes` were taken as its files were written. Raises if nothing but a weight differs.
    """
    written = read_model(path, name="the artifact")
    old, new = skeleton.graph, written.graph
    if (old.input, old.output, versions(skeleton)) != (new.input, new.output, versions(written)):
        return False
    inputs = {each.name: each.name for each in fed_inputs(new)}
    found = _with_moved_weights(skeleton, written) or isomorphism.match(skeleton, written, inputs, lambda name: name)
    if not found or found.redeclares:
        return False
    if tensor := _first_difference(found, _Bytes(folder), _Bytes(path.parent, hashes.get)):
        raise BuildError(
            f'writing the artifact changed the results: the bytes of "{tensor.name}" are not those of its last step',
            fix="check the disk, and any plug-in that writes the artifact's files",
        )
    return True


def _with_moved_weights(skeleton: onnx.ModelProto, written: onnx.ModelProto) -> isomorphism.Isomorphism | None:
    """The large tensors in pairs, if the models differ only in where those lie. It spares pairing the nodes."""
    moved_back, pairs = deepcopy(written), []
    for former, tensor in zip(walk.tensors(skeleton), walk.tensors(moved_back), strict=False):
        if tensor_refs.is_lazy(former) and tensor_refs.is_lazy(tensor):
            pairs.append((former, deepcopy(tensor)))
            del tensor.external_data[:]
            tensor.external_data.extend(former.external_data)
    return isomorphism.Isomorphism(pairs) if moved_back.SerializeToString() == skeleton.SerializeToString() else None


def _takes_the_same_kind(pair: tuple[onnx.ValueInfoProto, onnx.ValueInfoProto]) -> bool:
    old, new = pair
    ranks = {len(shape) for shape in map(shape_of, pair) if shape is not None}
    lost_rank = shape_of(old) is not None and shape_of(new) is None
    return declared.without_shape(old.type) == declared.without_shape(new.type) and len(ranks) < 2 and not lost_rank


def versions(model: onnx.ModelProto) -> tuple[int, isomorphism.Imports]:
    return model.ir_version, isomorphism.imports(model)


@dataclass(frozen=True)
class _Bytes:
    """Where one model's tensors lie."""

    folder: Path
    hash_of: Callable[[Path], str | None] = lambda blob: blob.name.removesuffix(BLOB_SUFFIX)

    def of(self, tensor: TensorProto) -> FileRange | bytes:
        if tensor_refs.is_lazy(tensor):
            return tensor_refs.range_of(tensor, self.folder)
        if tensor.HasField("raw_data"):
            return tensor.raw_data
        if tensor.data_type == TensorProto.STRING:
            return TensorProto(string_data=tensor.string_data).SerializeToString()
        try:
            return numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data
        except (ValueError, TypeError, KeyError):  # its values do not fit its shape or type
            return tensor.SerializeToString()


def _first_difference(found: isomorphism.Isomorphism, old: _Bytes, new: _Bytes) -> TensorProto | None:
    """The first constant of the new model that has other bytes."""
    for former, tensor in reversed(found.constants):
        was, now = old.of(former), new.of(tensor)
        if isinstance(was, FileRange) and isinstance(now, FileRange):
            same_file = old.hash_of(was.path) == new.hash_of(now.path)
            if not ((same_file and was.offset == now.offset and len(was) == len(now)) or _same_ranges(was, now)):
                return tensor
        elif len(was) != len(now) or _read(was) != _read(now):
            return tensor
    return None


def _same_ranges(*spans: FileRange) -> bool:
    first, second = (read_chunks(span.path, span.offset, span.length, _PIECE_BYTES) for span in spans)
    return len(spans[0]) == len(spans[1]) and all(map(bytes.__eq__, first, second))


def _read(data: FileRange | bytes) -> bytes:
    return tensor_refs.read_range(data) if isinstance(data, FileRange) else data
