"""The input that the model had, and what of the step's parameters must suit it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from pipeline.errors import BuildError
from pipeline.graph.interface import Dimension
from pipeline.util.text import shape_text

Layout = Literal["nhwc", "nchw"]
PerChannel = float | tuple[float, ...]

_USUAL_CHANNELS = (3, 1, 4)
_FEWEST_LEVELS = 16
"""An image that is rounded to fewer levels has lost its shades. A normalized one spans about 5."""


@dataclass(frozen=True)
class ImageInput:
    """The input of the model before the step."""

    name: str
    dtype: np.dtype[Any]
    layout: Layout
    batch: list[Dimension]
    """Empty for a model that takes one image."""
    channels: Dimension
    height: Dimension
    width: Dimension

    @classmethod
    def of(cls, name: str, dtype: Any, shape: Sequence[Dimension] | None, layout: Layout | None) -> "ImageInput":
        if shape is None or len(shape) not in (3, 4) or dtype is None or np.dtype(dtype).kind in "bOc":
            raise BuildError(
                f'input "{name}" is no image: preprocess needs numbers with a height, a width and channels',
                details=[] if shape is None else [f"it is {np.dtype(dtype)} {shape_text(shape)}"],
                fix="choose another input, or give it an axis of channels with reshape_input first",
            )
        *batch, first, middle, last = shape
        if layout is None and first not in _USUAL_CHANNELS and last not in _USUAL_CHANNELS:
            raise BuildError(
                f'cannot tell which axis of "{name}" {shape_text(shape)} holds the channels',
                fix='set model_layout to "nchw" or "nhwc"',
            )
        if layout == "nchw" or (layout is None and first in _USUAL_CHANNELS):
            return cls(name, np.dtype(dtype), "nchw", batch, first, middle, last)
        return cls(name, np.dtype(dtype), "nhwc", batch, last, first, middle)


def swapped(channels: int) -> list[int]:
    """Red for blue. Grey and alpha stay."""
    return [2, 1, 0, *range(3, channels)] if channels >= 3 else list(range(channels))


def check_numbers(image: ImageInput, scale: float, mean: PerChannel, std: PerChannel) -> None:
    largest = float(np.finfo(np.float32).max)
    counts = {np.size(mean), np.size(std), image.channels if isinstance(image.channels, int) else 1}
    for parameter, numbers in (("scale", scale), ("mean", mean), ("std", std)):
        values = np.ravel(numbers).tolist()
        if len(values) != 1 and (len(counts - {1}) > 1 or image.channels == 1 or not values):
            raise BuildError(
                f'{parameter} has {len(values)} numbers, and the channels of "{image.name}" number {image.channels}',
                fix="give one number, or one for each channel",
            )
        if not all(math.isfinite(v) and abs(v) < largest and (np.float32(v) or parameter == "mean") for v in values):
            raise BuildError(
                f"preprocess cannot work with {parameter} = {values if len(values) > 1 else values[0]}",
                fix="give finite numbers" + ("" if parameter == "mean" else " other than 0"),
            )


def check_range(image: ImageInput, dtype: str, scale: float, mean: PerChannel, std: PerChannel) -> None:
    """The model's type must hold what becomes of black and of white. Float frames may also run from 0 to 1."""
    ranges = [
        (np.array([[0], [white]]) * scale - np.array(mean)) / np.array(std)
        for white in ((255,) if dtype == "uint8" else (255, 1))
    ]
    if image.dtype.kind in "iu":
        limits = np.iinfo(image.dtype)
        fits = [
            limits.min - 1 <= ends.min() and ends.max() <= limits.max + 1 and np.ptp(ends, 0).min() >= _FEWEST_LEVELS
            for ends in ranges
        ]
        held = f"whole numbers from {limits.min} to {limits.max}"
        example = ", such as mean = 128 alone" if image.dtype == np.int8 else ""
    else:
        largest = float(np.finfo(np.float16 if image.dtype == np.float16 else np.float32).max)
        fits, held, example = [np.abs(ends).max() <= largest for ends in ranges], f"numbers up to {largest:g}", ""
    if not any(fits):
        raise BuildError(
            f"preprocess would turn the pixels into {ranges[0].min():.4g} to {ranges[0].max():.4g}, "
            f'and "{image.name}" is {image.dtype}, which holds {held}',
            fix=f"give the scale, mean and std that spread the pixels over the model's range{example}",
        )


def check_fit(image: ImageInput, fit: str, crop_fraction: float) -> None:
    if not 0 < crop_fraction <= 1 or (crop_fraction != 1 and fit != "crop"):
        raise BuildError(
            f"preprocess cannot work with crop_fraction = {crop_fraction}",
            fix='give one above 0 and at most 1, together with fit = "crop"',
        )
    if fit != "stretch" and not (isinstance(image.height, int) and isinstance(image.width, int)):
        raise BuildError(
            f'fit = "{fit}" needs the size of "{image.name}", which the model leaves free',
            fix="fix its height and width with set_input_shapes first",
        )
