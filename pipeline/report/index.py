"""Writing the index, the sums and the page."""

import json
from pathlib import Path

from pipeline.artifact.checks import CHECKS_FILE, Checks
from pipeline.artifact.description import ARTIFACT_FILE, is_sound, read_artifact
from pipeline.artifact.index import Index, Target, by_name, entry_of, new_index
from pipeline.engine.freshness import Freshness
from pipeline.engine.own_code import REPORT_CODE
from pipeline.engine.timings import TIMINGS, Timings
from pipeline.report.survey import Survey, survey, unreadable
from pipeline.report.terminal import warn
from pipeline.store.digest import hash_bytes, write_atomically
from pipeline.store.files import backup_path, json_bytes, read_json
from pipeline.util.paths import DIST, INDEX, INDEX_FILES, PAGE, SUMS


def refresh_index(freshness: Freshness) -> Survey:
    """Bring the index, the sums and the page up to date, unless nothing that they tell has changed."""
    found, hashes, journal = survey(freshness), freshness.zoo.hashes, freshness.zoo.journal
    documents = [hashes.of(f"{folder}/{name}") for folder in found.stale for name in (ARTIFACT_FILE, CHECKS_FILE)]
    code = freshness.zoo.code.of_own(REPORT_CODE).parts
    state = hash_bytes(
        json.dumps([found.stale, found.failures, found.unbuilt, documents, code, journal.tables[TIMINGS]]).encode()
    )
    if journal.tables["index"].get("written") != [state, *map(hashes.of, INDEX_FILES)]:
        Path(DIST).mkdir(exist_ok=True)
        ours = "written" in journal.tables["index"] or Index.__required_keys__ <= read_json(Path(INDEX)).keys()
        for path, content in _render(found, freshness).items():
            if hashes.of(path) != hash_bytes(content):
                if not ours and hashes.of(path):
                    backup = Path(path).rename(backup_path(Path(path)))
                    warn(f"{path} was not written by zoomake, and is kept as {backup.name}")
                hashes.note(path, write_atomically(Path(path), content))
        journal.put("index", "written", [state, *map(hashes.of, INDEX_FILES)])
    return found


def _render(found: Survey, freshness: Freshness) -> dict[str, bytes]:
    from pipeline.report.overview import arrange  # a run with nothing to do does not come here
    from pipeline.report.page import render_page

    artifacts, checks, failures = [], {}, by_name(found.failures)
    for folder, reason in found.stale.items():
        artifact, path = read_artifact(folder), folder.removeprefix(f"{DIST}/")
        if artifact and is_sound(artifact):
            checks[path] = Checks.read(folder)
            sha256 = freshness.zoo.hashes.of(f"{folder}/{ARTIFACT_FILE}")
            artifacts.append(entry_of(path, artifact, sha256, checks[path], reason))
        elif emit := freshness.zoo.artifacts.get(folder):
            failure = failures.setdefault(path, unreadable(emit))
            warn(f"{folder} is listed as failed: {failure['reason']}")
    index = new_index(artifacts, failures.values())
    if found.unbuilt:
        index["unbuilt"] = [Target(model=model, target=target) for model, target, _ in found.unbuilt]
    sums = [f"{sha256}  {entry['path']}/{name}\n" for entry in artifacts for name, sha256 in entry["files"].items()]
    timings = {entry["path"]: Timings(freshness).of(f"{DIST}/{entry['path']}") for entry in artifacts}
    page = render_page(arrange(artifacts, checks, index["failures"], found.unbuilt, timings))
    return {SUMS: "".join(sums).encode(), INDEX: json_bytes(index), PAGE: page}
