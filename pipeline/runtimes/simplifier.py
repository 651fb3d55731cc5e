"""Simplifying a model file with onnxslim, which runs onnxruntime to fold constants."""

import os
from pathlib import Path

import onnx

from pipeline.runtimes.refusal import refusing
from pipeline.util.paths import DATA_SUFFIX


def slim(given: Path, written: Path, external: bool, largest_fold: int) -> None:
    for variable in [name for name in os.environ if name.startswith("ONNXSLIM_")]:
        del os.environ[variable]  # they would change the result, and are no part of the step's key
    import onnxslim

    with refusing("onnxslim fails on this model", given, "use fold_constants in place of slim"):
        result = onnxslim.slim(onnx.load(given), size_threshold=largest_fold)
    onnx.save(result, written, save_as_external_data=external, location=written.name + DATA_SUFFIX)
