"""What a job's result must look like before one from the shared cache is used. Names in it become paths."""

import re
from types import NoneType

from pipeline.jobs.orders import Result
from pipeline.plan import Kind
from pipeline.store.digest import BLOB_NAME, SHA256
from pipeline.store.forms import FILES, Absent, fits

_SKELETON = {"sha256": SHA256, "blobs": [BLOB_NAME], "flaws": dict, "operators": dict, "warnings": list}
_VERDICT = {"verdict": str}
_FORMS: dict[Kind, dict[str, object]] = {
    "fetch": {**_SKELETON, "model_sha256": SHA256, "original": (BLOB_NAME, re.compile("")), "samples": [[BLOB_NAME]]},
    "step": {**_SKELETON, "original": Absent, "changed": list, "declined": list, "renamed": dict, "facts": dict},
    "check": {"equivalence": _VERDICT, "backend": _VERDICT, "checked": (FILES, NoneType)},
    "emit": {"payload": FILES, "documents": FILES},
}


def misfit(kind: Kind, result: Result) -> str:
    """The first field that is missing or malformed, if any is."""
    return next((name for name, form in _FORMS[kind].items() if not fits(result, {name: form})), "")
