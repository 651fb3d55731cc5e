"""Listing the parts that each kind of job depends on."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from pipeline.backends.registry import BACKENDS, ONNXRUNTIME
from pipeline.engine.import_paths import is_installed
from pipeline.engine.parts import LIBRARY, Inputs, add_file_part, part_of, portable
from pipeline.engine.plan import Job
from pipeline.engine.provenance import describe_origin, without_folder
from pipeline.engine.requests import Result
from pipeline.engine.zoo import Zoo
from pipeline.errors import BuildError, no_file
from pipeline.manifest.conform import Schema, map_paths
from pipeline.manifest.formats import possible_paths
from pipeline.manifest.model import CommandSource, HubSource, PathSource, Source, StepUse, Target, Verify
from pipeline.store.files import files_below

INPUT = "its input"
PROVENANCE = "its description in artifact.json"
VERDICTS = "the result of its checks"

_SCANNED_BYTES = 1 << 20
_LOCATION = re.compile(b"\0*".join(bytes([letter]) for letter in b"location"))


class Keys:
    def __init__(self, zoo: Zoo, results: Mapping[str, Result]) -> None:
        """`results` holds the result of every job before the one that is asked about."""
        self._zoo = zoo
        self._results = results
        self.libraries: dict[str, dict[str, str]] = {}
        """The library parts of each fetch and step that was asked about."""

    def inputs(self, job: Job) -> Inputs:
        inputs = Inputs()
        if job.step:
            self._add_step(inputs, job, job.step)
        elif job.target:
            self._add_cargo(inputs, job, job.target)
        else:
            self._add_source(inputs, job.model.source)
        inputs.add(self._zoo.code.of_kind(job.kind))
        if job.step or job.kind == "fetch":
            self.libraries[job.name] = {name: v for name, v in inputs.parts.items() if name.startswith(LIBRARY)}
        elif job.kind == "check":
            self._add_check(inputs, job)
        else:
            assert job.parent
            inputs.parts[PROVENANCE] = part_of(describe_origin(self._zoo, job, self._results, self.libraries))
            inputs.parts[VERDICTS] = part_of(self._results[job.parent.name])
        return inputs

    def local_files(self, source: PathSource) -> list[str]:
        """A local model, and the files that hold its weights."""
        sha256 = self._zoo.hashes.of(source.path)
        if not sha256:
            raise _missing(source.path)
        known = self._zoo.journal.tables["locations"].get(sha256)
        if known is None:
            plain = os.path.getsize(source.path) < _SCANNED_BYTES and not _LOCATION.search(
                Path(source.path).read_bytes()
            )
            known = [] if plain else self._zoo.workers.call(_external_locations, source.path)
            if self._zoo.hashes.of(source.path) == sha256:
                self._zoo.journal.put("locations", sha256, known)
        return [source.path, *(os.path.join(os.path.dirname(source.path), location) for location in known)]

    def _add_source(self, inputs: Inputs, source: Source) -> None:
        if isinstance(source, CommandSource):
            self._add_command(inputs, source.command, source.deps)
        elif isinstance(source, PathSource):
            for path in self.local_files(source):
                self._add_file(inputs, path)
        else:
            inputs.parts["the source's sha256"] = source.sha256
            inputs.parts["the model's file name"] = source.file if isinstance(source, HubSource) else source.member
            inputs.parts |= {f"the sha256 of {name}": sha256 for name, sha256 in source.data.items()}

    def _add_step(self, inputs: Inputs, job: Job, step: StepUse) -> None:
        assert job.parent
        inputs.parts |= {INPUT: self._results[job.parent.name]["sha256"], "the step": step.use}
        if step.use == "command":
            self._add_command(inputs, step.parameters["run"], step.parameters["deps"])
            return
        info = self._zoo.steps[step.use]
        self._add_values(inputs, "parameter", step.parameters, info.path_schema)
        inputs.add(self._zoo.code.of_file(info.plugin) if info.plugin else self._zoo.code.of_built_in(step.use))

    def _add_cargo(self, inputs: Inputs, job: Job, target: Target) -> None:
        last = job.parent if job.kind == "check" else job.parent and job.parent.parent
        assert last
        result, backend = self._results[last.name], BACKENDS[target.backend]
        inputs.parts |= {
            INPUT: result["sha256"] + result.get("original", ""),
            "the backend": target.backend,
            "external_data": str(target.external_data),
        }
        self._add_values(inputs, "option", target.options, backend.options)
        inputs.parts |= self._zoo.code.versions(backend.writer_libraries(target.options))

    def _add_check(self, inputs: Inputs, job: Job) -> None:
        assert job.target
        verify = job.target.verify
        inputs.parts |= {"allow": part_of(job.target.allow), "verify": part_of(verify and _verify_settings(verify))}
        if verify is None:
            return
        if verify.inputs:
            self._add_file(inputs, verify.inputs)
        chain = job.chain()[:-1]
        source = self._results[chain[0].name]
        inputs.parts |= {
            "the source": part_of([source["sha256"], source["samples"]]),
            "what its steps declare": part_of(list(self._declared(chain))),
            "require_verified": str(self._zoo.manifest.require_verified),
        }
        inputs.parts |= self._zoo.code.versions([*ONNXRUNTIME, *BACKENDS[job.target.backend].loader_libraries])

    def _declared(self, chain: Sequence[Job]) -> Iterator[object]:
        """What the checks learn from the steps. The files around an inexact step are compared too."""
        for job in chain:
            if job.step and job.parent:
                result, changes = self._results[job.name], self._zoo.changes(job.step)
                if changes != "nothing" or result["facts"]:
                    yield (
                        job.label,
                        changes,
                        self._results[job.parent.name]["sha256"],
                        result["sha256"],
                        result["facts"],
                    )
                if result["renamed"]:
                    yield result["renamed"]

    def _add_values(self, inputs: Inputs, role: str, values: Mapping[str, Any], schema: Schema) -> None:
        def track(path: str) -> str:
            self._add_file(inputs, path)
            return portable(path)

        for name, value in map_paths(values, schema, track).items():
            inputs.parts[f'{role} "{name}"'] = part_of(value)

    def _add_command(self, inputs: Inputs, arguments: Sequence[str], deps: Sequence[str]) -> None:
        named = [name for argument in arguments for name in possible_paths(argument) if os.path.isfile(name)]
        # A file's content counts, and not the folder that it is in.
        shown = [a if not any(a.endswith(name) for name in named) else without_folder(a) for a in arguments]
        inputs.parts["the command"] = part_of(shown)
        for path in sorted({*named, *deps}):
            if path.endswith(".py") and os.path.isfile(path) and not is_installed(path):
                inputs.add(self._zoo.code.of_file(path))
            else:
                self._add_file(inputs, path)
        if "-m" in arguments[1:-1] and "python" in os.path.basename(arguments[0]):
            inputs.add(self._zoo.code.of_module(arguments[arguments.index("-m") + 1]))

    def _add_file(self, inputs: Inputs, path: str) -> None:
        inputs.stamps[path], sha256 = self._zoo.hashes.stamped(path)
        if not sha256:
            if not os.path.isdir(path):
                raise _missing(path)
            listing = []
            for file in files_below(path):
                inputs.stamps[file], file_hash = self._zoo.hashes.stamped(file)
                listing.append([Path(file).relative_to(path).as_posix(), file_hash])
            sha256 = part_of(listing)
        add_file_part(inputs.parts, "file", path, sha256)


def _external_locations(path: str) -> list[str]:
    from pipeline.onnx_io.external import external_locations  # in the worker, since it imports onnx

    return external_locations(path)


def _missing(path: str) -> BuildError:
    return no_file(path, "put the file there, or correct the path, which is relative to the manifest")


def _verify_settings(verify: Verify) -> list[object]:
    settings = {each.name: getattr(verify, each.name) for each in fields(verify)} | {"inputs": portable(verify.inputs)}
    return [sorted(value.items()) if isinstance(value, Mapping) else value for value in settings.values()]
