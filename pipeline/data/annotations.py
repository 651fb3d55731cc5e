"""What is known to be in each image: COCO's file, a folder of YOLO's files, or a folder of masks."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from pipeline.data.folder import SUFFIXES, SampleFile, files_in
from pipeline.data.pixels import Size, View, open_image
from pipeline.data.side_files import interpreting, read_table
from pipeline.data.tables import lines_of
from pipeline.errors import BuildError
from pipeline.manifest.data_kinds import ImageFolder
from pipeline.onnx_io.weights import Array
from pipeline.util.text import some_quoted

if TYPE_CHECKING:
    from PIL.Image import Image

T = TypeVar("T")

VOID = 255
"""In a mask, a pixel of no class."""
OUTSIDE = -1
"""In a fitted mask, a pixel that is not of the image."""


@dataclass(frozen=True)
class Objects:
    """Those in one image."""

    annotations: Sequence[Mapping[str, Any]]
    """As COCO has them, each with `bbox`, `category_id`, `area` and `iscrowd`."""
    categories: Sequence[int]
    """Of the whole data set, sorted."""
    size: Size
    """That of the image in whose pixels they are."""
    views: Sequence[View]
    """From the photo to what the artifact is fed; and on to what the model behind `preprocess` gets."""


class Boxes:
    def __init__(self, data: ImageFolder, files: Sequence[SampleFile]) -> None:
        self._data, self._sizes = data, dict[str, Size]()
        self._is_yolo = os.path.isdir(data.annotations)
        self._by_image, self._categories = self._yolo(files) if self._is_yolo else self._coco(files)
        if not any(self._by_image.values()):
            fix = "give the annotations of these images"
            raise BuildError(f"{data.annotations} has no object for any image", where=data.where, fix=fix)

    def of(self, file: SampleFile, views: Sequence[View]) -> Objects:
        found, photo = self._by_image[file.name], views[0].image
        size = self._sizes.get(file.name, photo)
        _require_same_proportions(file, size, photo, self._data.annotations)
        if self._is_yolo:
            found = [_annotation(each["category_id"], np.multiply(each["bbox"], photo[::-1] * 2)) for each in found]
        return Objects(found, self._categories, size, views)

    def _coco(self, files: Sequence[SampleFile]) -> tuple[dict[str, list[dict[str, Any]]], list[int]]:
        path = self._data.annotations
        table, by_id = read_table(path), defaultdict(list)
        with interpreting(path, "in COCO's form"):
            for each in table["annotations"]:
                found = _annotation(int(each["category_id"]), each["bbox"], each.get("area"), each.get("iscrowd"))
                by_id[str(each["image_id"])].append(found)
            images = _matched(files, {_name(image["file_name"]): image for image in table["images"]}, "name")
            _require_all(self._data, files, images)
            self._sizes = {name: (int(i["height"]), int(i["width"])) for name, i in images.items() if i.get("height")}
            categories = {int(category["id"]) for category in table.get("categories", ())}
            categories.update(each["category_id"] for found in by_id.values() for each in found)
            return {name: by_id[str(image["id"])] for name, image in images.items()}, sorted(categories)

    def _yolo(self, files: Sequence[SampleFile]) -> tuple[dict[str, list[dict[str, Any]]], list[int]]:
        """An image with no file has no objects."""
        paths = _matched(files, {file.stem: file.path for file in files_in(self._data.annotations, (".txt",))}, "stem")
        found = {file.name: _yolo_file(paths[file.name]) if file.name in paths else [] for file in files}
        return found, list(range(1 + max((each["category_id"] for one in found.values() for each in one), default=0)))


def _annotation(category: int, box: Any, area: float | None = None, crowd: int | None = None) -> dict[str, Any]:
    left, top, width, height = map(float, box)
    area = width * height if area is None else float(area)
    return {"category_id": category, "bbox": [left, top, width, height], "area": area, "iscrowd": int(crowd or 0)}


def _yolo_file(path: str) -> list[dict[str, Any]]:
    """A line has a class, and then a box with any keypoints, or a polygon."""
    found = []
    for number, line in enumerate(lines_of(path), 1):
        if not line.strip():
            continue
        try:
            category, *numbers = map(float, line.split())
        except ValueError:
            category, numbers = 0, []
        is_polygon = len(numbers) > 4 and len(numbers) % 2 == 0
        points = np.reshape(numbers if is_polygon else numbers[:4] if len(numbers) >= 4 else [], (-1, 2))
        if not (
            points.size and 0 <= category < 1 << 20 and category == int(category) and (abs(points - 0.5) < 0.6).all()
        ):
            raise BuildError(
                "the line is not in YOLO's form",
                where=f"{path}, line {number}",
                fix="write the class, and then the centre's x and y, the width and the height, each from 0 to 1",
            )
        box = [*points.min(0), *np.ptp(points, axis=0)] if is_polygon else [*points[0] - points[1] / 2, *points[1]]
        found.append(_annotation(int(category), box))
    return found


class Masks:
    def __init__(self, data: ImageFolder, files: Sequence[SampleFile], starts_at_one: bool) -> None:
        if not os.path.isdir(data.annotations):
            fix = "name a folder with a PNG of classes for each image, under the image's name"
            raise BuildError(f"{data.annotations} is no folder of masks", where=data.where, fix=fix)
        masks = {file.stem: file.path for file in files_in(data.annotations, SUFFIXES["images"])}
        self._paths, self._starts_at_one = _matched(files, masks, "stem"), starts_at_one
        _require_all(data, files, self._paths)

    def of(self, file: SampleFile, views: Sequence[View]) -> Array:
        """The class of each pixel that the model gets."""
        from PIL import Image

        path = self._paths[file.name]
        classes = _classes(open_image(path, None), path)
        _require_same_proportions(file, (classes.shape[0], classes.shape[1]), views[0].image, path)
        if self._starts_at_one:
            classes = np.where((classes == 0) | (classes == VOID), VOID, classes - 1)
        mask = Image.fromarray(classes)
        for view in views:
            mask = view.apply(mask, "nearest", OUTSIDE)
        return np.asarray(mask)


def _classes(mask: "Image", path: str) -> Array:
    values = np.atleast_3d(np.asarray(mask.convert("L") if mask.mode == "1" else mask))
    colours = values[..., : 3 if values.shape[-1] > 2 else 1]
    if (colours != colours[..., :1]).any() or mask.format == "JPEG" or path.lower().endswith((".jpg", ".jpeg")):
        raise BuildError(
            f"the mask {path} holds colours or is a JPEG, so its classes are unknown",
            fix="save it as a grey or indexed PNG, in which a pixel's value is its class",
        )
    return colours[..., 0].astype(np.int32)


def _name(written: str) -> str:
    return unicodedata.normalize("NFC", written).replace("\\", "/")


def _matched(files: Sequence[SampleFile], entries: Mapping[str, T], key: str) -> dict[str, T]:
    """Each image's entry: that of its path in the folder, or else of its last name if nothing else has that too."""
    names = {file.name: getattr(file, key) for file in files}
    counts = Counter(map(os.path.basename, names.values())) + Counter(map(os.path.basename, entries))
    short = {last: entry for name, entry in entries.items() if counts[last := os.path.basename(name)] == 2}
    found = {file: entries.get(name, short.get(os.path.basename(name))) for file, name in names.items()}
    return {file: entry for file, entry in found.items() if entry is not None}


def _require_all(data: ImageFolder, files: Sequence[SampleFile], found: Mapping[str, object]) -> None:
    if missing := [file.name for file in files if file.name not in found]:
        raise BuildError(
            f"{data.annotations} has nothing for {some_quoted(missing)}",
            where=data.where,
            fix=f"annotate every image in {data.path}, under the image's name, or remove the others",
        )


def _require_same_proportions(file: SampleFile, annotated: Size, photo: Size, path: str) -> None:
    """A photo that was scaled after it was annotated is fine. One that was turned or cropped is not."""
    if abs(annotated[0] * photo[1] - annotated[1] * photo[0]) > max(*annotated, *photo) or not all(annotated):
        raise BuildError(
            f"{file.name} is {photo[1]} by {photo[0]} upright, and {annotated[1]} by {annotated[0]} in {path}",
            fix="annotate the image as it is shown",
        )
