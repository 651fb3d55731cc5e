"""Telling each use of a data set about the model that it feeds: its side files, its other parts, its `preprocess`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pipeline.manifest.data_kinds import PREPROCESSOR, TOKENIZER, DataSet, Frames, ImageFolder
from pipeline.manifest.model import Accuracy, Model, StepUse, Target
from pipeline.sources.base import Source
from pipeline.util.paths import model_folder


def bind_data_sets(model: Model) -> Model:
    binder = _Binder(model)
    bound = replace(model, parts=tuple(map(binder.chain, model.parts))) if model.parts else binder.chain(model)
    if model.parts:
        whole = []
        for at, target in enumerate(model.targets):
            steps = [step for part in model.parts for step in (*part.steps, *part.targets[at].steps)]
            whole.append(replace(target, accuracy=binder.accuracy(target, model, target, steps)))
        bound = replace(bound, targets=tuple(whole))
    return replace(bound, placed_files=tuple(binder.placed.items()))


class _Binder:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._parts = {part.part: f"{model_folder(part.full_name)}/source.onnx" for part in model.parts}
        first, *others = (target.files for target in model.targets)
        self._common = {name: each for name, each in first.items() if all(o.get(name) == each for o in others)}
        self.placed: dict[str, Source] = {}
        """The fetched side files that are read, by the paths that they must be put at."""

    def chain(self, chain: Model) -> Model:
        """`chain` is the model, or one of its parts."""
        targets = []
        for target, whole in zip(chain.targets, self._model.targets, strict=True):
            steps, verify = (*chain.steps, *target.steps), target.verify
            targets.append(
                replace(
                    target,
                    steps=self._steps(target.steps, chain.steps, chain, whole),
                    verify=verify and replace(verify, inputs=self._bound(verify.inputs, chain, whole, steps)),
                    options=self._bound(target.options, chain, whole, steps),
                    accuracy=self.accuracy(target, chain, whole, steps),
                )
            )
        return replace(chain, steps=self._steps(chain.steps, (), chain, None), targets=tuple(targets))

    def accuracy(self, target: Target, chain: Model, whole: Target, steps: Sequence[StepUse]) -> Accuracy | None:
        gate = target.accuracy
        return gate and replace(gate, inputs=self._bound(gate.inputs, chain, whole, steps))

    def _steps(
        self, steps: Sequence[StepUse], earlier: Sequence[StepUse], chain: Model, target: Target | None
    ) -> tuple[StepUse, ...]:
        return tuple(
            replace(step, parameters=self._bound(step.parameters, chain, target, [*earlier, *steps[:at]]))
            for at, step in enumerate(steps)
        )

    def _bound(self, value: Any, chain: Model, target: Target | None, after: Sequence[StepUse]) -> Any:
        """The value, with each data set in it bound to the model as it is `after` these steps."""
        if isinstance(value, dict):
            return {key: self._bound(item, chain, target, after) for key, item in value.items()}
        if isinstance(value, list):
            return [self._bound(item, chain, target, after) for item in value]
        if not isinstance(value, DataSet):
            return value
        data = replace(value, side_files=self._side_files(value, target), parts=self._parts, part=chain.part)
        preprocess = [step.parameters for step in after if step.use == "preprocess"]
        return replace(data, frames=_frames(preprocess[-1])) if preprocess and isinstance(data, ImageFolder) else data

    def _side_files(self, data: DataSet, target: Target | None) -> dict[str, str]:
        files = target.files if target else self._common
        named, found = {TOKENIZER: data.tokenizer, PREPROCESSOR: data.preprocessor}, {}
        for usual in data.wanted_side_files:
            if named.get(usual) and named[usual] not in files:
                path = data.side_files[usual]
            elif name := named.get(usual) or _named_like(usual, files):
                path = files[name].local_model() or self._place(name, files[name], target)
            else:
                folders = filter(None, (source.local_model() for source in files.values()))
                inside = (f"{folder}/{usual}" for folder in folders)
                path = next(filter(os.path.isfile, inside), data.side_files.get(usual, ""))
            if path:
                found[usual] = path
        return found

    def _place(self, name: str, source: Source, target: Target | None) -> str:
        folder = f".side-{target.name}" if target and name not in self._common else ".side"
        path = f"{model_folder(self._model.name)}/{folder}/{name}"
        self.placed[path] = source
        return path


def _named_like(usual: str, files: Mapping[str, Source]) -> str:
    return min((name for name in files if name.rpartition("/")[2] == usual), key=len, default="")


def _frames(step: Mapping[str, Any]) -> Frames:
    mean, std = (tuple(step[key]) if isinstance(step[key], list | tuple) else (step[key],) for key in ("mean", "std"))
    fits = step.get("size") is not None or step.get("crop_fraction", 1) != 1
    return Frames(step["scale"], mean, std, step["swap_channels"], step.get("fit", "stretch") if fits else "")
