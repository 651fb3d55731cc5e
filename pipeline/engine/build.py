"""One run over a zoo: each job is found fresh, restored or run, and its outcome is kept."""

import contextlib
import time
from collections.abc import Callable

from pipeline.engine.freshness import TASKS, Freshness, JobState
from pipeline.engine.jobs.base import AnyJob, Result, Reuse, SkeletonJob
from pipeline.engine.keys import Inputs, key_of
from pipeline.engine.outcome import FRESH, Outcome, RemoteResult
from pipeline.engine.plan import task_parts
from pipeline.engine.provenance import public_result
from pipeline.engine.restore import Restorer
from pipeline.engine.workers import as_build_error
from pipeline.engine.zoo import Zoo
from pipeline.errors import BuildError
from pipeline.plugins.bytecode import drop_stale_bytecode
from pipeline.sources.redaction import redact_error
from pipeline.store.cache import SharedCache
from pipeline.store.hashes import stamp
from pipeline.util.paths import BUILD
from pipeline.util.process import ChildBug, ChildDied
from pipeline.util.turnstile import Turnstile


class Build:
    """`assess` is called for a job once those before it are done; `perform` may then be called from any thread."""

    def __init__(self, zoo: Zoo, cache: SharedCache | None) -> None:
        self.zoo = zoo
        self.cache = cache
        self.remote_result: Callable[[AnyJob], RemoteResult | None] = lambda job: None
        """Waits for a job that another machine is doing."""
        self.freshness = Freshness(zoo)
        self.restorer = Restorer(self.freshness, cache)
        self.outcomes: dict[str, Outcome] = {}
        self._states: dict[str, JobState] = {}
        self._turnstile = Turnstile()

    def assess(self, job: AnyJob) -> str:
        """Why the job must be performed, or nothing if it is fresh."""
        if not self._states:  # no job is in progress, as throughout a run with nothing to do
            return self._assess(job)
        with self._turnstile.beside_others():  # it may hash or upload large files
            return self._assess(job)

    def _assess(self, job: AnyJob) -> str:
        state = self.freshness.state(job)
        if state.reason:
            self._states[job.name] = state
        else:
            self.outcomes[job.name] = FRESH
            self.restorer.share(job)
        return state.reason

    def perform(self, job: AnyJob) -> Outcome:
        with self._turnstile.alone() if job.belongs_to_machine else self._turnstile.beside_others():
            outcome = self._settle(job, self._states[job.name])
        del self._states[job.name]
        return outcome

    def _settle(self, job: AnyJob, state: JobState) -> Outcome:
        started = time.perf_counter()
        try:
            outcome = self._perform(job, state)
        except (BuildError, OSError, ChildDied, ChildBug) as failure:
            error = _bug(failure) if isinstance(failure, ChildBug) else as_build_error(failure)
            redact_error(error, self.zoo.redactor.without_secrets)
            outcome = Outcome("failed", error.summary, error=error.at(job.where))
            self.freshness.results.pop(job.name, None)
            self.freshness.mark(job, again="it failed last time", failed=error.summary, error=error.record)
            with contextlib.suppress(OSError):
                self.zoo.journal.flush()
        self.zoo.forget_answers()
        outcome.seconds = outcome.seconds or time.perf_counter() - started
        self.outcomes[job.name] = outcome
        return outcome

    def unreached(self, job: AnyJob, otherwise: str) -> None:
        """Settle the outcome of a job that was wanted, but that the run did not come to."""
        needed = self.freshness.dependencies.leading_to(job)
        failed = next((j.name for j in needed if self.outcomes.get(j.name, FRESH).status == "failed"), None)
        if failed or self.freshness.state(job).reason:
            self.outcomes[job.name] = Outcome("blocked", f"needs {failed}, which failed" if failed else otherwise)
        else:
            self.outcomes[job.name] = FRESH

    def retire_dropped_steps(self) -> None:
        """Leave no step file of a step that the manifest no longer has, where it could pass for a current one."""
        dropped = [name for name in self.zoo.journal.tables[TASKS] if name not in self.zoo.jobs]
        in_use = {job.output for job in self.zoo.jobs.values()} if dropped else set()
        for name in dropped:
            output = self.freshness.last(name).get("output", "")
            if task_parts(name)[0] == "step" and output.startswith(f"{BUILD}/") and output not in in_use:
                self._retire(name, output)
                self.zoo.journal.put(TASKS, name, None)

    def _perform(self, job: AnyJob, state: JobState) -> Outcome:
        inputs = state.inputs
        if inputs is None:
            assert state.error
            raise state.error
        key = key_of(inputs.parts)
        forced = self.freshness.is_forced(job)
        if isinstance(job, SkeletonJob):
            self._retire(job.name, job.output)
        remote, unchecked = self.remote_result(job), ""
        if remote and (result := self._accept(job, key, remote)):
            outcome = remote.outcome
            outcome.reason = f'{state.reason} (on worker "{remote.worker}")'
        else:
            result = known = None if forced else self.restorer.restore(job, key)
            if result is None or not job.restorable:
                result, unchecked = self._run(job, inputs)
                result = public_result(result, self.zoo.redactor)
            # An artifact's warnings are about what it met in dist/, and make it no other result.
            same = known is not None and {**result, "warnings": []} == {**known, "warnings": []}
            outcome = Outcome("restored" if same else "ran", state.reason, warnings=job.warnings(result))
            if remote and not known:
                outcome.warnings.append("it ran here: the worker's result is for other inputs, or not in the cache")
        self.freshness.results[job.name] = result
        if unchecked:
            outcome.warnings.append(unchecked)
            self.zoo.journal.put(TASKS, job.name, {"again": "its new address is not checked yet", "output": job.output})
        else:
            self._keep(job, key, inputs, outcome)
        return outcome

    def _run(self, job: AnyJob, inputs: Inputs) -> tuple[Result, str]:
        """The job's result, and a warning if it had to take an old file for a new address."""
        drop_stale_bytecode(inputs.stamps)
        context, addresses = self.freshness.context, self.restorer.addresses
        new = addresses.unchecked(job)
        if offline := next(filter(None, (source.offline_setting() for source in job.sources())), ""):
            warning = new and (
                f"{new[0].shown} was not checked, as {offline} is set: the file at hand has the pinned sha256, but "
                "came from elsewhere; the next build with a network checks it"
            )
            return job.run(context, self._reuse(job, inputs, set(), offline=True)), warning or ""
        with addresses.recording(job, new):
            return job.run(context, self._reuse(job, inputs, {each.sha256 for each in new}, offline=False)), ""

    def _reuse(self, job: AnyJob, inputs: Inputs, to_download: set[str], *, offline: bool) -> Reuse:
        last = self.freshness.last(job.name)
        return Reuse(
            lambda path, sha256: sha256 not in to_download and self.restorer.bring(path, sha256),
            downloads=not last.get("download") or offline,
            last=None if self.freshness.is_forced(job) else self.freshness.last_result(job.name),
            changed_parts={name for name, _ in last.get("parts", {}).items() ^ inputs.parts.items()},
            written=self.freshness.last_files(job),
        )

    def _accept(self, job: AnyJob, key: str, remote: RemoteResult) -> Result | None:
        """The delivered result, with its files in place, if it is the one that would come out here."""
        if remote.evidence:
            self.restorer.bring(job.evidence, remote.evidence)
        if error := remote.outcome.error:
            error.details.append(f'on worker "{remote.worker}"')
            raise error
        usable = remote.key == key and remote.result and self.restorer.bring_all(job, remote.result)
        return remote.result if usable else None

    def _keep(self, job: AnyJob, key: str, inputs: Inputs, outcome: Outcome) -> None:
        if edited := next((path for path, before in inputs.stamps.items() if stamp(path) != before), None):
            # Nobody knows which version the job read, so its result serves this run only.
            outcome.warnings.append(f"{edited} changed while this ran, so the next build runs it again")
            again = {"again": f"{edited} changed while it ran", "output": job.output}
            self.zoo.journal.put(TASKS, job.name, again)
        else:
            self.freshness.record(job, key, inputs, self.freshness.results[job.name])
            self.restorer.addresses.record(job, self.freshness.results[job.name])
            self.restorer.share(job)
        self.zoo.journal.flush()

    def _retire(self, name: str, output: str) -> None:
        previous = self.freshness.last_result(name)
        self.restorer.retire(output, previous["sha256"] if previous else "")


def _bug(failure: ChildBug) -> BuildError:
    trace = str(failure)
    return BuildError(f"a fault in zoomake itself: {trace.splitlines()[-1]}", details=[trace], fix="please report it")
