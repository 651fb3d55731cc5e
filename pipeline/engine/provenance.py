"""How an artifact came about, as its artifact.json tells it: with no credential and no path of this machine."""

import datetime
import math
import re
from collections.abc import Mapping
from typing import Any

from pipeline.backends.registry import BACKENDS
from pipeline.engine.parts import LIBRARY, portable
from pipeline.engine.plan import Job
from pipeline.engine.requests import Result
from pipeline.engine.zoo import Zoo
from pipeline.manifest.conform import map_paths
from pipeline.manifest.model import CommandSource, HubSource, PathSource, Source, StepUse
from pipeline.sources.address import public_url

_ABSOLUTE_FOLDER = re.compile(r"(?:^|(?<==))(?:/|[A-Za-z]:[/\\])(?:[^=]*[/\\])?(?=[^/\\=]+[/\\]?$)")
_URL = re.compile(r"https?://\S+")
_SECRET_OPTION = re.compile(r"[\w-]*(\b|_)(token|password|secret|api[-_]?key)s?(?<!tokens)", re.IGNORECASE)
_TOLD_OF_A_STEP = ("sha256", "changed", "declined", "warnings", "operators")


def describe_origin(
    zoo: Zoo, job: Job, results: Mapping[str, Result], libraries: Mapping[str, Mapping[str, str]]
) -> dict[str, Any]:
    """`results` and `libraries` are those of the jobs before the emit job `job`."""
    assert job.target
    fetch, *steps, _, _ = job.chain()
    backend = BACKENDS[job.target.backend]
    versions = zoo.code.versions(backend.writer_libraries(job.target.options))
    for earlier in (fetch, *steps):
        versions.update(libraries[earlier.name])
    fetched = results[fetch.name]
    return {
        "model": job.model.name,
        "target": job.target.name,
        "backend": backend.name,
        "license": job.model.license,
        "source": _source(job.model.source, fetched["model_sha256"])
        | {"skeleton_sha256": fetched["sha256"], "operators": fetched["operators"]},
        "steps": [_step(zoo, earlier.step, results[earlier.name]) for earlier in steps if earlier.step],
        "options": _values(job.target.options, backend.options),
        "libraries": {name.removeprefix(LIBRARY): versions[name] for name in sorted(versions)},
    }


def without_folder(argument: str) -> str:
    """A command's argument, with an absolute path in it cut down to the file's name."""
    return _ABSOLUTE_FOLDER.sub("", argument)


def _step(zoo: Zoo, step: StepUse, result: Result) -> dict[str, Any]:
    parameters = _values(step.parameters, zoo.steps[step.use].path_schema)
    if step.use == "command":
        parameters["run"] = _arguments(step.parameters["run"])
    told = {name: result[name] for name in _TOLD_OF_A_STEP}
    return {"use": step.use, "parameters": parameters, "changes": zoo.changes(step), **told}


def _source(source: Source, model_sha256: str) -> dict[str, Any]:
    if isinstance(source, PathSource):
        return {"path": portable(source.path), "sha256": model_sha256}
    if isinstance(source, CommandSource):
        return {"command": _arguments(source.command), "sha256": model_sha256}
    told: dict[str, Any]
    if isinstance(source, HubSource):
        told = {"hf": source.hf, "file": source.file, "revision": source.revision}
    else:
        told = {"url": public_url(source.url), "member": source.member}
    told |= {"sha256": source.sha256, "data": dict(sorted(source.data.items()))}
    return {name: value for name, value in told.items() if value}


def _arguments(arguments: list[str] | tuple[str, ...]) -> list[str]:
    shown = []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        option, equals, _ = argument.partition("=")
        if previous.startswith("-") and _SECRET_OPTION.fullmatch(previous):
            shown.append("***")
        elif equals and _SECRET_OPTION.fullmatch(option):
            shown.append(f"{option}=***")
        else:
            shown.append(without_folder(_URL.sub(lambda url: public_url(url.group()), argument)))
    return shown


def _values(values: Mapping[str, Any], schema: Mapping[str, Any]) -> dict[str, Any]:
    tidied = map_paths(values, schema, portable) if values else {}
    return {name: _strict_json(tidied[name]) for name in sorted(tidied)}


def _strict_json(value: object) -> object:
    if isinstance(value, str | int):
        return value
    if isinstance(value, dict):
        return {key: _strict_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict_json(item) for item in value]
    is_date = isinstance(value, datetime.date | datetime.time)
    return str(value) if is_date or (isinstance(value, float) and not math.isfinite(value)) else value
