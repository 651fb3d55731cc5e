"""A step that changes what a model takes or gives gets a real verdict, and the check stops a fault in it."""

from contextlib import nullcontext

import onnx
import pytest
import tomlkit

from pipeline.api import declaration, step
from pipeline.graph.surgeon import View, as_graph
from pipeline.steps.append_nms import append_nms
from pipeline.steps.bind_inputs import bind_inputs
from pipeline.steps.postprocess import postprocess
from pipeline.steps.preprocess import preprocess
from pipeline.steps.set_batch import set_batch
from pipeline.steps.set_types import set_types
from tests.checks.chains import check, failure
from tests.models import parse, with_noise
from tests.steps.detectors import yolo

CLASSIFIER = with_noise(
    parse(
        """g (float[1,3,8,8] image) => (float[1,5] logits) <int64[2] flat = {1, -1}> {
            c = Conv(image, k)  r = Relu(c)  f = Reshape(r, flat)  s = Softmax(f)  logits = MatMul(s, w) }"""
    ),
    k=(2, 3, 3, 3),
    w=(72, 5),
)
ENCODER = with_noise(
    parse(
        """g (int64[n,t] input_ids, int64[n,t] attention_mask, float gain) => (float[n,t,4] hidden) {
            e = Gather(table, input_ids)  hidden = Mul(e, gain) }"""
    ),
    table=(1000, 4),
)
TAKES_BYTES = parse("g (uint8[1,30,30,3] image) => (float[1,30,30,3] y) { y = Cast<to=1>(image) }")
CAMERA = {"size": ["h", "w"], "swap_channels": True, "scale": 1 / 255, "mean": [0.485, 0.456, 0.406], "std": 0.25}
POOLED = {"kind": "mean_pool", "mask": "attention_mask"}
BOXES = {"head": "yolo", "score_threshold": 0.25, "iou_threshold": 0.45}


def with_fault(function, fault):
    """The step, with its own reference and parameters, and with `fault` applied to the graph that it leaves."""
    declared = declaration(function)

    def planted(graph, **parameters):
        report = function(graph, **(parameters | fault if isinstance(fault, dict) else parameters))
        if callable(fault):
            with as_graph(graph) if isinstance(graph, onnx.ModelProto) else nullcontext(View(graph)) as view:
                fault(view.graph)
        return report

    planted.__wrapped__, planted.__annotations__ = function, function.__annotations__
    options = {name: getattr(declared, name) for name in ("changes", "weights", "reference", "test_tensors")}
    return step(**options)(planted)


def last(graph, op):
    return [node for node in graph.nodes if node.op == op][-1]


def attribute(op, **values):
    return lambda graph: last(graph, op).attrs.update(values)


def operator(old, new):
    return lambda graph: setattr(last(graph, old), "op", new)


def lost_fraction(graph):
    cast = last(graph, "Cast")
    cast.inputs[0] = graph.layer(op="Floor", inputs=[cast.inputs[0]], outputs=["whole"])[0]


