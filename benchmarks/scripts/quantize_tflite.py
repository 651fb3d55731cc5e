"""Quantize an FP32 .tflite file with ai-edge-quantizer's static recipe. This runs in that tool's environment."""

import sys
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from ai_edge_quantizer import quantizer, recipe

if __name__ == "__main__":
    _, source, samples, folder = sys.argv[1:]
    ((key, signature),) = Interpreter(model_path=source).get_signature_list().items()
    (images,) = np.load(samples).values()
    tool = quantizer.Quantizer(source, recipe.static_wi8_ai8())
    for operator in ("PADV2", "INPUT", "OUTPUT"):  # it crashes on the first; the others keep the interface in floats
        tool.update_quantization_recipe(".*", operator, algorithm_key="no_quantize")
    feeds = [{signature["inputs"][0]: np.ascontiguousarray(image.transpose(0, 2, 3, 1))} for image in images]
    Path(folder, "model.tflite").write_bytes(tool.quantize(tool.calibrate({key: feeds})).quantized_model)
