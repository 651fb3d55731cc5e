"""What the `lower` step needs from above it: the plug-ins' rules, and a backend's judgement of a model."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from typing import Any

import onnx

from pipeline.backends import runner
from pipeline.backends.base import TargetModel
from pipeline.errors import BuildError, Declined
from pipeline.graph.surgeon.lowering import LoweringSettings, Rule, rules_in, within
from pipeline.onnx_io.weights import current_store
from pipeline.plugins.backends import declared_in, describe, find_backend
from pipeline.plugins.steps import load_plugin, user_code
from pipeline.work.messages import StepSetting


def lowering_for(backend: str | None, setting: StepSetting) -> AbstractContextManager[None]:
    """A block in which `lower` can run. It must lie within the block of the model's weights."""
    plugins = list(dict.fromkeys(setting.plugins))
    rules = [_guarded(rule) for plugin in plugins for rule in rules_in(vars(load_plugin(plugin)))]
    if not backend:
        return within(LoweringSettings(rules))
    plugin, declared = declared_in(backend, plugins)
    defaults = {name: each.get("default") for name, each in describe(declared).options["properties"].items()}
    adapted, empty = find_backend(backend, plugin), onnx.helper.make_model(onnx.GraphProto())
    target = TargetModel(backend, empty, current_store().folder / "lowered.onnx", None, defaults, (), None)
    target = _with_general_options(replace(target, plugin=adapted), setting.options)
    allowed = {name.rpartition(".")[2] for name in setting.allow}

    def refused_nodes(model: onnx.ModelProto) -> set[str]:
        review = runner.review(replace(target, model=model)).accepting(allowed)
        return {node for broken in review.broken for node in broken.nodes} | {*review.unlikely}

    return within(LoweringSettings(rules, refused_nodes, declared.opsets[1] if declared.opsets else None))


def _with_general_options(empty: TargetModel, options: Mapping[str, Any]) -> TargetModel:
    """Add the options, and the entries of their tables, that hold for any model, such as the backend's version.

    The backend is shown a few nodes at a time, and would reject a shape profile for naming inputs that those lack.
    """
    for name, value in options.items():
        for part in [{key: item} for key, item in value.items()] if isinstance(value, Mapping) else [value]:
            merged = {**(empty.options[name] or {}), **part} if isinstance(value, Mapping) else part
            tried = replace(empty, options={**empty.options, name: merged})
            with suppress(BuildError):
                runner.review(tried)
                empty = tried
    return empty


def _guarded(rule: Rule) -> Rule:
    """A mistake in the user's rule is reported with their line."""

    def function(*arguments: Any) -> Any:
        with user_code(f'the rule "{rule.name}"'):
            try:
                results = rule.function(*arguments)
            except Declined as reason:
                declined = reason
            else:
                if results is None:
                    raise BuildError(
                        f'the rule "{rule.name}" returned nothing', fix="return what stands for the node's output"
                    )
                return results
        raise declined

    return replace(rule, function=function)
