"""The `onnx` backend: a checked file, with no rules and no load."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.backends.findings import Review
from pipeline.backends.registry import MODEL_FILE
from pipeline.backends.shipment import Shipment

if TYPE_CHECKING:
    from pipeline.checks.trial import Trial

RULES: tuple[str, ...] = ()


def apply_rules(shipment: Shipment, review: Review) -> None:
    """Any valid model passes."""


def write(shipment: Shipment, folder: Path) -> dict[str, str]:
    return shipment.write_model(folder)


def load(shipment: Shipment, folder: Path, trial: "Trial | None") -> dict[str, Any]:
    return {"verdict": "rules-only"}


def deploy_hint(shipment: Shipment) -> str:
    return f'import onnx\nmodel = onnx.load("{MODEL_FILE}")'
