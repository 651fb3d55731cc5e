"""A model's published preprocessing: its preprocessor_config.json, as the keys of a data set."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from pipeline.data.pixels import Size
from pipeline.data.side_files import as_size, interpreting, settings
from pipeline.manifest.data_kinds import CONFIG, PREPROCESSOR, ImageFolder

_RESAMPLING = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # by Pillow's numbers
_CONVNEXT_STRETCHES_FROM = 384


@dataclass(frozen=True, kw_only=True)
class ImageSettings(ImageFolder):
    """With what only a published preprocessing can say."""

    published_size: Size | None = None
    """Where neither the input nor `size` gives one."""
    edges: tuple[int, int | None] | None = None
    """Or else what the shorter side becomes, and the most that the longer may."""
    is_timm: bool = False
    """timm rounds the place of a crop to even, where transformers rounds down."""
    reduces_labels: bool = False
    """Whether the classes of a mask start at 1."""

    def size_for(self, image: Size) -> Size:
        """For an input that leaves it open."""
        if not self.edges:
            return image
        (shortest, longest), (short, long) = self.edges, sorted(image)
        wanted = shortest if not longest or shortest * long / short <= longest else longest * short / long
        sides = round(wanted), int(wanted * long / short)
        return sides if image[0] <= image[1] else sides[::-1]


def image_settings(data: ImageFolder) -> ImageSettings:
    """The data set's own keys win."""
    own = {each.name: getattr(data, each.name) for each in fields(data)}
    if PREPROCESSOR not in data.side_files:
        return ImageSettings(**own)
    table = settings(data, PREPROCESSOR)
    with interpreting(data.side_files[PREPROCESSOR], "the settings of an image processor"):
        published = _numbers(table) | (_geometry(table) if table.get("do_resize", True) else _crop_only(table))
    published["is_timm"] = "pretrained_cfg" in settings(data, CONFIG)
    published = {key: value for key, value in published.items() if key not in data.given}
    if "fit" in data.given:
        published.pop("crop_fraction", None)
    return ImageSettings(**own | published)


def _numbers(table: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {
        "scale": float(table.get("rescale_factor", 1 / 255)) if table.get("do_rescale", True) else 1.0,
        "color": "bgr" if table.get("do_flip_channel_order") else "rgb",
        "interpolation": _RESAMPLING[table.get("resample", 2)],
        "layout": "nchw",
        "reduces_labels": bool(table.get("do_reduce_labels", table.get("reduce_labels"))),
    }
    if table.get("do_normalize", "image_mean" in table):
        for key in ("mean", "std"):
            numbers = table[f"image_{key}"]
            found[key] = tuple(map(float, numbers if isinstance(numbers, list) else [numbers]))
    return found


def _geometry(table: Mapping[str, Any]) -> dict[str, Any]:
    size = table["size"]
    shortest = size.get("shortest_edge") if isinstance(size, dict) else size if isinstance(size, int) else None
    shortest = shortest and as_size(shortest)
    if (fraction := table.get("crop_pct")) and shortest:
        if not float(fraction) > 0:
            raise ValueError(f"crop_pct is {fraction}")
        crops = shortest < _CONVNEXT_STRETCHES_FROM
        return {"published_size": _size(shortest)} | (
            {"fit": "crop", "crop_fraction": float(fraction)} if crops else {}
        )
    if crop := _crop_only(table).get("published_size"):
        resized = shortest or _size(size)[0]
        return {"published_size": crop, "fit": "crop" if shortest else "stretch", "crop_fraction": crop[0] / resized}
    if isinstance(size, dict) and shortest:
        return {"edges": (shortest, size.get("longest_edge") and as_size(size["longest_edge"]))}
    if shortest and table.get("max_size"):
        return {"edges": (shortest, as_size(table["max_size"]))}
    return {"published_size": _size(size)}


def _crop_only(table: Mapping[str, Any]) -> dict[str, Any]:
    crops = table.get("do_center_crop", "crop_size" in table) and table.get("crop_size")
    return {"published_size": _size(table["crop_size"]), "fit": "crop"} if crops else {}


def _size(size: Any) -> Size:
    if isinstance(size, dict):
        size = [size["height"], size["width"]]
    height, width = map(as_size, size if isinstance(size, list) else [size, size])
    return height, width
