"""Comparing an export with its checkpoint, in the exporter's environment, at sizes other than those it was traced at.

A model that generates is run as optimum runs it: the start of a text at once, and then a token at a time through the
cache. The checkpoint gets the whole text at once.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.errors import BuildError
from pipeline.sources.checkpoint.loading import WITH_PAST, Loaded
from pipeline.util.text import shortened

_TOLERANCE = 1e-3
"""Of an output's largest value."""
_BATCH, _TOKENS, _CACHED_STEPS = 3, 11, 2
_RUNNERS = {
    "text-generation": "ORTModelForCausalLM",
    "text2text-generation": "ORTModelForSeq2SeqLM",
    "automatic-speech-recognition": "ORTModelForSpeechSeq2Seq",
    "image-to-text": "ORTModelForVision2Seq",
}


@dataclass(frozen=True)
class Run:
    """torch's tensors, by their names in the export."""

    inputs: dict[str, Any]
    outputs: dict[str, Any]


def reference_run(loaded: Loaded, preprocessors: list[Any]) -> Run:
    import torch
    from optimum.exporters.tasks import TasksManager

    model, library = loaded.model, "timm" if loaded.is_timm else "transformers"
    task = loaded.task.removesuffix(WITH_PAST) if loaded.generates else loaded.task
    declare = TasksManager.get_exporter_config_constructor("onnx", model, task, library_name=library)
    declared = declare(model.config, preprocessors=preprocessors)
    inputs = declared.generate_dummy_inputs(framework="pt", batch_size=_BATCH, sequence_length=_TOKENS)
    if loaded.generates:
        inputs = _for_generating(model, inputs)
    with torch.no_grad():
        results = model(**declared.rename_ambiguous_inputs(dict(inputs)))
    named = {"logits": results} if loaded.is_timm else results
    outputs = {declared.torch_to_onnx_output_map.get(name, name): value for name, value in named.items()}
    outputs = {name: outputs[name] for name in declared.outputs if torch.is_tensor(outputs.get(name))}
    if any(value.isnan().any() for value in outputs.values()):
        if loaded.missing:
            raise BuildError(
                f'the checkpoint lacks weights that the task "{loaded.task}" needs',
                details=[shortened(loaded.missing)],
                fix="give the `task` that it was trained for, or leave that out",
            )
        raise BuildError("the checkpoint itself gives NaN", fix="export one from before its training diverged")
    return Run(inputs, outputs)


def _for_generating(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    import torch

    tokens = torch.randint(model.get_output_embeddings().weight.shape[0], (_BATCH, _TOKENS))
    if not model.config.is_encoder_decoder:
        return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    encoded = {name: value for name, value in inputs.items() if not name.startswith("decoder_")}
    return encoded | {"decoder_input_ids": tokens}


def require_same_results(loaded: Loaded, reference: Run, folder: Path) -> None:
    import torch

    actual = (_generate if loaded.generates else _run)(loaded, reference, folder)
    compared = [name for name in reference.outputs if name in actual]
    if not compared:
        raise BuildError("it has no output in common with the checkpoint", fix="try another `task`")
    for name in compared:
        expected, found = reference.outputs[name].double(), torch.as_tensor(actual[name]).double()
        if expected.shape != found.shape:
            fault = f"has the shape {list(found.shape)}, and the checkpoint's {list(expected.shape)}"
        else:
            largest = expected.nan_to_num(posinf=0, neginf=0).abs().max().item()
            if torch.allclose(found, expected, rtol=0, atol=_TOLERANCE * largest):
                continue
            fault = f"is off by {(found - expected).abs().max().item():.3g}, among values of up to {largest:.3g}"
        raise BuildError(
            "its results differ from the checkpoint's",
            details=[f'the output "{name}" {fault}'],
            fix="try another `opset`, or export it with a `command` source",
        )


def _run(loaded: Loaded, reference: Run, folder: Path) -> dict[str, Any]:
    import onnxruntime

    session = onnxruntime.InferenceSession(folder / "model.onnx")
    feed = {value.name: reference.inputs[value.name].numpy() for value in session.get_inputs()}
    return dict(zip([value.name for value in session.get_outputs()], session.run(None, feed), strict=True))


def _generate(loaded: Loaded, reference: Run, folder: Path) -> dict[str, Any]:
    import optimum.onnxruntime
    import torch

    has_cache = loaded.task.endswith(WITH_PAST)
    runner = getattr(optimum.onnxruntime, _RUNNERS[loaded.task.removesuffix(WITH_PAST)])
    model = runner.from_pretrained(folder, use_cache=has_cache, use_io_binding=False)
    key = "decoder_input_ids" if loaded.model.config.is_encoder_decoder else "input_ids"
    start, cache, logits = 0, None, []
    for end in range(_TOKENS - _CACHED_STEPS if has_cache else _TOKENS, _TOKENS + 1):
        feed = reference.inputs | {key: reference.inputs[key][:, start:end]}
        if key == "input_ids":
            feed["attention_mask"] = feed["attention_mask"][:, :end]
            feed["position_ids"] = torch.arange(start, end).repeat(_BATCH, 1)
        results = model(**feed, past_key_values=cache, use_cache=has_cache)
        start, cache = end, results.past_key_values
        logits.append(results.logits)
    return {"logits": torch.cat(logits, dim=1)}
