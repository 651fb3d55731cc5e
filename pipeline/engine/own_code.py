"""Which of zoomake's own files are in a job's key: whole folders, with each step and each backend apart.

A name here is a module or a folder, dotted from the package down. The engine and what lies above it are in no key,
since all that they decide reaches a worker as the job's parameters.
"""

import os
from pathlib import Path

from pipeline.backends.registry import BUILT_IN, ONNXRUNTIME

OWN_PACKAGE = "pipeline"
PACKAGE = str(Path(__file__).parent.parent)

_FETCH_CODE = (
    *("work.fetch", "work.unpack", "work.edit", "onnx_io", "graph.validity", "graph.interface", "graph.inference"),
    *("sources.base", "sources.local", "sources.member", "sources.archive", "sources.remote", "sources.layout"),
)
"""Only what decides a fetch's result, since an export may take hours. A download's bytes are pinned by their hash."""
STEP_CODE = (
    *("api", "errors", "util", "store", "onnx_io", "manifest", "artifact", "runtimes", "graph", "data"),
    *("plugins", "work", "sources"),
)
BACKEND_CODE = (*STEP_CODE, "checks", "measure", "backends")
"""For a job that calls a backend. `backends` stands for the files that the backends share."""
REPORT_CODE = ("util", "store", "artifact", "report")

_BACKENDS = {home.removeprefix(f"{OWN_PACKAGE}.") for home in BUILT_IN.values()}
ALL_CODE = ("", *sorted(_BACKENDS))
_BORROWED = {
    "backends.axera": ("steps.fold_log_exp",),
    "backends.ethos_u": ("backends.litert", "steps.quantize"),
    "backends.litert": ("steps.quantize",),
    "backends.tensorrt": ("steps.remove_uint8_casts",),
    "backends.triton": ("backends.ort",),
}
"""The steps and the other backends that a backend imports."""
_STEP_LIBRARIES = {
    **dict.fromkeys(("rename", "repair", "reshape_input", "set_input_shapes"), ()),
    **dict.fromkeys(("set_metadata", "set_opset", "to_fp16", "to_fp32"), ()),
    "slim": ("onnxslim",),
}


def step_libraries(step: str) -> tuple[str, ...]:
    """Those that shape a built-in step's result, beyond every step's. Most steps fold constants in onnxruntime."""
    return _STEP_LIBRARIES.get(step, ONNXRUNTIME)


def fetch_code(home: str) -> tuple[str, ...]:
    """For a job that obtains a source of the kind whose module is `home`."""
    return (*_FETCH_CODE, home.removeprefix(f"{OWN_PACKAGE}."))


def backend_code(home: str) -> tuple[str, ...]:
    """For a job that calls the built-in backend whose module is `home`, or a plug-in's if that is empty."""
    own = home.removeprefix(f"{OWN_PACKAGE}.")
    return (*BACKEND_CODE, own, *_BORROWED.get(own, ())) if own else BACKEND_CODE


def files_of(name: str) -> list[str]:
    """The files of a module or a folder, operator tables among them, by their paths in the package."""
    path = name.replace(".", "/")
    if not os.path.isdir(f"{PACKAGE}/{path}"):
        return [f"{path}.py"]
    files = []
    for entry in sorted(os.listdir(f"{PACKAGE}/{path}")):
        inner = f"{name}.{entry.removesuffix('.py')}".lstrip(".")
        if entry == "__pycache__" or entry.startswith(".") or (name == "backends" and inner in _BACKENDS):
            continue
        file = f"{path}/{entry}".lstrip("/")
        files += files_of(inner) if os.path.isdir(f"{PACKAGE}/{file}") else [file]
    return files
