"""A target as the check job and the searches get it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from pipeline.manifest.model import NO_BUDGET, Accuracy, Budget
from pipeline.work.messages import ArtifactSpec

if TYPE_CHECKING:
    from pipeline.checks.chain import Chain
    from pipeline.work.workspace import Workspace


@dataclass(frozen=True, slots=True)
class TargetSpec:
    """A target after its last step, with all that decides whether it may ship."""

    artifact: ArtifactSpec
    chain: "Chain"
    stage: str
    """Where the artifact is written to be checked."""
    verify: bool = True
    accuracy: Accuracy | None = None
    gated_across_parts: bool = False
    """Whether this is a part of an artifact that ships only if all its parts together pass a gate."""
    require_verified: bool = False
    source_results: str = ""
    """The folder that keeps the source's results on the gate's samples, if several evaluations need them."""
    plugins: tuple[str, ...] = ()
    plugin_steps: Mapping[str, str] = field(default_factory=dict)
    """The file of each of the user's steps that a variant may name."""
    budget: Budget = NO_BUDGET
    """Of a part, only its `threads`."""
    baselines: str = ""
    """The folder that keeps the backend's files of the source, if several timings need them."""
    workspace: "Workspace | None" = None
    """The one that holds its files. A variant's steps need one, since they must not write into `build/`."""

    def copied_to(self, workspace: "Workspace") -> "TargetSpec":
        """A target of the build folder, in a place where variants of it can be built."""
        chain = workspace.copy_chain(self.chain)
        skeleton = chain.stages[-1].path if chain.stages else chain.source
        return replace(
            self,
            artifact=replace(self.artifact, skeleton=str(skeleton), original="", converted=None),
            chain=chain,
            stage=str(workspace.folder / "stage"),
            source_results=str(workspace.folder / "source-results"),
            baselines=self.baselines or str(workspace.folder / "baselines"),
            workspace=workspace,
        )
