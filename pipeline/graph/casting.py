"""Whether values survive a cast. A reference that casts as its step does would repeat the step's mistake."""

from typing import Any

import numpy as np

from pipeline.onnx_io.weights import Array


def lost_in_cast(values: Array, dtype: np.dtype[Any]) -> str:
    """What goes wrong, or nothing. Rounding a float and dropping its fraction are no loss, unless nothing is left."""
    if values.dtype == dtype or values.dtype.kind in "OUSc" or dtype.kind in "Oc":
        return ""
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
        wide, after = values.astype(np.longdouble), cast.astype(np.longdouble)
    if values.dtype.kind in "iub" or dtype.kind == "b":
        wrong = wide != after
    elif dtype.kind not in "iu":
        wrong = np.isfinite(wide) & ~np.isfinite(after)
    else:
        wrong = np.trunc(wide) != after
    if wrong.any():
        return f"{values[wrong][0]} becomes {cast[wrong][0]} in {dtype}"
    if wide.size > 1 and np.ptp(wide) > 0 and not after.any():
        return f"all values, from {wide.min():.3g} to {wide.max():.3g}, become 0 in {dtype}"
    return ""


def largest_whole(dtype: np.dtype[Any]) -> float:
    """The type holds every whole number from 0 to this."""
    if dtype.kind in "iu":
        return int(np.iinfo(dtype).max)
    return 1 if dtype.kind == "b" else 2.0 ** (np.finfo(dtype).nmant + 1) if dtype.kind == "f" else np.inf
