"""The steps and backends that can be used in this folder, which need not be a zoo."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from pipeline.engine.backend_registry import BackendRegistry
from pipeline.engine.code import Code, built_in_names
from pipeline.engine.step_registry import StepInfo, StepRegistry
from pipeline.engine.workers import Workers
from pipeline.manifest.document import read_document
from pipeline.store.hashes import FileHashes
from pipeline.store.journal import Journal
from pipeline.util.paths import JOURNAL, MANIFEST_FILE


def known_steps(plugins: Sequence[str]) -> dict[str, StepInfo]:
    """The built-in steps in alphabetical order, then those of `plugins`, or else of the zoo's own."""
    journal = Journal(Path(JOURNAL), writable=False)
    with contextlib.closing(Workers()) as workers:
        catalog = StepRegistry(journal, Code(journal, FileHashes(journal)), workers)
        steps = catalog.describe(built_in_names(), plugins or zoo_plugins())
    return dict(sorted(steps.items(), key=lambda item: (item[1].plugin, item[0])))


@contextlib.contextmanager
def known_backends(plugins: Sequence[str]) -> Iterator[BackendRegistry]:
    """The built-in backends, then those of `plugins`, or else of the zoo's own."""
    journal = Journal(Path(JOURNAL), writable=False)
    with contextlib.closing(Workers()) as workers:
        yield BackendRegistry(journal, Code(journal, FileHashes(journal)), workers, plugins or zoo_plugins())


def zoo_plugins() -> list[str]:
    """The plug-in files of the zoo in this folder, if there is one."""
    document = read_document(Path()) if os.path.isfile(MANIFEST_FILE) else {}
    return list(dict.fromkeys(document.get("zoo", {}).get("plugins", ())))
