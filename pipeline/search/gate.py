"""Judging by an accuracy gate on a part of its samples."""

from dataclasses import dataclass

from pipeline.data.folder import evenly_spread, limited
from pipeline.manifest.model import Accuracy
from pipeline.util.text import score_text

Positions = tuple[int, ...]

_FEWEST_TO_SPLIT, _ENOUGH_TO_CONFIRM = 4, 8
_MOST_SCREENED, _MOST_CALIBRATED, _MOST_CHOSEN_ON = 6, 32, 256
_SMOOTH_METRICS = ("cosine", "perplexity")
_ROUNDING = 1e-12


@dataclass(frozen=True)
class Split:
    """The positions of the gate's feeds. Calibration reads only some of those that are chosen on."""

    choosing: Positions
    held_out: Positions
    calibrated: int

    @classmethod
    def of(cls, count: int) -> "Split":
        if count < _FEWEST_TO_SPLIT:
            return cls(tuple(range(count)), (), count)
        wanted = min(count // 2, _MOST_CHOSEN_ON)
        calibrated = evenly_spread(count, min(wanted, _MOST_CALIBRATED))
        others = sorted(set(range(count)).difference(calibrated))
        chosen = {*calibrated, *(limited(others, wanted - len(calibrated)) if wanted > len(calibrated) else ())}
        return cls(tuple(sorted(chosen)), tuple(at for at in others if at not in chosen), len(calibrated))

    @property
    def all(self) -> Positions:
        return tuple(sorted((*self.choosing, *self.held_out)))

    @property
    def screening(self) -> Positions:
        return tuple(limited(self.choosing, _MOST_SCREENED))

    def merged(self) -> "Split":
        return Split(self.all, (), self.calibrated)


@dataclass(frozen=True)
class Mark:
    """A score on some samples, beside the source's on the same ones."""

    score: float
    source: float | None
    samples: int
    overflows: bool = False
    labelled: bool = False

    def __str__(self) -> str:
        """Marks on different samples compare only by their distance from the source."""
        source = f" (source {score_text(self.source)})" if self.labelled and self.source is not None else ""
        return score_text(self.score) + source


@dataclass(frozen=True)
class Gate:
    """Some samples are harder than others, so on a part of them an artifact is judged by its loss to the source."""

    accuracy: Accuracy
    source: float | None
    """Its score on all the samples."""

    @property
    def allowed_loss(self) -> float:
        accuracy = self.accuracy
        bound = accuracy.max if accuracy.lower_is_better else accuracy.min
        drop = accuracy.allowed_drop(self.source or 0)
        losses = [drop, None if bound is None else self._sign * ((self.source or 0) - bound)]
        return min(loss for loss in losses if loss is not None)

    def loss(self, mark: Mark) -> float:
        return self._sign * ((mark.source or 0) - mark.score)

    def passes(self, mark: Mark, reserve: float = 0) -> bool:
        """`reserve` is the share of the allowed loss that must be left, for the samples that were not seen."""
        margin = 0 if self.source is None else reserve * abs(self.allowed_loss)
        return not mark.overflows and self.loss(mark) <= self.allowed_loss - margin + _ROUNDING

    def is_hopeless(self, mark: Mark) -> bool:
        """Whether these few samples show that it fails. Where answers are counted, two may be wrong by chance."""
        by_chance = 0 if self.accuracy.metric in _SMOOTH_METRICS else 2 / mark.samples
        return mark.overflows or self.loss(mark) > self.allowed_loss + abs(self.allowed_loss) + by_chance + _ROUNDING

    def can_tell(self, mark: Mark) -> bool:
        """Whether the samples are enough for a pass to mean something. One wrong class must not decide it."""
        is_coarse = self.accuracy.metric == "top1" and mark.samples * self.allowed_loss < 1 - _ROUNDING
        return mark.samples >= _ENOUGH_TO_CONFIRM and not is_coarse

    @property
    def _sign(self) -> int:
        return -1 if self.accuracy.lower_is_better else 1
