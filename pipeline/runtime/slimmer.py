"""Simplifying a model file with onnxslim, which runs onnxruntime to fold constants."""

import os
from pathlib import Path

import onnx

from pipeline.runtime.libraries import refusal


def slim(given: Path, written: Path, external: bool, largest_fold: int) -> None:
    for variable in [name for name in os.environ if name.startswith("ONNXSLIM_")]:
        del os.environ[variable]  # they would change the result, and are no part of the step's key
    import onnxslim

    try:
        result = onnxslim.slim(onnx.load(given), size_threshold=largest_fold)
    except (OSError, MemoryError):
        raise
    except Exception as error:  # its errors have no common base
        failure = refusal("onnxslim fails on this model", f"{type(error).__name__}: {error}", given)
        failure.fix = "use fold_constants in place of slim"
        raise failure from None
    onnx.save(result, written, save_as_external_data=external, location=f"{written.name}.data")
