"""Errors that a user can act on: what went wrong, where, and how to fix it."""

import difflib
import errno
import os
from collections.abc import Collection, Iterable
from pathlib import Path

from pipeline.util.text import quoted


class BuildError(Exception):
    """A mistake in the user's input or surroundings. It is printed without a traceback."""

    def __init__(self, what: str, *, details: Iterable[str] = (), where: str = "", fix: str = "") -> None:
        super().__init__(what)
        self.what = what
        self.details = list(details)
        self.where = where
        self.fix = fix
        self.facts: dict[str, object] = {}
        """Figures for programs and the report, as JSON, so that nobody has to read them out of the message."""

    def at(self, where: str) -> "BuildError":
        """Supply the place, unless the code that raised knew a more exact one."""
        self.where = self.where or where
        return self

    @property
    def summary(self) -> str:
        """The whole error on one line."""
        parts = [self.what, *self.details, *([f"fix: {self.fix}"] if self.fix else [])]
        return "; ".join(" ".join(part.split()) for part in parts)

    @property
    def record(self) -> dict[str, object]:
        """The error as JSON."""
        return {"what": self.what, "where": self.where, "fix": self.fix, "details": self.details} | self.facts

    def __str__(self) -> str:
        lines = [self.what, *(f"  {line}" for detail in self.details for line in detail.splitlines())]
        if self.where:
            lines.append(f"  in:  {self.where}")
        if self.fix:
            lines.append(f"  fix: {self.fix}")
        return "\n".join(lines)


class BrokenRules(BuildError):
    """A model breaks rules of its backend."""


class NoEqual(BuildError):
    """A node has no equal in the opset that a model is converted to."""

    operator = ""


class Declined(Exception):
    """Raised by a step that will not make its edit. The message is the reason.

    To name the node as well, give a `DeclinedNode` as the message.
    """


class DeclinedNode(str):
    """A line of `Report.declined` that also holds its parts, so that nobody has to parse it."""

    node: str
    """The node's label, such as `Log "head_log"`."""
    reason: str

    def __new__(cls, node: str, reason: str) -> "DeclinedNode":
        line = super().__new__(cls, f"{node}: {reason}")
        line.node, line.reason = node, reason
        return line

    def __getnewargs__(self) -> tuple[str, str]:  # type: ignore[override]
        return self.node, self.reason


def nearest(name: str, candidates: Iterable[str]) -> list[str]:
    """Up to three candidates that resemble `name`, the closest first."""
    by_folded: dict[str, str] = {}
    for candidate in candidates:
        by_folded.setdefault(candidate.casefold(), candidate)
    folded = name.casefold()
    close = difflib.get_close_matches(folded, by_folded, n=3, cutoff=0.5)
    containing = [candidate for candidate in by_folded if folded and folded in candidate]
    return [by_folded[match] for match in dict.fromkeys(close + containing)][:3]


def unknown(kind: str, name: str, candidates: Iterable[str], where: str = "", *, named_by: str = "") -> BuildError:
    """The error for a name that is not among `candidates`, with the nearest ones."""
    names = list(dict.fromkeys(candidates))
    if close := nearest(name, names):
        fix = f"did you mean {quoted(close, ' or ')}?"
    elif names:
        fix = f"use one of {quoted(names[:20])}{', ...' if len(names) > 20 else ''}"
    else:
        fix = f"there is no {kind} to choose from here; remove it"
    subject = f"{named_by} names the " if named_by else ""
    return BuildError(f'{subject}unknown {kind} "{name}"', where=where, fix=fix)


def require_known(kind: str, names: Iterable[str], known: Collection[str], where: str = "") -> None:
    for name in names:
        if name not in known:
            raise unknown(kind, name, known, where)


def named_or_only(kind: str, name: str | None, known: Collection[str]) -> str:
    """The value of a step's parameter `kind`, such as "input", which may be left out where there is one choice."""
    if name is None and len(known) != 1:
        raise BuildError(
            f"the model has {len(known)} {kind}s, and the step names none",
            fix=f"set {kind} to {quoted(list(known)[:20], ' or ')}" if known else "remove the step",
        )
    chosen = next(iter(known)) if name is None else name
    require_known(kind, [chosen], known)
    return chosen


def no_file(path: str | Path, fix: str, name: str = "") -> BuildError:
    """The error for a path at which there is no file. `name` is what to call it instead."""
    return BuildError(f"{name or path} {'is a folder' if os.path.isdir(path) else 'is missing'}", fix=fix)


def missing_extra(user: str, extra: str) -> BuildError:
    """The error for a feature whose optional library is not installed."""
    return BuildError(f'{user} needs the "{extra}" extra, which is not installed', fix=install_hint(extra))


def install_hint(extra: str) -> str:
    return f'run pip install ".[{extra}]" -c constraints.txt in a clone of zoomake'


def out_of_memory(evidence: str) -> BuildError:
    """The error for a job that the machine had no room for. It says nothing about the model or its steps."""
    return BuildError(
        "this job ran out of memory",
        details=evidence.strip().splitlines()[-1:],
        fix="run fewer jobs at once, or where there is more memory; a check needs less with smaller or fewer inputs "
        "in verify, and verify = false skips it",
    )


def from_os_error(error: OSError) -> BuildError:
    """A failure of the file system, in the user's terms."""
    subject = f": {error.filename}" if error.filename else ""
    if error.errno == errno.ENOMEM:
        return out_of_memory(f"{error.strerror}{subject}")
    if error.errno == errno.EROFS:
        return BuildError(f"{error.strerror}{subject}", fix="a build writes into build/ and dist/; work in a copy")
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        subject = f": {error.filename2}" if error.filename2 else subject  # of a copy's two files, the one being written
        return BuildError(
            f"no space left to write ({error.strerror}){subject}",
            fix="free some disk space, for instance with `zoomake gc`, and run again; finished work is kept",
        )
    return BuildError(f"{error.strerror or error}{subject}", fix="check the path and its permissions")
