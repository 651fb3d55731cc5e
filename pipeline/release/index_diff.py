"""How two builds of one artifact differ, and why, as far as their index entries tell."""

import difflib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pipeline.artifact.description import ARTIFACT_FILE, Step, Value, parts_of
from pipeline.artifact.index import Entry
from pipeline.util.text import accuracy_text, change_text, changed_order, counted, shape_text

_LONGEST_VALUE = 120
_DERIVED_FROM_THE_SOURCE = ("skeleton_sha256", "operators")


def differing_files(old: Entry, new: Entry) -> list[str]:
    return sorted({name for name, _ in old["files"].items() ^ new["files"].items()})


def first_divergence(old: Entry, new: Entry) -> int | None:
    """The first stage of `new` whose bytes differ from `old`'s: 0 is the source, n is step n, None is none."""
    before, after = _stage_hashes(old), _stage_hashes(new)
    return next((at for at, stage in enumerate(after) if before[at : at + 1] != [stage]), None)


def paired_parts(old: Entry, new: Entry) -> Iterator[tuple[str, Entry, Entry]]:
    """Each part that both have, with its two entries. A single model is a part with an empty name."""
    before = parts_of(old)
    return ((part, before[part], entry) for part, entry in parts_of(new).items() if part in before)


def declared_causes(old: Entry, new: Entry) -> list[str]:
    """The differences in parts, sources, steps, backend, licence, options and library versions, one sentence each."""
    causes = [change_text(f'the part "{part}"', "", None) for part in old["parts"] if part not in new["parts"]]
    causes += [change_text(f'the part "{part}"', None, "") for part in new["parts"] if part not in old["parts"]]
    for part, *pair in paired_parts(old, new):
        sources = ({k: v for k, v in e["source"].items() if k not in _DERIVED_FROM_THE_SOURCE} for e in pair)
        own = [*differences("the source's {}", *sources), *_step_differences(*(each["steps"] for each in pair))]
        own += differences("option {}", *(each["options"] for each in pair))
        causes += [_label(part) + cause for cause in own]
    causes += differences("the {}", *({"backend": each["backend"], "license": each["license"]} for each in (old, new)))
    causes += differences('the side file "{}"', _side_files(old), _side_files(new))
    # A library that was added or removed follows from a change of steps, which is listed already.
    shared = [name for name in old["libraries"] if name in new["libraries"]]
    causes += differences("library {}", *({name: each["libraries"][name] for name in shared} for each in (old, new)))
    return causes


def causes(old: Entry, new: Entry) -> list[str]:
    """Why the files differ: the declared causes, and any step that gave other bytes from the same input."""
    found, files = declared_causes(old, new), differing_files(old, new)
    for part, before, after in paired_parts(old, new):
        stage = first_divergence(before, after)
        if stage and _recipe(before["steps"][:stage]) == _recipe(after["steps"][:stage]):
            found.append(
                f"{_label(part)}step {stage} ({after['steps'][stage - 1]['use']}) gave other bytes from the same input "
                "and parameters: its code, a library or a file that it reads changed, or it is not reproducible"
            )
    if files == [ARTIFACT_FILE]:
        return [*found, f"only {ARTIFACT_FILE} differs; the model's files are the same"]
    if files and not found:
        return [f"{', '.join(files)} came out otherwise from the same steps: external_data or zoomake itself changed"]
    return found


def effects(old: Entry, new: Entry) -> list[str]:
    """The differences that a user of the artifact would notice: interface, opsets, verdicts and accuracy."""
    found = [_label(part) + each for part, *pair in paired_parts(old, new) for each in _effects(*pair)]
    return [*found, *differences("the {}", _accuracy_across_parts(old), _accuracy_across_parts(new))]


def _effects(old: Entry, new: Entry) -> list[str]:
    found = [*_interface("input", old["inputs"], new["inputs"]), *_interface("output", old["outputs"], new["outputs"])]
    found += differences("opset {}", old["opsets"], new["opsets"])
    found += differences("the {} verdict", old["verdicts"], new["verdicts"])
    return [*found, *differences("the {}", _accuracy(old), _accuracy(new))]


def _label(part: str) -> str:
    return f'part "{part}": ' if part else ""


def _side_files(entry: Entry) -> dict[str, str]:
    """The start of each one's hash. A folder gives all its files."""
    names = entry["side_files"]
    return {file: sha256[:12] for file, sha256 in entry["files"].items() if any(map(Path(file).is_relative_to, names))}


def _accuracy(entry: Entry) -> dict[str, str]:
    record = entry.get("accuracy")
    return {"accuracy": f"{accuracy_text(record)} on {counted(record['samples'], 'sample')}"} if record else {}


def _accuracy_across_parts(entry: Entry) -> dict[str, str]:
    """A record that names a part only repeats that part's."""
    return _accuracy(entry) if entry["parts"] and "part" not in entry.get("accuracy", {}) else {}


def operator_counts(old: Entry, new: Entry) -> dict[str, list[Any]]:
    """The old and new number of each operator whose number changed."""
    counts: dict[str, list[Any]] = {}
    for side, entry in enumerate((old, new)):
        for name, count in (each for part in parts_of(entry).values() for each in part["operators"].items()):
            counts.setdefault(name, [0, 0])[side] += count
    return {name: pair for name, pair in sorted(counts.items()) if pair[0] != pair[1]}


def differences(subject: str, old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    """The keys whose values differ between two tables. `subject` has a "{}" where the key goes."""
    for key in {**old, **new}:
        if key not in old or key not in new or old[key] != new[key]:
            before, after = (_text(key, table[key]) if key in table else None for table in (old, new))
            yield change_text(key.join(subject.rsplit("{}", 1)), before, after)


def _stage_hashes(entry: Entry) -> list[object]:
    source = entry["source"]
    return [[source.get("sha256"), source.get("skeleton_sha256")], *(step["sha256"] for step in entry["steps"])]


def _recipe(steps: list[Step]) -> list[object]:
    return [[step["use"], step["parameters"]] for step in steps]


def _step_differences(old: list[Step], new: list[Step]) -> Iterator[str]:
    def label(steps: list[Step], at: int) -> str:
        return f"step {at + 1} ({steps[at]['use']})"

    before, after = ([json.dumps(step, sort_keys=True) for step in _recipe(steps)] for steps in (old, new))
    for tag, start, end, new_start, new_end in difflib.SequenceMatcher(None, before, after, False).get_opcodes():
        if tag == "equal":
            continue
        gone = list(range(start, end))
        for at in range(new_start, new_end):
            match = next((candidate for candidate in gone if old[candidate]["use"] == new[at]["use"]), None)
            if match is None:
                yield change_text(label(new, at), None, "")
            else:
                gone.remove(match)
                subject = f"parameter {{}} of {label(new, at)}"
                yield from differences(subject, old[match]["parameters"], new[at]["parameters"])
        yield from (change_text(label(old, at), "", None) for at in gone)


def _interface(role: str, old: list[Value], new: list[Value]) -> Iterator[str]:
    before, after = (
        {value["name"]: value["type"] + shape_text(value["shape"]) for value in values} for values in (old, new)
    )
    yield from differences(f'{role} "{{}}"', before, after)
    if orders := changed_order(before, after):
        yield change_text(f"the order of the {role}s", *orders)


def _text(key: str, value: object) -> str:
    text = value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)
    if key == "sha256":
        return text[:12]
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."
