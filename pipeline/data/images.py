"""A folder of images as samples for a model's image input."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from pipeline.data.folder import evenly_spread, sample_files
from pipeline.data.image_processor import ImageSettings, image_settings
from pipeline.data.labels import Labels, folder_labels
from pipeline.data.pixels import MOST_PIXELS, Size, View, open_image
from pipeline.data.stream import Batch, Inputs, SampleStream, Shape
from pipeline.errors import BuildError, missing_extra
from pipeline.graph.elements import dtype_of
from pipeline.graph.interface import shape_of, type_name
from pipeline.manifest.data_kinds import Frames, ImageFolder
from pipeline.onnx_io.weights import Array
from pipeline.util.fitting import Span, covered, placement
from pipeline.util.text import counted, shape_text

if TYPE_CHECKING:
    from PIL.Image import Image

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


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
    def __init__(self, data: ImageFolder, inputs: Inputs) -> None:
        if not find_spec("PIL"):
            raise missing_extra("a data set of images", "images")
        self.settings = settings = image_settings(data)
        self.input, self.feeds_frames = inputs.the_one_fed(data), data.frames is not None
        self._fixed = {name: inputs.fixed[name] for name in inputs.declared if name != self.input}
        fed = _as_frames(settings, data.frames) if data.frames else settings
        self._renderer = _Renderer(fed, inputs.declared[self.input], inputs.shapes[self.input])
        geometry, files = self._renderer.geometry, sample_files(data)
        chosen = evenly_spread(len(files), data.limit)
        labels = Labels() if data.annotations else folder_labels(data, files)
        self.files = [files[index] for index in chosen]
        self._photo_sizes: dict[int, Size] = {}
        free_batch = inputs.batch if geometry.size and not inputs.fixed else 1
        per_feed = free_batch if geometry.batch is None else geometry.batch or 1
        super().__init__(str(data), len(chosen), None if labels.values is None else labels.values[chosen], per_feed)
        self.labels_problem, self.class_folders = labels.problem, labels.folders

    def read(self) -> Iterator[Batch]:
        renderer = self._renderer
        batch = renderer.geometry.batch
        for group in self._groups():
            images = [renderer.values(renderer.fitted(self._photo(at)), self.files[at].path) for at in group]
            rows = 0 if batch == 0 else batch or len(images)
            array = np.stack([images[row % len(images)] for row in range(rows)]) if rows else images[0]
            names = [self.files[index].name for index in group]
            yield Batch({self.input: array, **self._fixed}, names, self._labels_of(group), rows, group)

    def view(self, position: int) -> View:
        """Where a photo that has been read lies in the model's input."""
        return self._renderer.view(self._photo_sizes[position])

    def for_source(self, position: int, value: onnx.ValueInfoProto, shape: Sequence[int]) -> tuple[Array, list[View]]:
        """The sample in the data set's own numbers, for an input further in that a step would feed with `shape`.

        The views lead from the photo to the frame, and from there to that input.
        """
        settings, frames = self.settings, self.settings.frames
        channels_first = _geometry(settings, value.name, shape, raw=False).channels_first
        declared = list(shape_of(value) or [None] * len(shape))
        sides = slice(-2, None) if channels_first else slice(-3, -1)
        wanted: list[int | str | None] = list(shape)
        if settings.size or settings.published_size or settings.edges:
            wanted[sides] = declared[sides]
        own = replace(settings, frames=None, layout="nchw" if channels_first else "nhwc")
        renderer, photo = _Renderer(own, value, wanted), self._photo(position)
        if frames and not renderer.is_raw:
            _require_agreement(settings, frames, renderer.geometry.channels)
        views, frame = [self.view(position)], self._renderer.fitted(photo)
        if frames and frames.fit:
            views.append(renderer.view((frame.height, frame.width)))
            frame = renderer.fitted(frame)
        elif renderer.view(views[0].image) != views[0]:
            views, frame = [renderer.view(views[0].image)], renderer.fitted(photo)
        array = renderer.values(frame.convert(_MODES[renderer.geometry.channels]), self.files[position].path)
        return np.repeat(array[None], shape[0], 0) if len(shape) == 4 else array, views

    def _photo(self, position: int) -> "Image":
        photo = open_image(self.files[position].path, _MODES[self._renderer.geometry.channels])
        self._photo_sizes[position] = photo.height, photo.width
        return photo


def _as_frames(data: ImageSettings, frames: Frames) -> ImageSettings:
    """What a camera gives. What `preprocess` does is not done twice."""
    raw = replace(data, scale=1, mean=(0,), std=(1,), color=data.frame_color or data.color)
    return replace(raw, crop_fraction=1, published_size=None, edges=None) if frames.fit else raw


