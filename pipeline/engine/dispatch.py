"""Running one job in a worker: putting its order together, and noting the files that it wrote."""

import os
from pathlib import Path
from typing import Any

from pipeline.checks.chain import Chain, Stage
from pipeline.engine.freshness import Ledger
from pipeline.engine.keys import PROVENANCE, VERDICTS
from pipeline.engine.parts import Inputs
from pipeline.engine.plan import Job, blob_file, downloads
from pipeline.engine.provenance import describe_origin
from pipeline.engine.requests import Cargo, CheckOrder, EmitOrder, FetchOrder, Result, StepOrder
from pipeline.engine.restore import Restorer
from pipeline.engine.results import outputs
from pipeline.manifest.model import PathSource, Verify
from pipeline.store.digest import hash_bytes
from pipeline.util.paths import SCRATCH
from pipeline.util.settings import is_on


class Dispatcher:
    def __init__(self, ledger: Ledger, restorer: Restorer) -> None:
        self._ledger = ledger
        self._restorer = restorer
        self._zoo = ledger.zoo
        self._results = ledger.results

    def run(self, job: Job, inputs: Inputs, *, forced: bool, download: bool) -> Result:
        """With `forced` no earlier file is reused, save a verified download. With `download` not even that."""
        if job.kind == "fetch":
            result = self._fetch(job, download and not is_on("ZOOMAKE_OFFLINE"))
        elif job.kind == "step":
            result = self._step(job)
        elif job.kind == "check":
            result = self._check(job)
        else:
            result = self._emit(job, None if forced else self._in_place(job, inputs))
        inherited = outputs(job.parent, self._results[job.parent.name]) if job.step and job.parent else {}
        for path, sha256 in outputs(job, result).items():
            if path not in inherited:
                self._zoo.hashes.note(path, sha256)
        return result

    def _fetch(self, job: Job, download: bool) -> Result:
        source, hashes = job.model.source, self._zoo.hashes
        present: dict[str, str] = {}
        hashed: dict[str, tuple[str, str]] = {}
        pinned = downloads(job.model)
        if isinstance(source, PathSource):
            for path in self._ledger.keys.local_files(source):
                stamp, sha256 = hashes.stamped(path)
                if hashes.of(blob_file(job.model, sha256)) == sha256:
                    present[os.path.normpath(path)] = sha256
                elif hashes.cached(path, stamp):
                    hashed[os.path.normpath(path)] = stamp, sha256
        elif not download:
            present = {pin: pin for path, pin in pinned.items() if self._restorer.bring(path, pin)}
        result = self._call(job, FetchOrder(source, job.output, present, _scratch(job), hashed))
        if pinned:
            hashes.note(*next(iter(pinned.items())))  # an archive is no output, but another model may want it
        return result

    def _step(self, job: Job) -> Result:
        assert job.step and job.parent
        plugin, flaws = self._zoo.steps[job.step.use].plugin, self._results[job.parent.name]["flaws"]
        order = StepOrder(
            job.step.use, plugin, job.step.parameters, job.parent.output, job.output, flaws, _scratch(job)
        )
        return self._call(job, order)

    def _check(self, job: Job) -> Result:
        assert job.target
        chain = self._chain(job, job.target.verify) if job.target.verify else None
        strict, alone = self._zoo.manifest.require_verified, self._zoo.workers.one_at_a_time
        return self._call(job, CheckOrder(self._cargo(job), chain, strict, _scratch(job), alone))

    def _emit(self, job: Job, in_place: dict[str, str] | None) -> Result:
        assert job.parent
        checks = dict(self._results[job.parent.name])
        checked = checks.pop("checked")
        origin = describe_origin(self._zoo, job, self._results, self._ledger.keys.libraries)
        in_place = in_place if checked in (None, in_place) else None
        order = EmitOrder(self._cargo(job.parent), _scratch(job.parent), job.output, checked, in_place, origin, checks)
        return self._call(job, order)

    def _in_place(self, job: Job, inputs: Inputs) -> dict[str, str] | None:
        """The artifact's present files, if only the documents beside them are out of date."""
        last = self._ledger.last(job.name)
        result = self._ledger.last_result(job.name)
        ignored = {PROVENANCE: "", VERDICTS: ""}
        if not result or last["parts"] | ignored != inputs.parts | ignored:
            return None
        damaged = self._ledger.damage(outputs(job, result | {"documents": {}}))
        return None if damaged else dict(result["payload"])

    def _cargo(self, check: Job) -> Cargo:
        assert check.target and check.parent
        target, original = check.target, self._results[check.parent.name].get("original")
        original = f"{check.folder}/{original}" if original else ""
        return Cargo(target.backend, check.parent.output, original, target.options, target.allow, target.external_data)

    def _chain(self, check: Job, verify: Verify) -> Chain:
        assert check.target
        fetch, *steps, _ = check.chain()
        source = self._results[fetch.name]
        return Chain(
            source=Path(fetch.output),
            source_sha256=source["sha256"],
            stages=tuple(map(self._stage, steps)),
            verify=verify,
            samples=tuple(tuple(Path(check.folder, name) for name in sample) for sample in source["samples"]),
            evidence=Path(check.evidence),
        )

    def _stage(self, job: Job) -> Stage:
        assert job.step
        result, changes = self._results[job.name], self._zoo.changes(job.step)
        return Stage(job.label, job.step.use, Path(job.output), changes, result["renamed"], result["facts"])

    def _call(self, job: Job, order: FetchOrder | StepOrder | CheckOrder | EmitOrder) -> dict[str, Any]:
        verified = any(target.verify for target in job.model.targets)
        result: Result = self._zoo.workers.call(order.run, runtime_soon=verified)
        return result


def _scratch(job: Job) -> str:
    return f"{SCRATCH}/{hash_bytes(job.name.encode())[:24]}"
