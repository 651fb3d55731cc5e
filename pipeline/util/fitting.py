"""How an image is brought to a model's size. A data set of images and the step `preprocess` share these meanings."""

from typing import Literal, NamedTuple

Fit = Literal["stretch", "crop", "letterbox"]
Interpolation = Literal["opencv", "bilinear", "bicubic", "nearest"]
"""The first is the default of `cv2.resize`: bilinear, with no antialiasing. The others are Pillow's filters."""

LETTERBOX_GREY = 114  # what the YOLO family is trained with


class Span(NamedTuple):
    """Where a resized image lies along one axis of the model's input."""

    size: int
    offset: int
    """Negative where the image is cropped."""


def covered(size: int, crop_fraction: float) -> int:
    """The length that an image must reach for its central `size` pixels to be this fraction of it."""
    return int(size / crop_fraction + 1e-9)  # 224 / (224 / 232) is just below 232


def placement(fit: str, image: tuple[int, int], model: tuple[int, int], crop_fraction: float = 1) -> list[Span]:
    """For the height, and then the width. The sizes are rounded as transformers' image processors round them."""
    if fit == "stretch":
        return [Span(size, 0) for size in model]
    spans = []
    for axis, other in ((0, 1), (1, 0)):
        if fit == "crop":
            proportional = image[axis] * covered(model[other], crop_fraction) // image[other]
            size = max(proportional, covered(model[axis], crop_fraction))
            spans.append(Span(size, -((size - model[axis]) // 2)))
        else:
            proportional = (2 * image[axis] * model[other] + image[other]) // (2 * image[other])
            size = min(max(proportional, 1), model[axis])
            spans.append(Span(size, (model[axis] - size) // 2))
    return spans
