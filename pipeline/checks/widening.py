"""Finding a step that undoes an earlier one's narrowing, which leaves the rounding and none of the gain."""

from pathlib import Path
from typing import NamedTuple

from pipeline.checks.chain import Chain
from pipeline.errors import BuildError
from pipeline.onnx_io import tensor_refs, walk
from pipeline.onnx_io.reader import read_skeleton

_NARROW_BITS = 16
_ASKS_FOR_IT = "to_fp32"


class _Bytes(NamedTuple):
    narrow: int
    wide: int


def require_narrow(chain: Chain, *, is_proposal: bool = False, converter: str = "") -> None:
    """A user may widen a model on purpose, with `to_fp32`. A step that a search proposes may not.

    `converter` names a backend that folds all of an ONNX model's weights into floats.
    """
    paths = [chain.source, *(stage.path for stage in chain.stages)]
    for at, narrowing in enumerate(chain.stages if converter else chain.stages[:-1]):
        if narrowing.changes != "precision":
            continue
        before, narrowed = _weight_bytes(paths[at]), _weight_bytes(narrowing.path)
        gained, saved = narrowed.narrow - before.narrow, before.wide - narrowed.wide
        if not 0 < gained < saved:
            continue
        for later in chain.stages[at + 1 :]:
            now = _weight_bytes(later.path)
            if narrowed.narrow - now.narrow <= gained / 2 or now.wide - narrowed.wide <= saved / 2:
                continue
            if _ASKS_FOR_IT in later.label and not (is_proposal and later is chain.stages[-1]):
                break
            raise BuildError(
                f"{later.label} widens the weights that {narrowing.label} narrowed",
                fix=f"remove {narrowing.label}, or narrow the model to a type that the backend has",
            )
        else:
            if converter:
                raise BuildError(
                    f"the converter of {converter} widens the weights that {narrowing.label} narrowed",
                    fix=f"narrow the model with a built-in step whose backend is {converter}",
                )


def _weight_bytes(skeleton: Path) -> _Bytes:
    sizes = [0, 0]
    for tensor in walk.tensors(read_skeleton(skeleton)):
        if tensor.data_type != tensor.STRING:
            sizes[tensor_refs.element_bits(tensor.data_type) > _NARROW_BITS] += tensor_refs.byte_size(tensor)
    return _Bytes(*sizes)
