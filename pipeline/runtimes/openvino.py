"""Converting a model to OpenVINO's IR, and running that on the CPU."""

from pathlib import Path
from typing import Any

from pipeline.api import Tensors
from pipeline.runtimes.refusal import refusal
from pipeline.runtimes.session import Feed, Model

CONFIG = {"INFERENCE_PRECISION_HINT": "f32"}
"""For the checks and for `deploy`. A CPU with bf16 or f16 would otherwise compute in that type."""


def convert(model: Path, xml: Path, fp16: bool) -> None:
    import openvino as ov

    try:
        # Unlike convert_model, read_model records no path in the result.
        converted = ov.Core().read_model(model)
        _free_drawn_sizes(converted)
        ov.save_model(converted, xml, compress_to_fp16=fp16)
    except Exception as error:  # OpenVINO's errors have no common base
        raise refusal(f"OpenVINO {_version()} cannot convert the model", error, model) from None


def _free_drawn_sizes(model: Any) -> None:
    """Keep OpenVINO from fixing a size that is drawn at random, after which it writes past the end of its memory.

    It draws once to infer shapes, unless the draws depend on an input's values. So they get an input's values times 0.
    """
    import openvino.opset13 as ops

    drawn = [node for node in model.get_ops() if node.get_type_name() == "RandomUniform"]
    drawn = [node for node in drawn if node.get_output_partial_shape(0).is_static]
    if not drawn or not model.get_parameters():
        return
    flat = ops.reshape(model.get_parameters()[0], [-1], special_zero=False)
    for node in drawn:
        lowest, kind = node.input_value(1), node.get_input_element_type(1)
        zero = ops.multiply(ops.reduce_sum(ops.convert(ops.not_equal(flat, flat), kind), [0]), ops.constant(0, kind))
        node.input(1).replace_source_output(ops.add(lowest, zero).output(0))
    model.validate_nodes_and_infer_types()


class OpenVinoModel(Model):
    def __init__(self, path: Path, threads: int | None = None) -> None:
        import openvino as ov

        self.name, self._path = f"OpenVINO {_version()}", path
        config = CONFIG | ({"INFERENCE_NUM_THREADS": str(threads)} if threads else {})
        try:
            self._compiled = ov.Core().compile_model(path, "CPU", config)
        except Exception as error:
            raise refusal(f"{self.name} cannot compile the model", error, path) from None

    def run(self, feed: Feed) -> Tensors:
        compiled = self._compiled
        if strange := [port.any_name for port in compiled.inputs if port.get_names().isdisjoint(feed)]:
            what = f"{self.name} changes the model's inputs"
            raise refusal(what, f'one is now "{strange[0]}"', self._path, loaded=True)
        # It may drop an input that nothing reads.
        kept = {name for port in compiled.inputs for name in port.get_names()}
        try:
            results = compiled({name: array for name, array in feed.items() if name in kept})
        except Exception as error:
            raise refusal(f"{self.name} cannot run the model", error, self._path, loaded=True) from None
        return {name: results[port] for port in compiled.outputs for name in port.get_names()}


def _version() -> str:
    import openvino as ov

    return str(ov.get_version().partition("-")[0])