def _require_agreement(data: ImageSettings, frames: Frames, channels: int) -> None:
    """The data set says what the model expects. A score need not show that `preprocess` gives it something else."""
    frame_color = data.frame_color or data.color
    if channels >= 3 and frames.swap_channels == (frame_color == data.color):
        other = "rgb" if frame_color == "bgr" else "bgr"
        swaps = "swaps" if frames.swap_channels else "does not swap"
        raise BuildError(
            f"the model expects {data.color}, the frames are {frame_color}, and preprocess {swaps} the channels",
            where=data.where,
            fix=f'correct swap_channels; or, if your frames are {other}, give the data set frame_color = "{other}"',
        )
    ours, theirs = ((np.array([[0], [255]]) * each.scale - each.mean) / each.std for each in (data, frames))
    if np.abs(ours - theirs).max() > 0.01 * np.abs(ours).max():
        raise BuildError(
            f"preprocess gives the model other numbers than {data} says that it expects",
            details=[
                f"{whose}: scale = {each.scale:g}, mean = {list(each.mean)}, std = {list(each.std)}"
                for whose, each in (("preprocess", frames), (str(data), data))
            ],
            where=data.where,
            fix="give both the numbers that the model was trained with",
        )


class _Renderer:
    """Turns an image into one input's values."""

    def __init__(self, data: ImageSettings, value: onnx.ValueInfoProto, shape: Shape | None) -> None:
        self._data, self._input, self._dtype = data, value.name, _pixel_type(data, value)
        self.is_raw = self._dtype == np.uint8
        self.geometry = _geometry(data, value.name, shape, raw=self.is_raw or bool(data.frames or data.edges))
        self._mean, self._std = (self._per_channel(key, vars(data)[key]) for key in ("mean", "std"))

    def view(self, image: Size) -> View:
        data = self._data
        size = self.geometry.size or data.size_for(image)
        if data.fit == "stretch":
            lengths = [covered(side, data.crop_fraction) for side in size]
            rows, columns = (Span(length, -((length - side) // 2)) for length, side in zip(lengths, size, strict=True))
        else:
            rows, columns = placement(data.fit, image, size, data.crop_fraction)
        if data.is_timm and data.fit == "crop":
            spans = zip((rows, columns), size, strict=True)
            rows, columns = (Span(span.size, -round((span.size - side) / 2)) for span, side in spans)
        return View(image, size, (rows, columns))

    def fitted(self, image: "Image") -> "Image":
        return self.view((image.height, image.width)).apply(image, self._data.interpolation)

    def values(self, image: "Image", path: str) -> Array:
        data, geometry = self._data, self.geometry
        pixels = np.atleast_3d(np.array(image))
        if data.color == "bgr" and geometry.channels > 1:
            pixels[..., :3] = pixels[..., 2::-1]
        if not self.is_raw:
            pixels = self._cast((pixels * float(data.scale) - self._mean) / self._std, path)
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
            where=self._data.where,
            fix="correct scale, mean and std",
        )

    def _per_channel(self, key: str, numbers: Sequence[float]) -> Array:
        if len(numbers) not in (1, channels := self.geometry.channels) and not self.is_raw:
            raise BuildError(
                f'{key} has {len(numbers)} numbers, and "{self._input}" has {counted(channels, "channel")}',
                where=self._data.where,
                fix="give one number, or one for each channel",
            )
        return np.array(numbers, np.float64)


def _pixel_type(data: ImageFolder, value: onnx.ValueInfoProto) -> np.dtype[Any]:
    dtype = dtype_of(value)
    if dtype is None or dtype.kind in "Obc":
        raise BuildError(
            f'{data} cannot feed "{value.name}", which is of type {type_name(value.type)}', fix="use an .npz of samples"
        )
    return dtype


def _geometry(data: ImageSettings, name: str, declared: Shape | None, raw: bool) -> _Geometry:
    """The input's own sizes win, so that one data set serves a model both before and after a step changes them."""

    def refusal(problem: str, fix: str) -> BuildError:
        takes = "any shape" if declared is None else shape_text(declared)
        return BuildError(f'"{name}" takes {takes}, which {problem}', where=data.where, fix=fix)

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
    height, width = (
        own or given for own, given in zip(sides, data.size or data.published_size or (None, None), strict=True)
    )
    batch = sizes[0] if len(sizes) == 4 else 0
    takes_raw_frames = raw and not (height or width) and (batch or 1) == 1
    if not (height and width) and not takes_raw_frames:
        raise refusal("leaves the size of an image open", "add size = [height, width]")
    if (height or 0) * (width or 0) * (batch or 1) > MOST_PIXELS:
        raise refusal(f"at {height} by {width} is more than {MOST_PIXELS:,} pixels", "give a smaller size")
    return _Geometry(layout == "nchw", layouts[layout] or 3, (height, width) if height and width else None, batch)
