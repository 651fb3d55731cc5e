"""Seeking a cure for a model that is in no manifest yet."""

from collections.abc import Mapping, Sequence
from typing import Any

from pipeline.backends.base import built_in
from pipeline.backends.registry import BUILT_IN, BackendInfo
from pipeline.cli.common.known_steps import known_backends
from pipeline.cli.common.options import backend_named
from pipeline.cli.common.parameters import conformed
from pipeline.manifest.model import Verify
from pipeline.plugins.backends import describe
from pipeline.search.cures.attempts import Subject
from pipeline.search.cures.search import Cure, find_cure
from pipeline.work.messages import ArtifactSpec
from pipeline.work.target import TargetSpec
from pipeline.work.workspace import StoredModel, Workspace


def resolve_backend(word: str, plugins: Sequence[str]) -> BackendInfo:
    """Look a name up among the built-in backends, and in `plugins` or else the plug-ins of the zoo in this folder."""
    if word in BUILT_IN and not plugins:
        return describe(built_in(word))
    with known_backends(plugins) as backends:
        return backend_named(word, backends)


def cure(
    workspace: Workspace,
    stored: StoredModel,
    backend: BackendInfo,
    options: Mapping[str, Any],
    plugins: Sequence[str],
    *,
    rules_only: bool,
) -> Cure:
    artifact = ArtifactSpec(
        backend.name, backend.plugin, str(stored.path), "", conformed(options, backend.options), (), None, ""
    )
    chain = workspace.start_chain(stored, Verify())
    target = TargetSpec(artifact, chain, str(workspace.folder / "stage"), plugins=tuple(plugins), workspace=workspace)
    return find_cure(Subject(target, rules_only), guess_options=True)
