"""Opening an image, and bringing it to a size."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pipeline.errors import BuildError
from pipeline.onnx_io.weights import Array
from pipeline.store.file_types import describe_placeholder
from pipeline.util.fitting import LETTERBOX_GREY, Span

if TYPE_CHECKING:
    from PIL.Image import Image

Size = tuple[int, int]
"""A height and a width."""

# Pillow goes by a file's content, and would hand some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM", "JPEG2000")
MOST_PIXELS = 1 << 28


@dataclass(frozen=True)
class View:
    """Where an image of one size lies in a picture of another."""

    image: Size
    picture: Size
    spans: tuple[Span, Span]

    def apply(self, image: "Image", interpolation: str, fill: int = LETTERBOX_GREY) -> "Image":
        from PIL import Image

        (rows, top), (columns, left) = self.spans
        if rows * columns > MOST_PIXELS:
            raise BuildError(f"an image of {image.width} by {image.height} is too thin to crop", fix="remove it")
        if interpolation == "opencv":
            pixels = np.rint(bilinear(bilinear(np.asarray(image, np.float32), 0, rows), 1, columns))
            resized = Image.fromarray(pixels.astype(np.uint8))
        else:
            resized = image.resize((columns, rows), Image.Resampling[interpolation.upper()])
        canvas = Image.new(image.mode, self.picture[::-1], (fill,) * len(image.getbands()))
        canvas.paste(resized, (left, top))
        return canvas

    def in_image(self, corners: Array) -> Array:
        """Rows of x, y, x, y in the picture's pixels, in the image's."""
        (rows, top), (columns, left) = self.spans
        scale = [self.image[1] / columns, self.image[0] / rows] * 2
        moved: Array = (corners - [left, top] * 2) * scale
        return moved


def bilinear(values: Array, axis: int, size: int) -> Array:
    """Resize one axis, with half-pixel centres and no antialiasing."""
    old = values.shape[axis]
    if old == size:
        return values
    centres = ((np.arange(size) + 0.5) * old / size - 0.5).clip(0, old - 1)
    low, weight = centres.astype(int), (centres % 1).astype(np.float32).reshape(-1, *[1] * (values.ndim - axis - 1))
    mixed: Array = values.take(low, axis) * (1 - weight) + values.take(np.minimum(low + 1, old - 1), axis) * weight
    return mixed


def open_image(path: str, mode: str | None) -> "Image":
    """The first frame, upright, with 8 bits a channel. With no `mode` its values stay as they are."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about odd metadata, or a large image that is still within the limit
            # Given a path, Pillow maps a plain TIFF into memory, and scrambles one that is stored sideways.
            with open(path, "rb") as stream, Image.open(stream, formats=_FORMATS) as file:
                image = ImageOps.exif_transpose(file)
            if mode is None:
                return image
            if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip and not scale
                image = Image.fromarray(np.rint(np.asarray(image).clip(0, 65535) / 257).astype(np.uint8))
            if image.mode == "F":
                raise ValueError("its pixels are floating-point numbers, whose range is unknown")
            return image.convert(mode)
    except UnidentifiedImageError:
        if placeholder := describe_placeholder(Path(path)):
            raise BuildError(f"the image {path} cannot be read: {placeholder[0]}", fix=placeholder[1]) from None
        reason = "it is damaged, or in a format that Pillow does not read"
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, Image.DecompressionBombError) as error:
        reason = getattr(error, "strerror", None) or str(error)
    raise BuildError(
        f"the image {path} cannot be read", details=[reason], fix="replace it with a JPEG or a PNG, or remove it"
    )
