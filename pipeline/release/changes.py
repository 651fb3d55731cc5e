"""What happened to each artifact between two indexes."""

from dataclasses import dataclass
from typing import Any

from pipeline.artifact.index import Entry, Index, by_name
from pipeline.release.index_diff import causes, differing_files, effects, operator_counts


@dataclass(frozen=True, slots=True)
class Changes:
    """What happened between two indexes. Each row is one artifact, named "model/target" under the key `artifact`."""

    failed: list[dict[str, Any]]
    stale: list[dict[str, Any]]
    changed: list[dict[str, Any]]
    added: list[dict[str, Any]]
    removed: list[dict[str, Any]]
    unchanged: int


def compare_indexes(old: Index, new: Index) -> Changes:
    """A target that failed is not listed as removed: a build in a fresh checkout has no older artifact to keep."""
    before, after, failures = by_name(old["artifacts"]), by_name(new["artifacts"]), by_name(new["failures"])
    both = [name for name in after if name in before]
    changed = list(filter(None, (_change(name, before[name], after[name]) for name in both)))
    stale = [{"artifact": name, "reason": entry["stale_reason"]} for name, entry in after.items() if entry["stale"]]
    return Changes(
        failed=[{"artifact": name, "task": row["task"], "reason": row["reason"]} for name, row in failures.items()],
        stale=stale,
        changed=changed,
        added=[_brief(name, entry) for name, entry in after.items() if name not in before],
        removed=[_brief(name, entry) for name, entry in before.items() if name not in after and name not in failures],
        unchanged=len(set(both) - {row["artifact"] for row in changed + stale}),
    )


def _brief(name: str, entry: Entry) -> dict[str, Any]:
    row = {"artifact": name, "backend": entry["backend"], "bytes": entry["bytes"]}
    return row | ({"accuracy": entry["accuracy"]} if "accuracy" in entry else {})


def _change(name: str, old: Entry, new: Entry) -> dict[str, Any] | None:
    files, differences = differing_files(old, new), effects(old, new)
    if not files and not differences:
        return None
    accuracy = [old.get("accuracy"), new.get("accuracy")]
    return {
        "artifact": name,
        "files": files,
        "why": causes(old, new) if files else ["the files are the same, and their checks came out otherwise"],
        "differences": differences,
        "operators": operator_counts(old, new),
        "bytes": [old["bytes"], new["bytes"]],
    } | ({"accuracy": accuracy} if any(accuracy) else {})
