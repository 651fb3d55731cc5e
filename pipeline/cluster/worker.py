"""A worker's side: one model is built in a temporary zoo, and its results are left in the shared cache."""

import contextlib
import os
import tempfile
from pathlib import Path

from pipeline.cluster.bundle import Bundle, unpack
from pipeline.cluster.software import Software, installed, require_same_software
from pipeline.engine.build import Build
from pipeline.engine.jobs.base import AnyJob
from pipeline.engine.outcome import RemoteResult
from pipeline.engine.zoo import open_zoo
from pipeline.errors import BuildError
from pipeline.report.terminal import warn
from pipeline.sources.redaction import redact_error
from pipeline.store.cache import SharedCache, cache_location
from pipeline.util.process import Child

RemoteResults = dict[str, RemoteResult]


def build_model(bundle: Bundle, cache: str, software: Software) -> RemoteResults | BuildError:
    """The Dask task. A refusal is returned, since Dask would try again what is raised."""
    from distributed import get_worker

    worker = get_worker()
    name = str(worker.name)
    try:
        require_same_software(software, {name: installed(software)})  # it may have joined after the others were asked
        # A zoo is a current folder, which the threads of a worker cannot each have.
        with tempfile.TemporaryDirectory(dir=worker.local_directory) as home, contextlib.closing(Child()) as child:
            return child.call(build_in, Path(home), bundle, cache, name)
    except BuildError as error:
        return error


def build_in(home: Path, bundle: Bundle, cache: str, worker: str) -> RemoteResults:
    location = cache_location(cache) or cache
    shared = SharedCache(location, writable=True, warn=warn)
    root, manifest = unpack(bundle, home, shared)
    os.chdir(root)
    results = {}
    with open_zoo(writable=True, manifest=manifest) as zoo:
        build = Build(zoo, shared)
        for job in (zoo.jobs[name] for name in bundle.jobs):
            if job.name in bundle.forced:
                build.freshness.mark(job, forced=True)
            if all(need.name in build.freshness.results for need in job.needs):
                build.assess(job)
                results[job.name] = _perform(build, job, shared, worker)
    return results


def _perform(build: Build, job: AnyJob, cache: SharedCache, worker: str) -> RemoteResult:
    outcome = build.perform(job)
    if outcome.error:  # the client cannot tell this machine's folders
        redact_error(outcome.error, build.zoo.redactor.public)
    evidence = job.evidence and build.zoo.hashes.of(job.evidence)
    if evidence:
        cache.put_files({job.evidence: evidence})
    key = build.freshness.last(job.name).get("key", "")
    return RemoteResult(worker, outcome, key, build.freshness.results.get(job.name), evidence)
