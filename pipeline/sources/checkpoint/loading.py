"""Loading a checkpoint in the exporter's environment, as the model that was saved and no other."""

import json
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.errors import BuildError, unknown
from pipeline.sources.layout import CONFIG

WITH_PAST = "-with-past"
_BY_COMMAND = "export it with a `command` source of your own"
_GENERATING = ("automatic-speech-recognition", "image-to-text", "text2text-generation", "text-generation")
_OLD_ROPE_NAMES = {
    "rope_theta": ("rope_theta", "rotary_emb_base"),
    "partial_rotary_factor": ("partial_rotary_factor", "rotary_pct"),
}


@dataclass(frozen=True)
class Loaded:
    model: Any
    task: str
    is_timm: bool = False
    missing: list[str] = field(default_factory=list)
    """The weights that the checkpoint lacks. They are NaN, so that any result which needs one shows it."""

    @property
    def generates(self) -> bool:
        """Whether it decodes token by token, which speech recognition by CTC does not."""
        task = self.task.removesuffix(WITH_PAST)
        return task == "text-generation" or (task in _GENERATING and self.model.config.is_encoder_decoder)


def load(checkpoint: Path, task: str) -> Loaded:
    """With no task, it is that of the class which saved the checkpoint."""
    try:
        settings = dict(json.loads((checkpoint / CONFIG).read_bytes()))
    except (ValueError, TypeError) as error:
        raise BuildError(f"its {CONFIG} is no JSON object", details=[str(error)], fix="save it again") from None
    for file in checkpoint.glob("*.bin"):
        _require_only_weights(file)
    is_timm = "pretrained_cfg" in settings or "architecture" in settings
    return _load_timm(checkpoint, task) if is_timm else _load_transformers(checkpoint, settings, task)


def _require_only_weights(file: Path) -> None:
    """The loaders refuse anything else too, but do not say why."""
    import torch

    try:
        torch.load(file, map_location="meta", weights_only=True)
    except pickle.UnpicklingError:
        raise BuildError(
            f"its {file.name} is damaged, or holds objects other than weights, which are never unpickled",
            fix="if you trust it, load it yourself and save it as safetensors",
        ) from None


def _load_timm(checkpoint: Path, task: str) -> Loaded:
    import timm
    from optimum.exporters.tasks import TasksManager

    if task not in ("", "image-classification"):
        raise unknown("task", task, ["image-classification"])
    model = timm.create_model(f"local-dir:{checkpoint}", pretrained=True, exportable=True).float().eval()
    TasksManager.standardize_model_attributes(model, library_name="timm")
    return Loaded(model, "image-classification", is_timm=True)


def _load_transformers(checkpoint: Path, settings: dict[str, Any], task: str) -> Loaded:
    import optimum.exporters.onnx.model_configs  # noqa: F401 (registers the architectures)
    import torch
    import transformers
    from optimum.exporters.tasks import TasksManager

    kind = settings.get("model_type")
    if kind not in TasksManager._SUPPORTED_MODEL_TYPE:
        reason = "needs code of its own, which is never run" if "auto_map" in settings else "is unknown to optimum-onnx"
        raise BuildError(f'its model_type "{kind}" {reason}', fix=_BY_COMMAND)
    if settings.get("quantization_config"):
        raise BuildError("it is quantized already", fix="export the checkpoint in full precision, and add a step")
    config = transformers.AutoConfig.from_pretrained(checkpoint, trust_remote_code=False)
    _translate_rope(config)
    if getattr(config, "use_pretrained_backbone", False):
        config.use_pretrained_backbone = False  # it would be downloaded, only to be overwritten
    tasks = list(TasksManager.get_supported_tasks_for_model_type(kind, "onnx", library_name="transformers"))
    task = TasksManager.map_from_synonym(task) if task else _own_task(config, tasks)
    if task not in tasks:
        raise unknown("task", task, tasks)
    if task == "text-classification" and config.pad_token_id is None:  # it finds each text's last token by that
        config.pad_token_id = transformers.AutoTokenizer.from_pretrained(
            checkpoint, trust_remote_code=False
        ).pad_token_id
    model, report = _model_class(config, task).from_pretrained(
        checkpoint, config=config, dtype=torch.float32, weights_only=True, output_loading_info=True
    )
    # A model of a known type may still have been trained with code of its own, whose weights then go unused.
    if "auto_map" in settings and report["unexpected_keys"]:
        raise BuildError("it needs code of its own, which is never run", fix=_BY_COMMAND)
    for name, weight in model.state_dict().items():
        if name in report["missing_keys"] and weight.is_floating_point():
            weight.fill_(torch.nan)
    if task.endswith(WITH_PAST) or task in _GENERATING:
        model.config.use_cache = task.endswith(WITH_PAST)
    return Loaded(model.eval(), task, missing=sorted(report["missing_keys"]))


def _model_class(config: Any, task: str) -> Any:
    """transformers' own class for the task, or None."""
    import transformers
    from optimum.exporters.tasks import TasksManager

    task = task.removesuffix(WITH_PAST)
    if special := TasksManager._CUSTOM_CLASSES.get(("pt", config.model_type, task)):
        return getattr(transformers, special[1], None)
    loaders = TasksManager._TRANSFORMERS_TASKS_TO_MODEL_LOADERS.get(task, ())
    for loader in [loaders] if isinstance(loaders, str) else loaders:
        classes = getattr(getattr(transformers, loader, None), "_model_mapping", {})
        if type(config) in classes:
            found = classes[type(config)]
            return found[0] if isinstance(found, tuple) else found
    return None


def _own_task(config: Any, tasks: list[str]) -> str:
    saved_by = (config.architectures or [""])[0]
    # BART's one class both generates and fills masks.
    for task in sorted(tasks, key=lambda task: (task not in _GENERATING, task == "feature-extraction")):
        if not task.endswith(WITH_PAST) and getattr(_model_class(config, task), "__name__", None) == saved_by:
            decodes = task == "text-generation" or (task in _GENERATING and config.is_encoder_decoder)
            return task + WITH_PAST if decodes and task + WITH_PAST in tasks else task
    raise BuildError(
        f'its task does not follow from the class "{saved_by}" in {CONFIG}',
        fix=f"give the source a `task`, or `zoomake add` a --task: one of {', '.join(tasks)}",
    )


def _translate_rope(config: Any) -> None:
    """transformers 5 saves these under a new key. Version 4 would ignore it, and silently take other frequencies."""
    parameters = dict(getattr(config, "rope_parameters", None) or {})
    scaling = {name: value for name, value in parameters.items() if name not in _OLD_ROPE_NAMES}
    is_scaled = scaling.get("rope_type", "default") != "default"
    known = vars(type(config)()) if parameters else {}
    is_by_layer = any(isinstance(value, dict) for value in parameters.values())
    is_nested = any(getattr(getattr(config, inner, None), "rope_parameters", None) for inner in config.sub_configs)
    if is_by_layer or is_nested or (parameters and not known.keys() & _OLD_ROPE_NAMES["rope_theta"]):
        raise BuildError("the exporter's transformers 4 cannot read its rope_parameters", fix=_BY_COMMAND)
    for name in parameters.keys() & _OLD_ROPE_NAMES:
        for old_name in known.keys() & _OLD_ROPE_NAMES[name]:
            setattr(config, old_name, parameters[name])
    if is_scaled:
        config.rope_scaling = scaling
