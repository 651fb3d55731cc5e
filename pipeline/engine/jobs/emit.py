"""The emit job: a checked model, or all the parts of one, become an artifact in `dist/`, with its side files."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

from pipeline.artifact.checks import CHECKS_FILE, Checks
from pipeline.artifact.description import ARTIFACT_FILE, require_distinct, written_files
from pipeline.engine.jobs.accuracy import AccuracyJob
from pipeline.engine.jobs.base import Context, Reuse
from pipeline.engine.jobs.budget import BudgetJob
from pipeline.engine.jobs.check import ArtifactJob, CheckJob
from pipeline.engine.jobs.source import FilesJob
from pipeline.engine.keys import LIBRARY, Inputs, part_of
from pipeline.engine.provenance import public_values
from pipeline.engine.resources import KeyBuilder, Resources
from pipeline.errors import BuildError
from pipeline.store.modes import is_executable
from pipeline.util.paths import DATA_SUFFIX, portable
from pipeline.util.text import abridged
from pipeline.work import run_emit
from pipeline.work.messages import EmitRequest, EmitResult, Files, StagedModel

_LIBRARIES = ("onnx", "protobuf")
_PROVENANCE = "its description in artifact.json"
_VERDICTS = "the result of its checks"
_LEFT_OUT = "what its side folders leave out"


@dataclass(slots=True, eq=False)
class EmitJob(ArtifactJob[EmitResult]):
    kind = "emit"
    restorable = False  # an artifact is written again from the files of the jobs before it
    result_type = EmitResult

    fetched: Mapping[str, FilesJob]
    """The job that obtains each side file that is not a local one."""
    budget: BudgetJob | None = None
    """It must pass first, and is no part of the key: an artifact's bytes do not depend on a timing."""
    gate: AccuracyJob | None = None

    @property
    def description(self) -> str:
        return f"Build {self.model.name} for {self.target.backend}"

    def add_declared(self, key: KeyBuilder) -> None:
        for check in self.checks:
            own = KeyBuilder(resources=key.resources)
            check.add_artifact(own)
            key.parts |= _of_part(own.parts, check)
            key.stamps |= own.stamps
        for name, path in self.local_files().items():
            key.add_side_files(path).require_outside(self.output)
            key.parts[f'the path of "{name}"'] = part_of(self.target.files[name].provenance(""))
        if left_out := self._left_out(key.resources):
            key.parts[_LEFT_OUT] = part_of([portable(path) for path in left_out])
        key.add_backend_code(key.resources.backends[self.target.backend], _LIBRARIES)

    def needed_parts(self, context: Context) -> dict[str, str]:
        parts = {f'the file "{name}"': os.path.basename(blob) for name, blob in self._fetched_files(context).items()}
        parts |= {f'the executable bit of "{name}"': "set" for name in self._fetched_programs(context)}
        for check in self.checks:
            parts |= _of_part(check.model_parts(context), check)
        provenance = [self._provenance(context), *(self._model_provenance(context, check) for check in self.checks)]
        verdicts = [*map(context.result_of, self.checks), *([context.result_of(self.gate)] if self.gate else [])]
        return parts | {_PROVENANCE: part_of(provenance), _VERDICTS: part_of(verdicts)}

    def run(self, context: Context, reuse: Reuse) -> EmitResult:
        results = {check.model.part: context.result_of(check) for check in self.checks}
        local = self._listed_files(context.resources)
        request = EmitRequest(
            [self._staged(context, check) for check in self.checks],
            [*local, *self._fetched_files(context).items()],
            [*(name for name, file in local if is_executable(file)), *self._fetched_programs(context)],
            self.output,
            self._in_place(context, reuse),
            self._provenance(context),
            Checks.combined(results, context.result_of(self.gate)["accuracy"] if self.gate else None).to_bytes(),
            written_files(self.output, reuse.written, context.resources.hashes.of),
            context.resources.redactor,
        )
        left_out = [f"{path} is not shipped: {why}" for path, why in self._left_out(context.resources).items()]
        result = self._call(context, run_emit, request)
        if left_out:
            result["warnings"] = [*abridged(left_out, 5), *result.get("warnings", ())]
        return result

    def files(self, result: EmitResult) -> Files:
        return {f"{self.output}/{name}": sha256 for name, sha256 in (result["payload"] | result["documents"]).items()}

    def warnings(self, result: EmitResult) -> list[str]:
        return list(result.get("warnings", ()))

    def damage(self, result: EmitResult) -> str:
        programs = (f"{self.output}/{name}" for name in result.get("executable", ()))
        return next((f"{path} is no longer executable" for path in programs if not is_executable(path)), "")

    def named_files(self, resources: Resources) -> list[str]:
        return [
            *(name for check in self.checks for name in check.named_files(resources)),
            *self.local_files().values(),
        ]

    def planned_files(self, resources: Resources) -> list[str]:
        return [f"{self.output}/{name}" for name in (*self._own_files(resources), *self.target.files)]

    def files_to_clean(self, resources: Resources, written: Files) -> list[str]:
        ours = written_files(self.output, written, resources.hashes.of)
        return [f"{self.output}/{name}" for name, intact in ours.items() if intact]

    def require_distinct_names(self, resources: Resources) -> None:
        """Refuse a side file or a part that would take the name of another of the artifact's files."""
        own = self._own_files(resources)
        possible = {name + DATA_SUFFIX for name in own if name.endswith(".onnx")}.difference(own)
        # A hidden file may be listed beside the side folder that leaves it out. Emitting finds any real clash.
        hidden = [name for name in self.target.files if "/." in name]
        try:
            require_distinct([*own, *possible, *hidden])
            require_distinct([*own, *possible, *(name for name in self.target.files if "/." not in name)])
        except BuildError as error:
            raise error.at(self.where) from None

    def _own_files(self, resources: Resources) -> list[str]:
        backend = resources.backends[self.target.backend]
        listed = (
            backend.files(each.target.options, each.target.external_data, each.model.part) for each in self.checks
        )
        return [*(name for names in listed for name in names), ARTIFACT_FILE, CHECKS_FILE]

    def local_files(self) -> dict[str, str]:
        """The path of each side file or side folder that is not fetched, by its name in the artifact."""
        return {name: source.local_model() for name, source in self.target.files.items() if name not in self.fetched}

    def _fetched_files(self, context: Context) -> dict[str, str]:
        return {name: job.file(context, self.target.files[name].split()[1]) for name, job in self.fetched.items()}

    def _fetched_programs(self, context: Context) -> list[str]:
        files = self.target.files
        return [name for name, job in self.fetched.items() if job.is_executable(context, files[name].split()[1])]

    def _listed_files(self, resources: Resources) -> list[tuple[str, str]]:
        """Each name in the artifact, with the local file to copy there."""
        return [
            (name + inner, file)
            for name, path in self.local_files().items()
            for inner, file in resources.side_files(path).files.items()
        ]

    def _left_out(self, resources: Resources) -> dict[str, str]:
        """The entries of its side folders that do not ship, each with the reason."""
        paths = self.local_files().values()
        entries = (entry for path in paths for entry in resources.side_files(path).left_out.items())
        shipped = {path for path in paths if resources.side_files(path).files}
        return {path: why for path, why in sorted(entries) if path not in shipped}

    def _staged(self, context: Context, check: CheckJob) -> StagedModel:
        checked = context.result_of(check)["checked"]
        provenance = self._model_provenance(context, check)
        return StagedModel(check.model.part, check.artifact(context), check.scratch, checked, provenance)

    def _in_place(self, context: Context, reuse: Reuse) -> Files | None:
        """The artifact's present files, if only the documents beside them are out of date."""
        if not reuse.last or reuse.changed_parts - {_PROVENANCE, _VERDICTS, _LEFT_OUT}:
            return None
        payload: Files = reuse.last["payload"]
        were_checked = all(
            (context.result_of(each)["checked"] or {}).items() <= payload.items() for each in self.checks
        )
        is_intact = self._holds(context.resources, payload) and not self.damage(cast(EmitResult, reuse.last))
        return dict(payload) if were_checked and is_intact else None

    def _holds(self, resources: Resources, files: Files) -> bool:
        return all(resources.hashes.of(f"{self.output}/{name}") == sha256 for name, sha256 in files.items())

    def _provenance(self, context: Context) -> dict[str, Any]:
        """How the whole artifact came about, as its artifact.json tells it."""
        target, code = self.target, context.resources.code
        backend = context.resources.backends[target.backend]
        inputs = Inputs(dict(code.of_file(backend.plugin).parts) if backend.plugin else {})
        for check in self.checks:
            inputs.parts |= code.versions(backend.writer_libraries(check.target.options))
            for job in check.chain_jobs:
                inputs.parts |= context.inputs[job.name].parts
        versions = inputs.libraries()
        provenance = {
            "model": self.model.name,
            "target": target.name,
            "backend": backend.name,
            "license": self.model.license,
            "libraries": {name.removeprefix(LIBRARY): versions[name] for name in sorted(versions)},
        }
        origins = {name: source.provenance("") for name, source in sorted(target.files.items())}
        side_files = {name: {key: value for key, value in each.items() if value} for name, each in origins.items()}
        return provenance | ({"side_files": side_files} if side_files else {})

    def _model_provenance(self, context: Context, check: CheckJob) -> dict[str, Any]:
        return {
            "source": check.fetch.provenance(context),
            "steps": [step.provenance(context) for step in check.steps],
            "options": public_values(check.target.options, check.backend(context.resources).options),
        }


def _of_part(parts: dict[str, str], check: CheckJob) -> dict[str, str]:
    part = check.model.part
    return {f'{name} of part "{part}"': value for name, value in parts.items()} if part else parts
