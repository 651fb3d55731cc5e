"""A data set as a value, which a manifest may give in place of an `.npz` file's path. There is a class a kind."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import ClassVar

DATA_PREFIX = "data:"
TOKENIZER, VOCABULARY = "tokenizer.json", "vocab.json"
PREPROCESSOR, CONFIG, GENERATION_CONFIG = "preprocessor_config.json", "config.json", "generation_config.json"


@dataclass(frozen=True)
class DataSet:
    """A `[data.NAME]` table. It stands wherever the manifest says "data:NAME"."""

    kind: ClassVar[str]
    """The key that names its path."""
    libraries: ClassVar[tuple[str, ...]]
    """Those that shape its samples."""

    name: str
    path: str
    _: KW_ONLY
    limit: int | None = None
    labels: bool = True
    tokenizer: str = ""
    preprocessor: str = ""
    given: tuple[str, ...] = ()
    """The keys that the table has."""
    side_files: Mapping[str, str] = field(default_factory=dict)
    """The paths of those of the model's side files that it is read with, by their usual names."""
    parts: Mapping[str, str] = field(default_factory=dict)
    """Where the model has several, the path of each one's source."""
    part: str = ""
    """The one that it feeds."""

    def __str__(self) -> str:
        return DATA_PREFIX + self.name

    def __fspath__(self) -> str:
        return self.path

    @property
    def where(self) -> str:
        return f"models.toml, data.{self.name}"

    @property
    def wanted_side_files(self) -> tuple[str, ...]:
        return TOKENIZER, VOCABULARY, PREPROCESSOR, CONFIG, GENERATION_CONFIG

    @property
    def other_files(self) -> list[str]:
        """What it reads beside its own path."""
        return [*self.side_files.values(), *self.parts.values()]


@dataclass(frozen=True)
class Frames:
    """What the step `preprocess` does with the raw frames that a model takes after it."""

    scale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    swap_channels: bool
    fit: str
    """Empty if it takes frames that are fitted to the model already."""


@dataclass(frozen=True, kw_only=True)
class ImageFolder(DataSet):
    kind = "images"
    libraries = ("pillow", "pycocotools")

    scale: float = 1.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    color: str = "rgb"
    frame_color: str = ""
    fit: str = "stretch"
    crop_fraction: float = 1.0
    interpolation: str = "bilinear"
    size: tuple[int, int] | None = None
    layout: str = ""
    annotations: str = ""
    frames: Frames | None = None
    """Set where it feeds a model after `preprocess`."""

    @property
    def wanted_side_files(self) -> tuple[str, ...]:
        has_numbers = not {"scale", "mean", "std", "fit"}.isdisjoint(self.given) and not self.preprocessor
        return tuple(name for name in super().wanted_side_files if name != PREPROCESSOR or not has_numbers)

    @property
    def other_files(self) -> list[str]:
        return [*super().other_files, *filter(None, [self.annotations])]


@dataclass(frozen=True, kw_only=True)
class TextFile(DataSet):
    kind = "text"
    libraries = ("tokenizers", "jiwer")

    column: str = "text"
    label_column: str = "label"
    max_length: int | None = None


@dataclass(frozen=True, kw_only=True)
class AudioFolder(DataSet):
    kind = "audio"
    libraries = ("soundfile", "soxr", "tokenizers", "jiwer")

    language: str = ""


KINDS: dict[str, type[DataSet]] = {kind.kind: kind for kind in (ImageFolder, TextFile, AudioFolder)}

Samples = Path | DataSet
"""The type of a step's parameter that takes an `.npz` file or "data:NAME". `read_samples` opens either."""
