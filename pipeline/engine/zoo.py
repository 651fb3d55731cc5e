"""A zoo opened for work: its manifest, its jobs, and what earlier builds recorded.

The zoo is the current folder, as it is for doit.
"""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from pipeline.api import Changes
from pipeline.backends.registry import BACKENDS
from pipeline.engine.code import Code
from pipeline.engine.plan import plan_jobs
from pipeline.engine.step_registry import Catalog, StepInfo, built_in_names
from pipeline.engine.workers import Workers
from pipeline.errors import from_os_error
from pipeline.manifest.document import read_document
from pipeline.manifest.load import Vocabulary, load_manifest, local_paths, step_names
from pipeline.manifest.model import Manifest, StepUse
from pipeline.store.files import remove
from pipeline.store.hashes import FileHashes
from pipeline.store.journal import Journal
from pipeline.store.lock import build_lock
from pipeline.util.paths import JOURNAL, SCRATCH, STATE


class Zoo:
    def __init__(self, journal: Journal, workers: Workers, manifest: Manifest | None) -> None:
        """`manifest` stands in for the folder's own."""
        self.journal = journal
        self.workers = workers
        self.hashes = FileHashes(journal)
        self.code = Code(journal, self.hashes)
        self.catalog = Catalog(journal, self.code, workers)
        self.steps: dict[str, StepInfo] = {}
        if manifest:
            self._describe_steps({job.step.use for job in plan_jobs(manifest).values() if job.step}, manifest.plugins)
        self.manifest = manifest or self._read_manifest()
        self.jobs = plan_jobs(self.manifest)

    def changes(self, step: StepUse) -> Changes:
        """How far the step may move the model's results."""
        return step.parameters["changes"] if step.use == "command" else self.steps[step.use].changes

    def _read_manifest(self) -> Manifest:
        document = read_document(Path())
        with self.hashes.prefetching(local_paths(document)):  # describing may have to wait for a worker to start
            self._describe_steps(step_names(document), document.get("zoo", {}).get("plugins", ()))
        # The unused steps matter only as the nearest names to a misspelt one.
        names = [*built_in_names(), *self.steps]
        schemas = {name: self.steps[name].schema if name in self.steps else {} for name in names}
        options = {name: backend.options for name, backend in BACKENDS.items()}
        return load_manifest(document, Vocabulary(schemas, options))

    def _describe_steps(self, used: set[str], plugins: Iterable[str]) -> None:
        self.steps = self.catalog.describe(used.intersection(built_in_names()), list(dict.fromkeys(plugins)))


@contextlib.contextmanager
def open_zoo(*, writable: bool, manifest: Manifest | None = None, workers: Workers | None = None) -> Iterator[Zoo]:
    """A zoo that is `writable` is locked meanwhile. Any other leaves the folder as it finds it."""
    with contextlib.ExitStack() as stack:
        try:
            workers = stack.enter_context(contextlib.closing(workers or Workers.for_this_zoo()))
            if writable:
                stack.enter_context(build_lock(Path(STATE)))
                stack.callback(remove, Path(SCRATCH))
                remove(Path(SCRATCH))
            journal = stack.enter_context(contextlib.closing(Journal(Path(JOURNAL), writable=writable)))
            stack.callback(workers.close)
            zoo = Zoo(journal, workers, manifest)
        except OSError as error:
            raise from_os_error(error) from None
        yield zoo
