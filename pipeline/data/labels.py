"""Classes, from the folders that samples lie in or from a table's column. Doubtful ones are refused."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.data.folder import SampleFile, class_folders
from pipeline.data.side_files import interpreting, settings
from pipeline.errors import BuildError
from pipeline.manifest.data_kinds import CONFIG, DataSet
from pipeline.onnx_io.weights import Array
from pipeline.util.text import some_quoted

_NUMBER = re.compile(r"\+?([0-9]{1,18})(?:\.0*)?")  # a label is an int64, which a spreadsheet may save as 1.0
OR_UNLABELLED = "or say labels = false, to score the agreement with the source"


@dataclass(frozen=True)
class Labels:
    """A problem matters only to a metric that needs labels."""

    values: Array | None = None
    problem: BuildError | None = None
    folders: int = 0
    """How many class folders there are, if the values are their sorted positions."""


def doubtful(data: DataSet, what: str, fix: str) -> Labels:
    return Labels(problem=BuildError(what, where=data.where, fix=f"{fix}; {OR_UNLABELLED}"))


def folder_labels(data: DataSet, files: Sequence[SampleFile]) -> Labels:
    """Each sample's class, by the topmost sub-folder that it lies in."""
    strays = [file.name for file in files if "/" not in file.name]
    if not data.labels or len(strays) == len(files):
        return Labels()
    if strays:
        what = f"{data.path} has class folders, and {some_quoted(strays)} outside them"
        return doubtful(data, what, "move each such file into its class's folder, or remove it")
    folders = [file.name.partition("/")[0] for file in files]
    used, names = sorted(set(folders)), class_names(data)
    known = {folder: label for folder in used if (label := class_of(folder, names)) is not None}
    if len(known) == len(used):
        return Labels(np.array([known[folder] for folder in folders], np.int64))
    if known:
        others = some_quoted(folder for folder in used if folder not in known)
        what = f"in {data.path}, {some_quoted(known)} can be read as a class, and {others} cannot"
        return doubtful(data, what, "name every folder by its class's number, or as config.json does")
    if empty := [folder for folder in class_folders(data) if folder not in used]:
        what = (
            f"the folder {some_quoted(empty)} in {data.path} has no samples, so the later classes' numbers are in doubt"
        )
        return doubtful(data, what, "put samples into it, or name the folders by their classes' numbers")
    position = {folder: index for index, folder in enumerate(used)}
    return Labels(np.array([position[folder] for folder in folders], np.int64), folders=len(used))


def class_names(data: DataSet) -> dict[str, int]:
    """From config.json. ImageNet's "tabby, tabby cat" answers to either name, unless another class does too."""
    whole, synonyms = defaultdict(set), defaultdict(set)
    with interpreting(data.side_files.get(CONFIG, ""), "a model's configuration"):
        for number, name in (settings(data, CONFIG).get("id2label") or {}).items():
            whole[_plain(str(name))].add(int(number))
            for synonym in str(name).split(","):
                synonyms[_plain(synonym)].add(int(number))
    return {name: min(numbers) for name, numbers in (synonyms | whole).items() if len(numbers) == 1}


def class_of(label: str, names: dict[str, int]) -> int | None:
    """A number is the class itself, unless the model has numbers for names, as a rating from 1 to 5 does."""
    number = _NUMBER.fullmatch(label.strip())
    if not number:
        return names.get(_plain(label))
    return names.get(str(int(number[1])), int(number[1])) if all(map(str.isdecimal, names)) else int(number[1])


def _plain(name: str) -> str:
    return " ".join(name.casefold().replace("_", " ").split())
