"""The samples, and the real exports that are found outside the repository."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
import tomli

from pipeline.store.digest import blob_name
from tests.helpers import REPOSITORY

SAMPLES = REPOSITORY / "pipeline/samples"


def corpus(name):
    """A file of the folder of real exports that ZOOMAKE_CORPUS names."""
    path = Path(os.environ.get("ZOOMAKE_CORPUS", "")) / name
    if "ZOOMAKE_CORPUS" not in os.environ or not path.exists():
        pytest.skip(f"needs {name} in the folder that ZOOMAKE_CORPUS names")
    return path.resolve()


def minilm_path():
    """The file that ZOOMAKE_MINILM names, or else the download that a build of this repository left."""
    if named := os.environ.get("ZOOMAKE_MINILM"):
        return Path(named).resolve()
    manifest = tomli.loads((REPOSITORY / "models.toml").read_text())
    download = REPOSITORY / "build" / "minilm" / blob_name(manifest["models"]["minilm"]["source"]["sha256"])
    if not download.exists():
        pytest.skip("needs MiniLM: run ./doit first, or name the file in ZOOMAKE_MINILM")
    return download


def real(name):
    """MiniLM, a model of the corpus, or one of the samples."""
    if name == "minilm":
        return minilm_path()
    sample = SAMPLES / f"{name}.onnxtxt"
    return onnx.parser.parse_model(sample.read_text()) if sample.exists() else corpus(f"models/{name}.onnx")


def _noise(*shape):
    return np.random.default_rng(0).random(shape).astype(np.float32)


_TOKENS = np.int64([[101, 7592, 2088, 102, 0], [101, 2748, 102, 0, 0]])
EXPORTS = {
    "minilm": {"input_ids": _TOKENS, "attention_mask": np.int64(_TOKENS > 0), "token_type_ids": _TOKENS * 0},
    "silero-vad": {"input": _noise(3, 576), "state": _noise(2, 3, 128), "sr": np.array(16000)},
    "ultraface-rfb-320": {"input": _noise(1, 3, 240, 320)},
    "faster-rcnn-uint8": {"image": _noise(3, 96, 128)},
    "yolo11n": {"images": _noise(1, 3, 320, 320)},
}
"""Inputs for some real exports."""
