"""What a search's result is worth on samples that had no say in it."""

from dataclasses import replace

from pipeline.search.contest import Contest
from pipeline.util.text import counted

INTERRUPTED = 130


def is_confirmed(contest: Contest) -> bool:
    return bool(contest.held_out and contest.gate.can_tell(contest.held_out))


def confirmation(contest: Contest) -> list[str]:
    if not contest.winner or not contest.winner.recipe.narrowing:
        return []
    if mark := contest.held_out:
        found = f"on {counted(mark.samples, 'sample')} that had no say in the choice, it scores {mark}"
        return [found if is_confirmed(contest) else f"{found}; those are too few to tell, so give the gate more"]
    mark = contest.winner.mark
    if contest.missed_held_out and mark and contest.gate.can_tell(replace(mark, samples=mark.samples // 2)):
        return ["the first choice failed on the samples held out, so all were chosen on: confirm the score on others"]
    return ["the gate has too few samples to tell how it does on others: confirm the score on new ones"]
