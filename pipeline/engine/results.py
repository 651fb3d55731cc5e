"""A job's result: the files that it consists of, and the form that one from the shared cache must have."""

import re
from types import NoneType

from pipeline.engine.plan import Job, Kind
from pipeline.engine.requests import Result
from pipeline.store.digest import BLOB_NAME, BLOB_SUFFIX, SHA256
from pipeline.store.json_spec import FILES, Absent, is_valid

_SKELETON = {"sha256": SHA256, "blobs": [BLOB_NAME], "flaws": dict, "operators": dict, "warnings": list}
_VERDICT = {"verdict": str}
_FORMS: dict[Kind, dict[str, object]] = {
    "fetch": {**_SKELETON, "model_sha256": SHA256, "original": (BLOB_NAME, re.compile("")), "samples": [[BLOB_NAME]]},
    "step": {**_SKELETON, "original": Absent, "changed": list, "declined": list, "renamed": dict, "facts": dict},
    "check": {"equivalence": _VERDICT, "backend": _VERDICT, "checked": (FILES, NoneType)},
    "emit": {"payload": FILES, "documents": FILES},
}


def misfit(kind: Kind, result: Result) -> str:
    """The first field that is missing or malformed, if any is. Names in a result become paths, so they are strict."""
    return next((name for name, form in _FORMS[kind].items() if not is_valid(result, {name: form})), "")


def outputs(job: Job, result: Result) -> dict[str, str]:
    """The files that a result consists of, with their hashes. Blobs come before the skeleton that needs them."""
    if job.kind == "check":
        return {}
    if job.kind == "emit":
        return {f"{job.output}/{name}": sha256 for name, sha256 in (result["payload"] | result["documents"]).items()}
    return {f"{job.folder}/{name}": name.removesuffix(BLOB_SUFFIX) for name in blobs(result)} | {
        job.output: result["sha256"]
    }


def blobs(result: Result) -> list[str]:
    """The names of the blobs that the result of a fetch or a step needs."""
    if "original" not in result:
        return list(result["blobs"])
    samples = [name for sample in result["samples"] for name in sample]
    return [*result["blobs"], *filter(None, [result["original"]]), *samples]


def stored_files(job: Job, result: Result) -> dict[str, str]:
    """An artifact is never stored: it is written again from its step file, so weights are kept once."""
    return {} if job.kind == "emit" else outputs(job, result)
