"""The convert job: a converter's files are made once and kept, as it may be slow and need not repeat its bytes."""

from pathlib import Path

from pipeline.engine.jobs.base import Context, Reuse
from pipeline.engine.jobs.target import TargetJob
from pipeline.store.digest import blob_name
from pipeline.work import run_convert
from pipeline.work.messages import ConvertResult


class ConvertJob(TargetJob[ConvertResult]):
    kind = "convert"
    result_type = ConvertResult

    @property
    def description(self) -> str:
        return f"Convert {self.model.full_name} for {self.target.backend}"

    def needed_parts(self, context: Context) -> dict[str, str]:
        return self.model_parts(context)

    def run(self, context: Context, reuse: Reuse) -> ConvertResult:
        return self._call_or_seek_cure(context, run_convert, self.artifact(context), Path(self.scratch))

    def blobs(self, result: ConvertResult) -> list[str]:
        return list(map(blob_name, result["files"].values()))
