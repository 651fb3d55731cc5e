"""The backends, their options and their files. A build with nothing to do reads this, so it imports no library."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pipeline.manifest.schema import table
from pipeline.manifest.validation import Schema
from pipeline.util.paths import DATA_SUFFIX

Options = Mapping[str, Any]

MODEL_FILE = "model.onnx"
OPTIMIZED_FILE = "model.optimized.onnx"
OPENVINO_FILES = ("model.xml", "model.bin")
TRTEXEC_SCRIPT = "trtexec.sh"
PULSAR2_SCRIPT = "pulsar2.sh"
PULSAR2_CONFIG = "pulsar2.json"
CALIBRATION_FILE = "calibration.tar"


def _nothing(options: Options) -> tuple[str, ...]:
    return ()


@dataclass(frozen=True)
class Backend:
    name: str
    summary: str
    module: str
    """The module or folder of this package that implements it, as `base.Implementation` describes."""
    option_schemas: dict[str, Schema]
    own_files: Callable[[Options], tuple[str, ...]] = _nothing
    writer_libraries: Callable[[Options], tuple[str, ...]] = _nothing
    """The distributions, beyond onnx, whose versions shape the artifact's bytes."""
    loader_libraries: tuple[str, ...] = ()
    """The distributions whose presence or version decides the real check."""
    ships_onnx: bool = True

    @property
    def implementation(self) -> str:
        return f"{__package__}.{self.module}"

    @cached_property
    def options(self) -> Schema:
        return table(self.option_schemas, title=f"{self.name} option")

    def files(self, options: Options, external_data: bool | None) -> tuple[str, ...]:
        """The files that are certain to be in the artifact."""
        names = (*([MODEL_FILE] if self.ships_onnx else []), *self.own_files(options))
        return (*names, *(name + DATA_SUFFIX for name in names if external_data and name.endswith(".onnx")))


def _flag(description: str) -> dict[str, Any]:
    return {"type": "boolean", "default": False, "description": description}


def _shapes(which: str) -> dict[str, Any]:
    return {
        "type": "object",
        "additionalProperties": {"type": "array", "items": {"type": "integer", "minimum": 0}},
        "default": {},
        "description": f"The {which} shape of each dynamic input, by its name in the artifact",
    }


def _axera(name: str) -> Backend:
    return Backend(
        name,
        f"Axera {name.upper()}: the model with its Pulsar2 config, build command and calibration archive",
        "axera",
        {
            "calibration": {
                "type": "string",
                "format": "samples",
                "description": '"data:NAME", or an .npz of samples by the names of the artifact\'s inputs',
            },
            "config": {"type": "object", "default": {}, "description": "A table merged into Pulsar2's config"},
        },
        own_files=lambda options: (
            PULSAR2_CONFIG,
            PULSAR2_SCRIPT,
            *([CALIBRATION_FILE] if options.get("calibration") else []),
        ),
        writer_libraries=lambda options: ("numpy",) if options.get("calibration") else (),
    )


ONNXRUNTIME = ("onnxruntime", "onnxruntime-gpu")
_ALL = (
    Backend("onnx", "A checked ONNX file, with no rules", "plain", {}),
    Backend(
        "onnxruntime",
        "ONNX Runtime: loaded with its default options, and run",
        "ort",
        {"optimize": _flag(f"Also write {OPTIMIZED_FILE}, the graph after the portable optimizations")},
        own_files=lambda options: (OPTIMIZED_FILE,) if options.get("optimize") else (),
        writer_libraries=lambda options: ONNXRUNTIME if options.get("optimize") else (),
        loader_libraries=ONNXRUNTIME,
    ),
    Backend(
        "opencv",
        "OpenCV DNN: a single file, run with forward()",
        "opencv",
        {},
        loader_libraries=(
            "opencv-python-headless",
            "opencv-python",
            "opencv-contrib-python-headless",
            "opencv-contrib-python",
            "opencv-python-rolling",
            "opencv",
        ),
    ),
    Backend(
        "openvino",
        "OpenVINO: model.xml and model.bin, run on the CPU",
        "openvino",
        {"fp16": _flag("Store the weights as FP16")},
        own_files=lambda options: OPENVINO_FILES,
        writer_libraries=lambda options: ("openvino",),
        loader_libraries=("openvino",),
        ships_onnx=False,
    ),
    Backend(
        "tensorrt",
        "TensorRT: the model with its trtexec command, parsed and built by TensorRT-RTX",
        "tensorrt",
        {
            "version": {"type": "integer", "enum": [10, 11], "default": 11, "description": "TensorRT's major version"},
            "min_shapes": _shapes("smallest"),
            "opt_shapes": _shapes("usual"),
            "max_shapes": _shapes("largest"),
            "plugins": {
                "type": "array",
                "items": {"type": "string"},
                "default": [],
                "description": "The paths of plug-in libraries on the machine that runs trtexec",
            },
        },
        own_files=lambda options: (TRTEXEC_SCRIPT,),
        loader_libraries=(
            "tensorrt-rtx-cu13-bindings",
            "tensorrt-rtx-cu13-libs",
            "tensorrt-rtx-cu12-bindings",
            "tensorrt-rtx-cu12-libs",
        ),
    ),
    *map(_axera, ("ax637", "ax650", "ax620e")),
)

BACKENDS: dict[str, Backend] = {backend.name: backend for backend in _ALL}
