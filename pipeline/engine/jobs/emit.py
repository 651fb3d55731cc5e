"""The emit job: a checked model becomes an artifact in `dist/`."""

from dataclasses import dataclass
from typing import Any, ClassVar

from pipeline.engine.actions import run_emit
from pipeline.engine.artifact import ARTIFACT_FILE, CHECKS_FILE, written_files
from pipeline.engine.jobs.base import Context, Job, Reuse
from pipeline.engine.jobs.check import CheckJob
from pipeline.engine.keys import LIBRARY, part_of
from pipeline.engine.messages import EmitRequest, EmitResult, Files
from pipeline.engine.provenance import public_values
from pipeline.engine.resources import KeyBuilder, Resources
from pipeline.manifest.model import Target
from pipeline.store.json_spec import FILES

ACTION = "pipeline.engine.actions.emit"
_LIBRARIES = ("onnx", "protobuf")
_PROVENANCE = "its description in artifact.json"
_VERDICTS = "the result of its checks"


@dataclass(slots=True, eq=False)
class EmitJob(Job[EmitResult]):
    kind = "emit"
    restorable = False  # an artifact is written again from its last step's file, so that weights are kept once
    result_schema: ClassVar = {"payload": FILES, "documents": FILES}

    check: CheckJob

    @property
    def target(self) -> Target:
        return self.check.target

    @property
    def where(self) -> str:
        return self.check.where

    @property
    def description(self) -> str:
        return f"Build {self.model.name} for {self.target.backend}"

    def add_declared(self, key: KeyBuilder) -> None:
        self.check.add_artifact(key)
        key.add_backend_code(self.check.backend(key.resources), ACTION, _LIBRARIES)

    def needed_parts(self, context: Context) -> dict[str, str]:
        return self.check.model_parts(context) | {
            _PROVENANCE: part_of(self._provenance(context)),
            _VERDICTS: part_of(context.result_of(self.check)),
        }

    def run(self, context: Context, reuse: Reuse) -> EmitResult:
        checks = context.result_of(self.check)
        in_place = self._in_place(context.resources, reuse)
        request = EmitRequest(
            self.check.artifact(context),
            self.check.scratch,
            self.output,
            checks["checked"],
            in_place if checks["checked"] in (None, in_place) else None,
            self._provenance(context),
            {name: record for name, record in checks.items() if name != "checked"},
            written_files(self.output, reuse.written, context.resources.hashes.of),
        )
        return self._call(context, run_emit, request)

    def files(self, result: EmitResult) -> Files:
        return {f"{self.output}/{name}": sha256 for name, sha256 in (result["payload"] | result["documents"]).items()}

    def warnings(self, result: EmitResult) -> list[str]:
        return list(result.get("warnings", ()))

    def named_files(self, resources: Resources) -> list[str]:
        return self.check.named_files(resources)

    def planned_files(self, resources: Resources) -> list[str]:
        files = self.check.backend(resources).files(self.target.options, self.target.external_data)
        return [f"{self.output}/{name}" for name in (*files, ARTIFACT_FILE, CHECKS_FILE)]

    def files_to_clean(self, resources: Resources, written: Files) -> list[str]:
        ours = written_files(self.output, written, resources.hashes.of)
        return [f"{self.output}/{name}" for name, intact in ours.items() if intact]

    def _in_place(self, resources: Resources, reuse: Reuse) -> Files | None:
        """The artifact's present files, if only the documents beside them are out of date."""
        if not reuse.last or reuse.changed_parts - {_PROVENANCE, _VERDICTS}:
            return None
        payload: Files = reuse.last["payload"]
        intact = all(resources.hashes.of(f"{self.output}/{name}") == sha256 for name, sha256 in payload.items())
        return dict(payload) if intact else None

    def _provenance(self, context: Context) -> dict[str, Any]:
        """How the artifact came about, as its artifact.json tells it."""
        target, check, backend = self.target, self.check, self.check.backend(context.resources)
        versions = context.resources.code.versions(backend.writer_libraries(target.options))
        if backend.plugin:
            versions.update(context.resources.code.of_file(backend.plugin).libraries())
        for job in (check.fetch.name, *(step.name for step in check.steps)):
            versions.update(context.libraries[job])
        return {
            "model": self.model.name,
            "target": target.name,
            "backend": backend.name,
            "license": self.model.license,
            "source": check.fetch.provenance(context),
            "steps": [step.provenance(context) for step in check.steps],
            "options": public_values(target.options, backend.options),
            "libraries": {name.removeprefix(LIBRARY): versions[name] for name in sorted(versions)},
        }
