"""A folder of images as samples for a model's image input."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from pipeline.data.folder import evenly_spread, image_files, labels_of
from pipeline.data.stream import Batch, SampleStream
from pipeline.errors import BuildError, missing_extra
from pipeline.graph.elements import dtype_of
from pipeline.graph.interface import type_name
from pipeline.manifest.image_folder import ImageFolder
from pipeline.onnx_io.weights import Array
from pipeline.store.file_types import describe_placeholder
from pipeline.util.text import counted, quoted, shape_text

if TYPE_CHECKING:
    from PIL.Image import Image

Shape = Sequence[int | str | None]

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
# Pillow goes by a file's content, and would hand some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM", "JPEG2000")
_LETTERBOX_GREY = 114  # what the YOLO family is trained with
_MOST_PIXELS = 1 << 28


@dataclass(frozen=True)
class _Geometry:
    """What an input takes."""

    channels_first: bool
    channels: int
    size: tuple[int, int] | None
    """Height and width, or None to feed each image at its own size."""
    batch: int | None
    """None if it is free, and 0 if the input has no batch axis."""


class ImageStream(SampleStream):
    def __init__(
        self,
        data: ImageFolder,
        inputs: Sequence[onnx.ValueInfoProto],
        shapes: Mapping[str, Shape | None],
        fixed: Mapping[str, Array],
        batch: int,
    ) -> None:
        if not find_spec("PIL"):
            raise missing_extra("a data set of images", "images")
        self._data = data
        value = _image_input(data, inputs, fixed)
        self._input, self._dtype = value.name, _pixel_type(data, value)
        self._fixed = {other.name: fixed[other.name] for other in inputs if other is not value}
        self._geometry = geometry = _geometry(data, value.name, shapes[value.name], raw=self._dtype == np.uint8)
        self._mean, self._std = (self._per_channel(key, vars(data)[key]) for key in ("mean", "std"))
        files = image_files(data)
        chosen, labels = evenly_spread(len(files), data.limit), labels_of(files)
        self._files = [files[index] for index in chosen]
        per_feed = (batch if geometry.size and not fixed else 1) if geometry.batch is None else geometry.batch or 1
        super().__init__(str(data), len(chosen), np.array(labels, np.int64)[chosen] if labels else None, per_feed)

    def _read(self) -> Iterator[Batch]:
        batch = self._geometry.batch
        for group in self._groups():
            images = [self._values(self._files[index].path) for index in group]
            rows = 0 if batch == 0 else batch or len(images)
            array = np.stack([images[row % len(images)] for row in range(rows)]) if rows else images[0]
            names = [self._files[index].name for index in group]
            yield Batch({self._input: array, **self._fixed}, names, self._labels_of(group), rows)

    def _values(self, path: str) -> Array:
        data, geometry = self._data, self._geometry
        image = _open(path, _MODES[geometry.channels])
        pixels = np.atleast_3d(np.array(_fit(image, geometry.size, data.fit) if geometry.size else image))
        if data.color == "bgr" and geometry.channels > 1:
            pixels[..., :3] = pixels[..., 2::-1]
        if self._dtype != np.uint8:
            pixels = self._cast((pixels * data.scale - self._mean) / self._std, path)
        return np.ascontiguousarray(pixels.transpose(2, 0, 1) if geometry.channels_first else pixels)

    def _cast(self, values: Array, path: str) -> Array:
        whole = self._dtype.kind in "iu"
        values = np.rint(values) if whole else values
        with np.errstate(all="ignore"):
            cast = values.astype(self._dtype)
        if np.array_equal(cast, values) if whole else np.isfinite(cast).all():
            return cast
        raise BuildError(
            f'{path} gives values from {values.min():g} to {values.max():g}, and "{self._input}" is {self._dtype}',
            where=_where(self._data),
            fix="correct scale, mean and std",
        )

    def _per_channel(self, key: str, numbers: Sequence[float]) -> Array:
        if len(numbers) not in (1, channels := self._geometry.channels) and self._dtype != np.uint8:
            raise BuildError(
                f'{key} has {len(numbers)} numbers, and "{self._input}" has {counted(channels, "channel")}',
                where=_where(self._data),
                fix="give one number, or one for each channel",
            )
        return np.array(numbers, np.float64)


def _where(data: ImageFolder) -> str:
    return f"models.toml, data.{data.name}"


def _image_input(
    data: ImageFolder, inputs: Sequence[onnx.ValueInfoProto], fixed: Mapping[str, Array]
) -> onnx.ValueInfoProto:
    unfed = [value for value in inputs if value.name not in fixed]
    if len(unfed) != 1:
        raise BuildError(
            f"{data} feeds one input, and the model needs {quoted(value.name for value in unfed) or 'none'}",
            fix="give the other inputs a value with bind_inputs or verify.values, or use an .npz of samples",
        )
    return unfed[0]


def _pixel_type(data: ImageFolder, value: onnx.ValueInfoProto) -> np.dtype[Any]:
    dtype = dtype_of(value)
    if dtype is None or dtype.kind in "Obc":
        raise BuildError(
            f'{data} cannot feed "{value.name}", which is of type {type_name(value.type)}', fix="use an .npz of samples"
        )
    return dtype


def _geometry(data: ImageFolder, name: str, declared: Shape | None, raw: bool) -> _Geometry:
    """The input's own sizes win, so that one data set serves a model both before and after a step changes them."""

    def refusal(problem: str, fix: str) -> BuildError:
        takes = "any shape" if declared is None else shape_text(declared)
        return BuildError(f'"{name}" takes {takes}, which {problem}', where=_where(data), fix=fix)

    sizes = [axis if isinstance(axis, int) else None for axis in ([None] * 4 if declared is None else declared)]
    if len(sizes) not in (3, 4) or 0 in sizes:
        raise refusal("is no image", "use an .npz of samples")
    layouts = {"nchw": sizes[-3], "nhwc": sizes[-1]}
    choices = ([layout for layout, channels in layouts.items() if channels in kind] for kind in ((1, 3), (4,), (None,)))
    possible = next(filter(None, choices), None)
    if not possible:
        raise refusal("has no axis of 1, 3 or 4 channels", "use an .npz of samples")
    if len(possible) > 1 and not data.layout:
        raise refusal("leaves open where the channels are", 'add layout = "nchw" or layout = "nhwc"')
    layout = possible[0] if len(possible) == 1 else data.layout
    sides = sizes[-2:] if layout == "nchw" else sizes[-3:-1]
    height, width = (own or given for own, given in zip(sides, data.size or (None, None), strict=True))
    batch = sizes[0] if len(sizes) == 4 else 0
    takes_raw_frames = raw and not (height or width) and (batch or 1) == 1
    if not (height and width) and not takes_raw_frames:
        raise refusal("leaves the size of an image open", "add size = [height, width]")
    if (height or 0) * (width or 0) * (batch or 1) > _MOST_PIXELS:
        raise refusal(f"at {height} by {width} is more than {_MOST_PIXELS:,} pixels", "give a smaller size")
    return _Geometry(layout == "nchw", layouts[layout] or 3, (height, width) if height and width else None, batch)


def _open(path: str, mode: str) -> "Image":
    """The first frame, upright, with 8 bits a channel."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about odd metadata, or a large image that is still within the limit
            # Given a path, Pillow maps a plain TIFF into memory, and scrambles one that is stored sideways.
            with open(path, "rb") as stream, Image.open(stream, formats=_FORMATS) as file:
                image = ImageOps.exif_transpose(file)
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


def _fit(image: "Image", size: tuple[int, int], fit: str) -> "Image":
    from PIL import Image, ImageOps

    (height, width), bilinear = size, Image.Resampling.BILINEAR
    if fit == "stretch":
        return image.resize((width, height), bilinear)
    if fit == "crop":
        return ImageOps.fit(image, (width, height), bilinear)
    ratio = min(width / image.width, height / image.height)
    inner = image.resize((max(round(image.width * ratio), 1), max(round(image.height * ratio), 1)), bilinear)
    canvas = Image.new(image.mode, (width, height), (_LETTERBOX_GREY,) * len(image.getbands()))
    canvas.paste(inner, ((width - inner.width) // 2, (height - inner.height) // 2))
    return canvas
