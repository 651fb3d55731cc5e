"""Rockchip's compiler and simulator. This runs in their own environment."""

import contextlib
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pipeline.api import Tensors
from pipeline.runtimes.refusal import refusing
from pipeline.runtimes.session import Feed, Model


@dataclass(frozen=True)
class Recipe:
    """All that goes into a build."""

    model: Path
    config: Mapping[str, str]
    samples: Sequence[Sequence[str]]
    """The names of .npy files beside the model, in the order of its inputs. With none, it is built in FP16."""


def compile_model(recipe: Recipe, result: Path) -> None:
    """It prints where each layer runs."""
    with refusing("RKNN cannot compile the model", recipe.model):
        _require_done(_built(recipe, verbose=True).export_rknn(str(result)))


class Simulator(Model):
    """It cannot read a .rknn file, and so builds the model again. Inputs and outputs go by position there."""

    def __init__(self, recipe: Recipe, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self.name = f"Rockchip's simulator (rknn-toolkit2 {version('rknn-toolkit2')})"
        # The toolkit needs NumPy 1, and the arrays that NumPy 2 pickles name this module.
        sys.modules.setdefault("numpy._core.numeric", import_module("numpy.core.numeric"))
        self._path, self._inputs, self._outputs = recipe.model, inputs, outputs
        with refusing(f"{self.name} cannot load the model", self._path):
            self._toolkit = _built(recipe, verbose=False)
            _require_done(self._toolkit.init_runtime())

    def run(self, feed: Feed) -> Tensors:
        with refusing(f"{self.name} cannot run the model", self._path):
            results = self._toolkit.inference(
                [feed[name] for name in self._inputs], data_format=["nchw"] * len(self._inputs)
            )
            return {name: result.copy() for name, result in zip(self._outputs, results, strict=True)}

    def close(self) -> None:
        self._toolkit.release()


def _built(recipe: Recipe, *, verbose: bool) -> Any:
    with contextlib.chdir(recipe.model.parent):  # it leaves files there, and cannot read a sample's path with a space
        listing = Path("samples.txt")
        listing.write_text("".join(f"{' '.join(files)}\n" for files in recipe.samples), encoding="ascii")
        toolkit = import_module("rknn.api").RKNN(verbose=verbose)
        try:
            _require_done(toolkit.config(**recipe.config))
            _require_done(toolkit.load_onnx(recipe.model.name))
            _require_done(toolkit.build(bool(recipe.samples), listing.name if recipe.samples else None))
        except ValueError as error:  # whose message is a whole traceback
            raise ValueError(str(error).strip().rpartition("\n")[2].removeprefix("ValueError: ")) from None
    return toolkit


def _require_done(status: int | None) -> None:
    if status:
        raise RuntimeError(f"it returned {status}")
