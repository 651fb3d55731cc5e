"""A data set of images as a value, which a manifest may give in place of an `.npz` file's path."""

from dataclasses import dataclass
from pathlib import Path

DATA_PREFIX = "data:"


@dataclass(frozen=True)
class ImageFolder:
    """A `[data.NAME]` table. It stands wherever the manifest says "data:NAME"."""

    name: str
    images: str
    scale: float = 1.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    color: str = "rgb"
    fit: str = "stretch"
    limit: int | None = None
    size: tuple[int, int] | None = None
    layout: str = ""

    def __str__(self) -> str:
        return DATA_PREFIX + self.name

    def __fspath__(self) -> str:
        return self.images


Samples = Path | ImageFolder
"""The type of a step's parameter that takes an `.npz` file or "data:NAME". `read_samples` opens either."""
