"""This machine's side: sending the stale models to a cluster, and waiting for each."""

import logging
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from pipeline.cluster.bundle import Bundle, pack
from pipeline.cluster.software import Software, installed, require_same_software
from pipeline.cluster.worker import RemoteResults, build_model
from pipeline.engine.build import Build
from pipeline.engine.jobs.base import AnyJob, Context
from pipeline.engine.keys import key_of
from pipeline.engine.outcome import RemoteResult
from pipeline.errors import BuildError, missing_extra
from pipeline.store.cache import SharedCache
from pipeline.store.storage import shown
from pipeline.util.process import ChildDied

_SETTING = "ZOOMAKE_CLUSTER"
_CONNECT_SECONDS = 10
_RETRIES = 2


class Cluster:
    def __init__(self, address: str, build: Build, warn: Callable[[str], None]) -> None:
        self._address = address
        self._build = build
        self._warn = warn
        self._client: Any = None
        self._futures: dict[str, Any] = {}
        self._delivered: dict[str, RemoteResults | BuildError] = {}

    def send(self, jobs: Sequence[AnyJob]) -> None:
        """Submit each model of which one of these jobs has to run. With none, the cluster is not even called."""
        cache = self._require_cache()
        by_model = defaultdict(list)
        for job in jobs:
            # An artifact is timed and written where dist/ is, from the files of the jobs before it.
            if job.restorable and not job.belongs_to_machine:
                by_model[job.model.name].append(job)
        bundles = {name: bundle for name, own in by_model.items() if (bundle := self._bundle(own))}
        if not bundles:
            return
        software = installed(self._build.zoo.code.libraries_asked())
        self._connect(software)
        for name, bundle in bundles.items():
            for job in by_model[name]:
                self._build.restorer.addresses.share_before_sending(job)
            if not cache.put_files({path: sha256 for path, sha256 in bundle.files.items() if sha256}):
                raise BuildError(
                    f'the files of "{name}" could not be put in the shared cache, through which the workers get them',
                    where=_SETTING,
                    fix="mend the cache, or build without the cluster",
                )
            self._futures[name] = self._client.submit(
                build_model, bundle, cache.location, software, pure=False, retries=_RETRIES
            )

    def result_of(self, job: AnyJob) -> RemoteResult | None:
        """Wait for the job's model. None if it was not sent."""
        name = job.model.name
        if name not in self._futures:
            return None
        if name not in self._delivered:
            self._delivered[name] = self._wait(name)
        delivered = self._delivered[name]
        if isinstance(delivered, BuildError):
            raise delivered
        return delivered.get(job.name)

    def close(self) -> None:
        if self._client:
            self._client.close()

    def _require_cache(self) -> SharedCache:
        if not self._build.cache or not self._build.cache.writable:
            raise BuildError(
                "a cluster needs a shared cache that this machine and the workers can write",
                where=_SETTING,
                fix="set ZOOMAKE_CACHE to a folder or an S3 URL, without ZOOMAKE_CACHE_READONLY",
            )
        return self._build.cache

    def _bundle(self, jobs: Sequence[AnyJob]) -> Bundle | None:
        """None if every result is known already, or if the model is so broken that building it here says how."""
        build = self._build
        fresh = [job for job in jobs if not build.freshness.state(job).reason]
        for job in fresh:
            build.restorer.share(job)
        try:
            return None if len(fresh) == len(jobs) or self._all_known(jobs) else pack(build.freshness, jobs)
        except (BuildError, OSError, ChildDied):
            return None

    def _all_known(self, jobs: Sequence[AnyJob]) -> bool:
        build = self._build
        context = Context(build.zoo)
        for job in jobs:
            if build.freshness.is_forced(job) or any(need.name not in context.results for need in job.needs):
                return False
            key = key_of(job.inputs(context).parts)
            if not (result := build.freshness.recorded(key) or build.restorer.shared_result(job, key)):
                return False
            context.results[job.name] = result
        return True

    def _connect(self, software: Software) -> None:
        try:
            from distributed import Client
            from distributed.comm import get_address_host_port
        except ImportError:
            raise missing_extra(_SETTING, "cluster") from None
        logging.getLogger("distributed").setLevel(logging.CRITICAL)  # its failures reach us as exceptions too
        try:
            get_address_host_port(self._address)  # a Client that refuses its address hangs at the exit
            with warnings.catch_warnings(action="ignore"):  # of other versions, which we name below
                self._client = Client(self._address, timeout=_CONNECT_SECONDS, set_as_default=False)
            names = self._client.scheduler_info(n_workers=-1)["workers"]
            answers = self._client.run(installed, list(software), on_error="return")
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise BuildError(
                f"the Dask scheduler {shown(self._address)} cannot be reached: {error}",
                where=_SETTING,
                fix="start it, or correct the address, which looks like tcp://host:8786",
            ) from None
        require_same_software(
            software, {str(names.get(at, {}).get("name", at)): found for at, found in answers.items()}
        )
        if not answers:
            self._warn("the cluster has no worker yet, so the build waits for one")

    def _wait(self, model: str) -> RemoteResults | BuildError:
        try:
            delivered: RemoteResults | BuildError = self._futures[model].result()
        except Exception as error:  # whatever Dask raises, after its retries, costs only this model
            return BuildError(
                f'the cluster did not build "{model}": {type(error).__name__}: {error}',
                where=_SETTING,
                fix="look in the logs of the scheduler and the workers; a killed worker often lacked memory",
            )
        return delivered
