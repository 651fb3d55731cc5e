"""ONNX's full check, and telling an error that a step caused from one that the model already had."""

import re
from collections import Counter
from pathlib import Path

import onnx

from pipeline.graph.inference import INFERENCE_ERRORS, strict_error

_FAILED_OPERATOR = re.compile(r"\(op_type:\s*(\w+)")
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

    Messages quote names, which edits change. So a flaw counts as new if it is of a new sort or hits more operators.
    """
    for sort, message in after.items():
        if sort not in before:
            return message
        if Counter(_FAILED_OPERATOR.findall(message)) - Counter(_FAILED_OPERATOR.findall(before[sort])):
            return message
    return ""


def _inference_flaws(path: Path) -> Flaws:
    error = strict_error(path.read_bytes())
    return {_INFERENCE: _message(error, path)} if error else {}


def _message(error: Exception | str, path: Path) -> str:
    return str(error).replace(f"{path.parent}/", "").strip()
