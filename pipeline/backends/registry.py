"""Where the built-in backends are, and what a build knows of any backend without importing it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.manifest.validation import Schema
from pipeline.util.paths import DATA_SUFFIX

Options = Mapping[str, Any]

STEM = "model"
MODEL_FILE = "model.onnx"
ONNXRUNTIME = ("onnxruntime", "onnxruntime-gpu")

BUILT_IN = {
    "onnx": "pipeline.backends.plain",
    "onnxruntime": "pipeline.backends.ort",
    "opencv": "pipeline.backends.opencv",
    "openvino": "pipeline.backends.openvino",
    "tensorrt": "pipeline.backends.tensorrt",
    "ax637": "pipeline.backends.axera",
    "ax650": "pipeline.backends.axera",
    "ax620e": "pipeline.backends.axera",
    "triton": "pipeline.backends.triton",
    "web": "pipeline.backends.web",
    "ncnn": "pipeline.backends.ncnn",
    "litert": "pipeline.backends.litert",
    "qnn": "pipeline.backends.qnn",
    "ethos_u": "pipeline.backends.ethos_u",
    "rknn": "pipeline.backends.rknn",
}
"""The module that declares each."""


def file_name(name: str, part: str, declared: Iterable[str]) -> str:
    """The name of a backend's file for `part`, which is empty if the model is one graph.

    The part takes the place of "model", or else is a prefix. A backend whose `declared` files lie in folders gets a
    folder for each part.
    """
    if not part:
        return name
    if any("/" in file for file in declared):
        return f"{part}/{name}"
    return f"{part}.{name.removeprefix(f'{STEM}.')}"


@dataclass(frozen=True, slots=True)
class BackendInfo:
    """The part of a declaration that is plain data, and is kept in the journal."""

    name: str
    plugin: str
    """The user's file that declares it. Empty for a built-in one."""
    home: str
    """The module that defines its function."""
    summary: str
    options: Schema
    operators: Sequence[str] | None
    """ONNX's operators that it has. None if it has no list, and takes any."""
    opsets: Sequence[int | None] | None
    own_files: Sequence[str]
    optional_files: Mapping[str, Sequence[str]]
    libraries: Sequence[str]
    optional_libraries: Mapping[str, Sequence[str]]
    runtime_libraries: Sequence[str]
    """Those whose presence or version decides the real check."""
    form: str
    converter_steps: Sequence[str]
    """These two are its `Precision`."""

    def files(self, options: Options, external_data: bool | None, part: str = "") -> tuple[str, ...]:
        """The files that are certain to be in the artifact."""
        names = [
            file_name(name, part, self.own_files)
            for name in with_optional(self.own_files, self.optional_files, options)
        ]
        has_data = external_data and not self.plugin
        return (*names, *(name + DATA_SUFFIX for name in names if has_data and name.endswith(".onnx")))

    def has_converter(self, options: Options) -> bool:
        """Whether code other than zoomake's makes the model's files. NumPy only saves samples."""
        return bool(self.plugin or self.converter_steps or set(self.writer_libraries(options)) - {"numpy"})

    def writer_libraries(self, options: Options) -> tuple[str, ...]:
        """The libraries, beyond onnx, whose versions shape the artifact's bytes."""
        return with_optional(self.libraries, self.optional_libraries, options)


def with_optional(always: Sequence[str], by_option: Mapping[str, Sequence[str]], options: Options) -> tuple[str, ...]:
    """The names in `always`, and those that come with an option that is set."""
    return (*always, *(name for option, names in by_option.items() if options.get(option) for name in names))
