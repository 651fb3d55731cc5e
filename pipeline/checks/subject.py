"""What each source of cases is given."""

from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.checks.ends import ChainEnds
from pipeline.checks.feed_sizes import Sizes
from pipeline.checks.plan import Settings
from pipeline.checks.real_samples import RealSamples
from pipeline.checks.sections import Section, SectionResult
from pipeline.manifest.model import Verify


@dataclass(frozen=True)
class Subject:
    """One chain, and what running its sections gave."""

    ends: ChainEnds
    verify: Verify
    """Without the sizes that only the artifact takes."""
    settings: Settings
    real: RealSamples | None
    sizes: Sequence[tuple[str, Sizes]]
    """The sizes that the user names for the artifact, each with the key that names it."""
    profile: Sequence[Sizes]
    """The sizes that the backend will be built for."""
    sections: Sequence[Section]
    """Empty if a proof spared the run."""
    result: SectionResult | None
    """The artifact's feeds and results. None if it was not run, or could not be compared."""
