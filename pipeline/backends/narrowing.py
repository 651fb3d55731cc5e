"""The steps that a backend's converter carries out. The main process imports this module."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pipeline.errors import BuildError
from pipeline.manifest.model import StepUse

if TYPE_CHECKING:
    import onnx

    from pipeline.data.stream import SampleStream


@dataclass(frozen=True, slots=True)
class Narrowing:
    """A step that left its work to the converter, which must heed each parameter or refuse it."""

    step: str
    parameters: Mapping[str, Any]
    """With the defaults filled in."""

    def samples(self, model: "onnx.ModelProto") -> "SampleStream | None":
        """The calibration samples, as feeds for `model`."""
        from pipeline.data.samples import calibration_samples

        return calibration_samples(self.parameters.get("calibration"), self.parameters.get("calibration_limit"), model)


def is_left_to(backend: str, converter: Sequence[str], step: StepUse) -> bool:
    """`converter` has the steps that the backend's converter carries out."""
    return step.use in converter and step.parameters.get("backend") == backend


def narrowing_after(
    earlier: tuple[Narrowing, ...], step: StepUse, backend: str, converter: Sequence[str]
) -> tuple[Narrowing, ...]:
    """What is left to the converter once `step` has run too."""
    if step.use == "preprocess" and any(each.parameters.get("calibration") for each in earlier):
        raise BuildError(
            f"{backend} calibrates the finished model, whose inputs preprocess changes after quantize",
            fix="put quantize last, and calibrate on the inputs that the finished model takes",
        )
    return (*earlier, Narrowing(step.use, step.parameters)) if is_left_to(backend, converter, step) else earlier
