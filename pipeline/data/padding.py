"""Leaving padding out of a transformer's results. Its values mean nothing, and can be most of a fixed length."""

from collections.abc import Mapping
from typing import Any

import numpy as np


def without_padding(results: Mapping[str, Any], feed: Mapping[str, Any], rows: slice = slice(None)) -> dict[str, Any]:
    """Each result of shape [batch, tokens, n] as [1, real tokens, n]. `results` are those of the feed's `rows`."""
    mask = np.asarray(feed.get("attention_mask"))
    # Beside a decoder's own tokens the mask is the encoder's, and says nothing of the results.
    if mask.ndim != 2 or "decoder_input_ids" in feed or not np.isin(mask, (0, 1)).all() or not mask[rows].any():
        return dict(results)
    is_real = mask[rows] == 1
    return {
        name: value[is_real][None] if isinstance(value, np.ndarray) and value.shape[:-1] == is_real.shape else value
        for name, value in results.items()
    }
