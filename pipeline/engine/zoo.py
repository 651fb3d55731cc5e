"""A zoo opened for work: its manifest, its jobs, and what earlier builds recorded.

The zoo is the current folder, as it is for doit.
"""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path

from pipeline.backends.registry import BackendInfo
from pipeline.engine.backend_registry import BackendRegistry
from pipeline.engine.code import Code, built_in_names
from pipeline.engine.jobs.emit import EmitJob
from pipeline.engine.jobs.step import StepJob
from pipeline.engine.plan import plan_jobs
from pipeline.engine.resources import Resources
from pipeline.engine.step_registry import StepInfo, StepRegistry
from pipeline.engine.workers import Workers
from pipeline.errors import from_os_error
from pipeline.manifest.document import read_document
from pipeline.manifest.load import Vocabulary, load_manifest, local_paths, step_names
from pipeline.manifest.model import Manifest
from pipeline.onnx_io.limits import is_oversized
from pipeline.store.files import remove
from pipeline.store.hashes import FileHashes
from pipeline.store.journal import Journal
from pipeline.store.lock import build_lock
from pipeline.util.paths import JOURNAL, SCRATCH, STATE


class Zoo(Resources):
    def __init__(self, journal: Journal, workers: Workers, manifest: Manifest | None) -> None:
        """`manifest` stands in for the folder's own."""
        hashes = FileHashes(journal)
        code = Code(journal, hashes)
        registry = StepRegistry(journal, code, workers)
        if manifest:
            backends = BackendRegistry(journal, code, workers, manifest.plugins)
            used = {job.step.use for job in plan_jobs(manifest, backends).values() if isinstance(job, StepJob)}
            steps = registry.describe(used, manifest.plugins)
        else:
            document = read_document(Path())
            models = itertools.filterfalse(is_oversized, local_paths(document))
            with hashes.prefetching(models):  # describing may have to wait for a worker to start
                plugins = document.get("zoo", {}).get("plugins", ())
                steps = registry.describe(step_names(document), plugins)
                backends = BackendRegistry(journal, code, workers, plugins)
                manifest = load_manifest(document, _vocabulary(steps, backends))
        super().__init__(journal, workers, hashes, code, steps, backends, manifest)
        self.jobs = plan_jobs(manifest, backends)
        self.artifacts = {job.output: job for job in self.jobs.values() if isinstance(job, EmitJob)}
        """The emit job of each artifact, by its folder."""
        for job in self.artifacts.values():
            if job.target.files or job.model.parts:
                job.require_distinct_names(self)


def _vocabulary(steps: Mapping[str, StepInfo], backends: Mapping[str, BackendInfo]) -> Vocabulary:
    # The unused steps matter only as the nearest names to a misspelt one.
    schemas = {name: steps[name].schema if name in steps else {} for name in (*built_in_names(), *steps)}
    return Vocabulary(schemas, backends)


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
