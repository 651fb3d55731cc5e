"""A model on its way to a backend."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from pipeline.backends.registry import MODEL_FILE
from pipeline.onnx_io.writer import write_model
from pipeline.store.digest import copy_hashing


@dataclass(frozen=True, slots=True)
class Shipment:
    backend: str
    model: onnx.ModelProto
    """The skeleton that was read from `skeleton`. Its weights are in that file's folder."""
    skeleton: Path
    original: Path | None
    """A single-file source that no step has touched."""
    options: Mapping[str, Any]
    """With the defaults filled in. Paths can be opened as they stand."""
    allow: tuple[str, ...]
    external_data: bool | None

    def write_model(self, folder: Path) -> dict[str, str]:
        """Write the complete ONNX model into `folder`. Returns each file's name and sha256."""
        if self.original and not self.external_data:
            return {MODEL_FILE: copy_hashing(self.original, folder / MODEL_FILE)}
        return write_model(self.model, self.skeleton.parent, folder / MODEL_FILE, self.external_data)