FAULTS = {
    "set_batch: a Softmax over the batch": (CLASSIFIER, set_batch, {"size": "n"}, attribute("Softmax", axis=0)),
    "set_batch: the same at a fixed size": (CLASSIFIER, set_batch, {"size": 4}, attribute("Softmax", axis=0)),
    "preprocess: no swap": (CLASSIFIER, preprocess, CAMERA, {"swap_channels": False}),
    "preprocess: the mean in the frames' order": (CLASSIFIER, preprocess, CAMERA, {"mean": CAMERA["mean"][::-1]}),
    "preprocess: 256 for 255": (CLASSIFIER, preprocess, CAMERA, {"scale": 1 / 256}),
    "preprocess: nearest": (CLASSIFIER, preprocess, CAMERA, attribute("Resize", mode="nearest")),
    "preprocess: aligned corners": (
        CLASSIFIER,
        preprocess,
        CAMERA | {"size": [12, 20]},
        attribute("Resize", coordinate_transformation_mode="align_corners"),
    ),
    "preprocess: bytes that are cut off": (TAKES_BYTES, preprocess, {"size": [48, 64]}, operator("Add", "Max")),
    "softmax: another axis": (CLASSIFIER, postprocess, {"kind": "softmax"}, attribute("Softmax", axis=0)),
    "sigmoid: tanh": (CLASSIFIER, postprocess, {"kind": "sigmoid"}, operator("Sigmoid", "Tanh")),
    "argmax: argmin": (CLASSIFIER, postprocess, {"kind": "argmax"}, operator("ArgMax", "ArgMin")),
    "top_k: the smallest": (CLASSIFIER, postprocess, {"kind": "top_k", "k": 2}, attribute("TopK", largest=0)),
    "l2_normalize: L1": (CLASSIFIER, postprocess, {"kind": "l2_normalize"}, operator("ReduceL2", "ReduceL1")),
    "mean_pool: no mask": (ENCODER, postprocess, POOLED, {"mask": ""}),
    "last_token: no mask": (ENCODER, postprocess, POOLED | {"kind": "last_token"}, {"mask": ""}),
    "set_types: a lost fraction": (CLASSIFIER, set_types, {"types": {"logits": "float16"}}, lost_fraction),
    "bind_inputs: another value": (ENCODER, bind_inputs, {"values": {"gain": 2}}, {"values": {"gain": 2.01}}),
    "yolo: another overlap": (yolo(), append_nms, BOXES, {"iou_threshold": 0.7}),
    "yolo: another score": (yolo(), append_nms, BOXES, {"score_threshold": 0.27}),
    "yolo: by class": (yolo(), append_nms, BOXES, {"per_class": True}),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_step_is_verified_and_a_fault_is_stopped(tmp_path, name):
    source, function, parameters, fault = FAULTS[name]
    assert check(tmp_path, source, (function, parameters))["verdict"] in ("identical", "close")
    assert "disagrees with its reference" in failure(tmp_path, source, (with_fault(function, fault), parameters)).what


def test_references_compose(tmp_path):
    steps = [(set_batch, {"size": "n"}), (preprocess, CAMERA), (postprocess, {"kind": "top_k", "k": 2})]
    steps.append((set_types, {"types": {"logits_indices": "int32"}}))
    assert check(tmp_path, CLASSIFIER, *steps)["verdict"] in ("identical", "close")


@pytest.mark.parametrize("backend", ["tensorrt", "ax620e", "ax637", "ax650"])
@pytest.mark.parametrize("element", ["float", "uint8"])
@pytest.mark.slow
def test_preprocess_passes_the_rules(zoo, backend, element):
    text = f"g ({element}[1,3,8,8] x) => (float[1,2,6,6] y) {{ f = Cast<to=1>(x)  y = Conv(f, k) }}"
    zoo.save("m.onnx", with_noise(parse(text, 13, 8), k=(2, 3, 3, 3)))
    mean = [-1, -2, -3]  # so that the values fit uint8
    steps = [{"use": "preprocess", "size": [12, 16], "swap_channels": True, "mean": mean, "std": 2, "scale": 0.7}]
    zoo.manifest(
        tomlkit.dumps({"models": {"m": {"source": {"path": "m.onnx"}, "targets": {backend: {"steps": steps}}}}})
    )
    zoo.doit()
    (entry,) = zoo.json("dist/index.json")["artifacts"]
    assert entry["verdicts"]["equivalence"] in ("identical", "close")


def test_the_trunk_of_a_plug_in_is_compared_at_other_sizes(tmp_path):
    steps = [(set_batch, {"size": "n"}), (append_nms, BOXES | {"kind": "efficient_trt"})]
    record = check(tmp_path, yolo("1,7,40"), *steps, sizes=({"n": 3},))
    assert (record["verdict"], '"x" [3, 7, 40]' in record["inputs"]) == ("identical", True)
