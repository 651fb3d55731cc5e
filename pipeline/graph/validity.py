"""ONNX's full check, and telling an error that a step caused from one that the model already had."""

import re
from collections import Counter
from pathlib import Path

import onnx

from pipeline.graph.inference import INFERENCE_ERRORS, strict_error

_FAILED_OPERATOR = re.compile(r"\(op_type:\s*(\w+)")
_FALSE_DECLARATION = re.compile(r"Inferred shape and existing shape differ.*")
_STRUCTURE, _INFERENCE = "structure", "inference"

Flaws = dict[str, str]
"""The checker's messages: on the structure, and on types and shapes. Empty for a valid model."""


def find_flaws(path: Path) -> Flaws:
    try:
        onnx.checker.check_model(path, full_check=True)
    except onnx.shape_inference.InferenceError as error:
        return {_INFERENCE: _message(error, path)}
    except INFERENCE_ERRORS as error:
        return {_STRUCTURE: _message(error, path), **_inference_flaws(path)}
    return {}


def new_flaw(before: Flaws, after: Flaws) -> str:
    """The message of a flaw that an edit brought in, or nothing.

    Messages quote names, which edits change. So a flaw counts as new if it is of a new sort or hits more operators. A
    false shape belongs to its tensor, though, and is the same flaw whichever operator now writes that.
    """
    for sort, message in after.items():
        if sort not in before:
            return message
        old, new = _failures(before[sort]), _failures(message)
        if _operators(new - old) - _operators(old - new):
            gone = Counter(shape for _, shape in (old - new).elements() if shape)
            moved = Counter(shape for _, shape in (new - old).elements())
            if moved - gone:
                return message
    return ""


def _failures(message: str) -> Counter[tuple[str, str]]:
    """Each failed operator, with how its output's declared shape is false if that is the cause."""
    return Counter(
        (operator, "".join(_FALSE_DECLARATION.findall(line)))
        for line in message.splitlines()
        for operator in _FAILED_OPERATOR.findall(line)
    )


def _operators(failures: Counter[tuple[str, str]]) -> Counter[str]:
    return Counter(operator for operator, _ in failures.elements())


def _inference_flaws(path: Path) -> Flaws:
    error = strict_error(path.read_bytes())
    return {_INFERENCE: _message(error, path)} if error else {}


def _message(error: Exception | str, path: Path) -> str:
    return str(error).replace(f"{path.parent}/", "").strip()
