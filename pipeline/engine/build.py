"""One run over a zoo: each job is found fresh, restored or run, and its outcome is kept."""

import contextlib
import time
from collections.abc import Callable

from pipeline.engine.dispatch import Dispatcher
from pipeline.engine.freshness import TASKS, Ledger, Standing
from pipeline.engine.outcome import FRESH, Delivery, Outcome
from pipeline.engine.parts import Inputs, key_of
from pipeline.engine.plan import Job, task_parts
from pipeline.engine.requests import Result
from pipeline.engine.restore import Restorer
from pipeline.engine.workers import as_build_error
from pipeline.engine.zoo import Zoo
from pipeline.errors import BuildError
from pipeline.store.cache import SharedCache
from pipeline.store.hashes import stamp
from pipeline.util.paths import BUILD
from pipeline.util.process import ChildBug, ChildDied


class Build:
    """`assess` is called for a job once those before it are done; `perform` may then be called from any thread."""

    def __init__(self, zoo: Zoo, cache: SharedCache | None) -> None:
        self.zoo = zoo
        self.cache = cache
        self.delivery: Callable[[Job], Delivery | None] = lambda job: None
        """Waits for a job that another machine is doing."""
        self.ledger = Ledger(zoo)
        self.restorer = Restorer(self.ledger, cache)
        self.outcomes: dict[str, Outcome] = {}
        self._dispatcher = Dispatcher(self.ledger, self.restorer)
        self._standings: dict[str, Standing] = {}

    def assess(self, job: Job) -> str:
        """Why the job must be performed, or nothing if it is fresh."""
        standing = self.ledger.standing(job)
        if standing.reason:
            self._standings[job.name] = standing
        else:
            self.outcomes[job.name] = FRESH
            self.restorer.share(job)
        return standing.reason

    def perform(self, job: Job) -> Outcome:
        started = time.perf_counter()
        standing = self._standings.pop(job.name)
        try:
            outcome = self._perform(job, standing)
        except (BuildError, OSError, ChildDied, ChildBug) as failure:
            error = _bug(failure) if isinstance(failure, ChildBug) else as_build_error(failure)
            outcome = Outcome("failed", error.summary, error=error.at(job.where))
            self.ledger.results.pop(job.name, None)
            self.ledger.mark(job, again="it failed last time", failed=error.summary)
            with contextlib.suppress(OSError):
                self.zoo.journal.flush()
        outcome.seconds = outcome.seconds or time.perf_counter() - started
        self.outcomes[job.name] = outcome
        return outcome

    def unreached(self, job: Job, otherwise: str) -> None:
        """Settle the outcome of a job that was wanted, but that the run did not come to."""
        needed = self.ledger.links.leading_to(job)
        failed = next((j.name for j in needed if self.outcomes.get(j.name, FRESH).status == "failed"), None)
        if failed or self.ledger.standing(job).reason:
            self.outcomes[job.name] = Outcome("blocked", f"needs {failed}, which failed" if failed else otherwise)
        else:
            self.outcomes[job.name] = FRESH

    def retire_dropped_steps(self) -> None:
        """Leave no step file of a step that the manifest no longer has, where it could pass for a current one."""
        dropped = [name for name in self.zoo.journal.tables[TASKS] if name not in self.zoo.jobs]
        in_use = {job.output for job in self.zoo.jobs.values()} if dropped else set()
        for name in dropped:
            output = self.ledger.last(name).get("output", "")
            if task_parts(name)[0] == "step" and output.startswith(f"{BUILD}/") and output not in in_use:
                self._retire(name, output)
                self.zoo.journal.put(TASKS, name, None)

    def _perform(self, job: Job, standing: Standing) -> Outcome:
        inputs = standing.inputs
        if inputs is None:
            assert standing.error
            raise standing.error
        key, last = key_of(inputs.parts), self.ledger.last(job.name)
        forced = self.ledger.is_forced(job)
        if job.writes_skeleton:
            self._retire(job.name, job.output)
        delivery = self.delivery(job)
        if delivery and (result := self._accept(job, key, delivery)):
            outcome = delivery.outcome
            outcome.reason = f'{standing.reason} (on worker "{delivery.worker}")'
        else:
            result = known = None if forced else self.restorer.restore(job, key)
            if result is None or job.kind == "emit":
                result = self._dispatcher.run(job, inputs, forced=forced, download=bool(last.get("download")))
            outcome = Outcome("restored" if result == known else "ran", standing.reason, warnings=_warnings(result))
            if delivery and not known:
                outcome.warnings.append("it ran here: the worker's result is for other inputs, or not in the cache")
        self.ledger.results[job.name] = result
        self._keep(job, key, inputs, outcome)
        return outcome

    def _accept(self, job: Job, key: str, delivery: Delivery) -> Result | None:
        """The delivered result, with its files in place, if it is the one that would come out here."""
        if delivery.evidence:
            self.restorer.bring(job.evidence, delivery.evidence)
        if error := delivery.outcome.error:
            error.details.append(f'on worker "{delivery.worker}"')
            raise error
        usable = delivery.key == key and delivery.result and self.restorer.bring_all(job, delivery.result)
        return delivery.result if usable else None

    def _keep(self, job: Job, key: str, inputs: Inputs, outcome: Outcome) -> None:
        if edited := next((path for path, before in inputs.stamps.items() if stamp(path) != before), None):
            # Nobody knows which version the job read, so its result serves this run only.
            outcome.warnings.append(f"{edited} changed while this ran, so the next build runs it again")
            again = {"again": f"{edited} changed while it ran", "output": job.output}
            self.zoo.journal.put(TASKS, job.name, again)
        else:
            self.ledger.record(job, key, inputs, self.ledger.results[job.name])
            self.restorer.share(job)
        self.zoo.journal.flush()

    def _retire(self, name: str, output: str) -> None:
        previous = self.ledger.last_result(name)
        self.restorer.retire(output, previous["sha256"] if previous else "")


def _warnings(result: Result) -> list[str]:
    equivalence = result.get("equivalence", {})
    unverified = [f"unverified: {equivalence.get('reason')}"] if equivalence.get("verdict") == "unverified" else []
    return [*result.get("warnings", ()), *unverified, *result.get("backend", {}).get("warnings", ())]


def _bug(failure: ChildBug) -> BuildError:
    trace = str(failure)
    return BuildError(f"a fault in zoomake itself: {trace.splitlines()[-1]}", details=[trace], fix="please report it")
