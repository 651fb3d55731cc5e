"""The export itself. It runs in the exporter's environment, in a folder that holds only the checkpoint."""

import json
import shutil
from pathlib import Path
from typing import Any

from pipeline.errors import BuildError
from pipeline.sources import layout
from pipeline.sources.checkpoint import comparison, loading

CHECKPOINT, OUTPUT = "checkpoint", "output"
_LONGEST_MESSAGE = 600


def export(name: str, task: str, opset: int | None) -> None:
    """`name` is what messages call the export."""
    try:
        _export(Path(CHECKPOINT), Path(OUTPUT), task, opset)
    except BuildError as error:
        error.what = f"{name} failed: {error.what}"
        raise
    except Exception as error:  # the libraries' errors have no common base
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise
        words = " ".join(f"{type(error).__name__}: {error}".split())
        raise BuildError(
            f"{name} failed",
            details=[words[:_LONGEST_MESSAGE]],
            fix="see that the checkpoint's files are whole; else try another `task` or `opset`, or a `command` source",
        ) from None


def _export(checkpoint: Path, output: Path, task: str, opset: int | None) -> None:
    from optimum.exporters.onnx import onnx_export_from_model
    from optimum.utils.save_utils import maybe_load_preprocessors
    from transformers import set_seed

    loaded = loading.load(checkpoint, task)
    preprocessors = [] if loaded.is_timm else maybe_load_preprocessors(checkpoint, trust_remote_code=False)
    set_seed(0)
    reference = comparison.reference_run(loaded, preprocessors)  # before the exporter patches the model
    onnx_export_from_model(
        loaded.model,
        output,
        opset=opset,
        task=loaded.task,
        monolith=not loaded.generates,
        preprocessors=preprocessors,
        do_validation=False,  # it only warns of a difference, and tries only the sizes that it traced
    )
    if (output / layout.MERGED_DECODER).exists():
        for decoder in layout.SPLIT_DECODERS:
            for file in output.glob(f"{decoder}*"):
                file.unlink()
    if loaded.is_timm:
        shutil.copyfile(checkpoint / layout.CONFIG, output / layout.CONFIG)  # optimum's lacks the labels
        if settings := _timm_preprocessor(loaded.model.pretrained_cfg):
            (output / "preprocessor_config.json").write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
    for name in layout.side_files([file.name for file in checkpoint.iterdir()]):
        if not (output / name).exists():  # optimum silently leaves out what it cannot load
            shutil.copyfile(checkpoint / name, output / name)
    comparison.require_same_results(loaded, reference, output)


def _timm_preprocessor(published: dict[str, Any]) -> dict[str, Any]:
    """What timm does to an image for evaluation, as transformers writes it. Empty where that has no equal."""
    from PIL import Image

    _, height, width = published["input_size"]
    mode, fraction = published.get("crop_mode") or "center", published.get("crop_pct") or 0.875
    if mode == "squash":
        size = {"height": int(height / fraction), "width": int(width / fraction)}
    elif mode == "center" and height == width:
        size = {"shortest_edge": int(height / fraction)}
    else:
        return {}
    return {
        "image_processor_type": "BitImageProcessor",
        "do_resize": True,
        "size": size,
        "resample": Image.Resampling[published["interpolation"].upper()].value,
        "do_center_crop": True,
        "crop_size": {"height": height, "width": width},
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "image_mean": list(published["mean"]),
        "image_std": list(published["std"]),
    }
