"""TensorRT-RTX's parser and builder, which need no GPU."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from pipeline.runtimes.refusal import refusal

_ERRORS_SHOWN = 3
_NO_KERNEL = ("has no runners", "not supported by a dedicated kernel")
_NO_INT8_KERNEL = "CHECK(dtype == myelinTypeFloat || dtype == myelinTypeHalf || dtype == myelinTypeBF16"


@cache
def _logger() -> Any:
    """Keeps the errors. The library holds on to the first logger that it is given, so there is only one."""
    import tensorrt_rtx_bindings as trt

    class Logger(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.errors: list[str] = []

        def log(self, severity: int, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR) and "cudaError 35" not in message:  # that one says "no driver"
                self.errors.append(message)

    return Logger()


def version() -> str:
    import tensorrt_rtx_bindings as trt

    return str(trt.__version__)


def check(path: Path, part: bytes | None, profile: Mapping[str, Sequence[Sequence[int]]] | None) -> str:
    """Parse the model at `path`, or a `part` of it that uses its weights; given a `profile`, build it as well.

    Returns why a build that was asked for could not be tried, or nothing. Raises `Refused`.
    """
    import tensorrt_rtx_bindings as trt

    logger = _logger()
    builder = trt.Builder(logger)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger)
    if not (parser.parse_from_file(str(path)) if part is None else parser.parse(part, str(path))):
        errors = [parser.get_error(index) for index in range(parser.num_errors)]
        words = dict.fromkeys(_describe(error.node_operator(), error.node_name(), error.desc()) for error in errors)
        raise refusal(f"TensorRT-RTX {version()} cannot parse the model", "; ".join(list(words)[:_ERRORS_SHOWN]), path)
    if profile is None:
        return ""
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    if sizes := [tensor.name for tensor in inputs if tensor.is_shape_tensor and tensor.name not in profile]:
        return f'the values of input "{sizes[0]}" decide a shape, and the profile does not give them'
    config = builder.create_builder_config()
    if profile:
        ranges = builder.create_optimization_profile()
        for tensor in inputs:
            if tensor.name in profile:
                (ranges.set_shape_input if tensor.is_shape_tensor else ranges.set_shape)(
                    tensor.name, *profile[tensor.name]
                )
        config.add_optimization_profile(ranges)
    logger.errors.clear()
    if builder.build_serialized_network(network, config) is not None:
        return ""
    error = refusal(
        f"TensorRT-RTX {version()} cannot build the model", "; ".join(logger.errors[:_ERRORS_SHOWN]), path, loaded=True
    )
    if any(_NO_INT8_KERNEL in message for message in logger.errors):
        return "RTX has no kernel for a layer in INT8, which is no verdict on full TensorRT"
    if any(words in message for message in logger.errors for words in _NO_KERNEL):
        return f"RTX has no kernel for one of its layers ({error.details[0]})"
    raise error


def _describe(operator: str, name: str, description: str) -> str:
    node = f'{operator} "{name}"' if name else operator
    return f"{node}: {description}" if node else description
