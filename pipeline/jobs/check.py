"""The check job: the backend's rules, then the equivalence and the real load, on the very files that will ship."""

from pathlib import Path

from pipeline.backends import drive
from pipeline.errors import BuildError
from pipeline.jobs.emit import shipment_of, write_stage
from pipeline.jobs.orders import CheckOrder, Result
from pipeline.store.files import remove


def check(order: CheckOrder) -> Result:
    shipment = shipment_of(order.cargo)
    review = drive.review(shipment)
    if error := review.error():
        raise error
    backend = {"verdict": "rules-only", "name": shipment.backend} | review.record()
    if order.chain is None:
        return {"equivalence": {"verdict": "skipped"}, "backend": backend, "checked": None}
    from pipeline.checks.equivalence import check_equivalence  # not needed where verify = false

    stage = Path(order.stage)
    try:
        files = write_stage(shipment, stage)
        equivalence = check_equivalence(
            order.chain, stage / "model.onnx" if "model.onnx" in files else shipment.skeleton
        )
        if order.require_verified and equivalence.record["verdict"] == "unverified":
            raise BuildError(
                "the artifact is unverified, and the zoo has require_verified = true",
                details=[equivalence.record["reason"]],
                fix="make the check possible, or give this target verify = false",
            )
        loaded = drive.load(shipment, stage, equivalence.trial)
    except BaseException:
        remove(stage)
        raise
    notes = [*backend.get("notes", ()), *loaded.get("notes", ())]
    return {"equivalence": equivalence.record, "backend": backend | loaded | {"notes": notes}, "checked": files}
