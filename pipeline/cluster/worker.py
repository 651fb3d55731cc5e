"""A worker's side: one model is built in a temporary zoo, and its results are left in the shared cache."""

import contextlib
import os
import tempfile
from pathlib import Path

from pipeline.cluster.parcel import Parcel, unpack
from pipeline.cluster.software import Software, installed, refuse_strangers
from pipeline.engine.build import Build
from pipeline.engine.outcome import Delivery
from pipeline.engine.plan import Job
from pipeline.engine.zoo import open_zoo
from pipeline.errors import BuildError
from pipeline.report.terminal import warn
from pipeline.store.cache import SharedCache, cache_location
from pipeline.util.process import Child

Deliveries = dict[str, Delivery]


def build_model(parcel: Parcel, cache: str, software: Software) -> Deliveries | BuildError:
    """The Dask task. A refusal is returned, since Dask would try again what is raised."""
    from distributed import get_worker

    worker = get_worker()
    name = str(worker.name)
    try:
        refuse_strangers(software, {name: installed(software)})  # it may have joined after the others were asked
        # A zoo is a current folder, which the threads of a worker cannot each have.
        with tempfile.TemporaryDirectory(dir=worker.local_directory) as home, contextlib.closing(Child()) as child:
            return child.call(build_in, Path(home), parcel, cache, name)
    except BuildError as error:
        return error


def build_in(home: Path, parcel: Parcel, cache: str, worker: str) -> Deliveries:
    location = cache_location(cache) or cache
    shared = SharedCache(location, writable=True, warn=warn)
    root, manifest = unpack(parcel, home, shared)
    os.chdir(root)
    deliveries = {}
    with open_zoo(writable=True, manifest=manifest) as zoo:
        build = Build(zoo, shared)
        for job in (zoo.jobs[name] for name in parcel.jobs):
            if job.name in parcel.forced:
                build.ledger.mark(job, forced=True)
            if job.parent is None or job.parent.name in build.ledger.results:
                build.assess(job)
                deliveries[job.name] = _perform(build, job, shared, worker)
    return deliveries


def _perform(build: Build, job: Job, cache: SharedCache, worker: str) -> Delivery:
    outcome = build.perform(job)
    evidence = build.zoo.hashes.of(job.evidence) if job.kind == "check" else ""
    if evidence:
        cache.put_files({job.evidence: evidence})
    key = build.ledger.last(job.name).get("key", "")
    return Delivery(worker, outcome, key, build.ledger.results.get(job.name), evidence)
