"""Putting a backend to work: its rules, its files and its real load."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast

from pipeline.backends.catalog import BACKENDS
from pipeline.backends.findings import Review
from pipeline.backends.shipment import Shipment

if TYPE_CHECKING:
    from pipeline.checks.trial import Trial


class Implementation(Protocol):
    """What a backend's module defines."""

    RULES: tuple[str, ...]

    def apply_rules(self, shipment: Shipment, review: Review) -> None: ...

    def write(self, shipment: Shipment, folder: Path) -> dict[str, str]: ...

    def load(self, shipment: Shipment, folder: Path, trial: "Trial | None") -> dict[str, Any]: ...

    def deploy_hint(self, shipment: Shipment) -> str: ...


def review(shipment: Shipment) -> Review:
    """Apply the backend's rules. A broken rule is part of the result; only a mistake in the target is raised."""
    found = Review(shipment.backend)
    _implementation(shipment).apply_rules(shipment, found)
    return found


def write_artifact(shipment: Shipment, folder: Path) -> dict[str, str]:
    """Write the model and the backend's own files into an empty folder. Returns each file's name and sha256."""
    return _implementation(shipment).write(shipment, folder)


def load(shipment: Shipment, folder: Path, trial: "Trial | None") -> dict[str, Any]:
    """Try the written files in the real runtime. The `verdict` is the most that was done."""
    return _implementation(shipment).load(shipment, folder, trial)


def deploy_hint(shipment: Shipment) -> str:
    return _implementation(shipment).deploy_hint(shipment)


def _implementation(shipment: Shipment) -> Implementation:
    return cast(Implementation, importlib.import_module(f"{__package__}.{BACKENDS[shipment.backend].module}"))
