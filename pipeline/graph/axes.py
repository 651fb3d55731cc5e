"""Which axis of an input counts samples, going by the names in its shape."""

import re
from collections.abc import Sequence

_NO_BATCH = re.compile("seq|len|time|frame|step|token|node|point|box|chan|height|width|^[tlshw]$", re.IGNORECASE)


def is_batch_axis(shape: Sequence[int | str | None], index: int) -> bool:
    """The axis named as a batch; or else the first of several, unless its name says otherwise."""
    named = ["batch" in str(axis).lower() for axis in shape]
    if any(named):
        return named[index]
    return index == 0 and len(shape) > 1 and not _NO_BATCH.search(str(shape[0]))
