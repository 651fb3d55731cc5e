"""Replacing an SSD's or a YOLO's post-processing with NMS, in standard operators or as a TensorRT plug-in."""

from collections.abc import Mapping
from dataclasses import asdict

import onnx

from pipeline.api import Effects, Report, step
from pipeline.errors import BuildError, require_known
from pipeline.graph import boundary, dataflow, declared, names, value_info
from pipeline.graph.builder import Builder
from pipeline.graph.frames import METADATA_KEY, Framing
from pipeline.graph.interface import Dimension, fed_inputs, shape_of
from pipeline.graph.opsets import convert_opset
from pipeline.onnx_io import walk
from pipeline.steps.append_nms import reference, standard, tensorrt, yolo
from pipeline.steps.append_nms.frame_pixels import FrameMap
from pipeline.steps.append_nms.inputs import (
    EXTRAS,
    OUTPUTS,
    Head,
    Kind,
    Settings,
    head_tensors,
    read_head,
    split_yolo_head,
)

_PLUGINS = {"tflite_trt": tensorrt.write_tflite, "efficient_trt": tensorrt.write_efficient}


@step(changes="rounding", weights=False, reference=reference.expected, test_tensors=reference.invented_heads)
def append_nms(
    model: onnx.ModelProto,
    *,
    kind: Kind = "onnx",
    head: Head = "ssd",
    boxes: str | None = None,
    scores: str = "convert_scores",
    anchors: str = "anchors",
    max_detections: int = 10,
    max_classes_per_detection: int = 1,
    iou_threshold: float = 0.6,
    score_threshold: float = 0.1,
    background_label_id: int = 0,
    num_classes: int | None = None,
    y_scale: float = 10.0,
    x_scale: float = 10.0,
    h_scale: float = 5.0,
    w_scale: float = 5.0,
    per_class: bool = False,
    keypoints: int | None = None,
    frame_pixels: bool = False,
) -> Report:
    """Replace a detector's tail with box decoding and non-maximum suppression.

    `head = "ssd"` reads three tensors by name. `boxes`, by default "concat", holds encodings (y, x, h, w) as `[B,N,4]`
    or `[B,N,1,4]`, which are divided by `y_scale`, `x_scale`, `h_scale` and `w_scale`. `scores` holds activated scores
    as `[B,N,C]`. `anchors` holds (y centre, x centre, h, w) as `[N,4]` or `[B,N,4]`. `num_classes` is C, background
    included, and is needed only if the graph does not tell it. `background_label_id` is the column to ignore, or -1 for
    none.

    `head = "yolo"` reads the only output of rank 3, or `boxes`, as `[B,4+C,N]`: centre x, centre y, width, height, and
    the activated scores, as Ultralytics exports YOLOv8 and YOLO11. It has no anchors, scales or background, and its
    boxes come out as (x1, y1, x2, y2) in the units that they had. Its `kind` is `onnx` or `efficient_trt`. Rows after
    the `num_classes` scores, a pose's `keypoints` or a segmentation's coefficients, come out as `nmsed_extras`
    (`[B,K,E]`), and the model's other outputs then stay. Ultralytics' metadata gives both numbers.

    After `preprocess`, `frame_pixels` gives boxes and keypoints in the frame's pixels, not clipped to it. That and the
    extras need `kind = "onnx"`. With either head, scores outside 0 to 1 fail the check.

    The outputs become `num_detections` (int32, `[B,1]`), `nmsed_boxes` (`[B,K,4]`), `nmsed_scores` and `nmsed_classes`
    (`[B,K]`), and the old tail is removed. At most `max_detections` boxes stay. A box needs a score of
    `score_threshold`, and is suppressed by a better one that overlaps it by more than `iou_threshold`.

    `kind = "onnx"` uses standard operators, from opset 11, and equals TFLite's kernel, padded with zeros. It drops the
    background column and numbers the other classes from 0. K is `max_detections` times `max_classes_per_detection`.
    With `per_class` only boxes of one class suppress each other, and of an SSD's at most 100 of a class stay. Without
    it each anchor competes with its best class. The other kinds write TensorRT's plug-in nodes, whose results differ
    as the manual's recipe for a TFLite SSD shows.
    """
    graph = model.graph
    ranks = {value.name: len(shape_of(value) or ()) for value in graph.output}
    tensors = head_tensors(head, boxes, scores, anchors, ranks)
    settings = Settings(
        kind=kind,
        head=head,
        boxes=tensors[0],
        scores=scores,
        anchors=anchors,
        max_detections=max_detections,
        max_classes_per_detection=max_classes_per_detection,
        iou_threshold=iou_threshold,
        score_threshold=score_threshold,
        background_label_id=-1 if head == "yolo" and background_label_id == 0 else background_label_id,
        y_scale=y_scale,
        x_scale=x_scale,
        h_scale=h_scale,
        w_scale=w_scale,
        per_class=per_class,
    )
    require_known("tensor", tensors, dataflow.defined(graph))
    _refuse_taken_outputs(graph, tensors)
    plugin_inputs = tensors if kind != "onnx" else []
    effects = Effects(plugin_inputs=plugin_inputs, same_as="append_nms", parameters=asdict(settings))
    report = Report(effects=effects)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    inputs = {value.name: shape_of(value) for value in fed_inputs(graph)}
    if kind == "onnx" and 0 < (opset := walk.opset(model)) < standard.LOWEST_OPSET:
        report.warnings += convert_opset(model, standard.LOWEST_OPSET)[1]
        report.changed.append(f"raised the opset from {opset} to {standard.LOWEST_OPSET} for NMS")
    types = boundary.ranked_types(model, tensors, report)
    builder = Builder(names.FreshNames(graph), "nms", walk.opset(model))
    kept = []
    if head == "yolo":
        shape = declared.shape(types[settings.boxes]) or []
        rows = yolo.read_rows(settings.boxes, shape, num_classes, keypoints, metadata)
        found = split_yolo_head(builder, settings.boxes, rows, types)
        yolo.refuse_objectness(settings.boxes, found.anchor_count, _image_sizes(inputs, metadata))
        kept = [value for value in graph.output if rows.extras and value.name != settings.boxes]
        if frame_pixels and rows.extras and not kept and not rows.keypoints and keypoints is None:
            raise BuildError(
                f"append_nms cannot tell whether the {rows.extras} rows after the scores are in pixels",
                fix="set keypoints to their number, or to 0",
            )
    else:
        found = read_head(settings, num_classes, types)
    settings.expect("kind", kind == "onnx" or not (found.extras or frame_pixels), "of onnx for extras or frame_pixels")
    frame = FrameMap(builder, Framing.recorded(metadata), head, inputs) if frame_pixels else None
    results = (
        standard.write(builder, found, settings, frame) if kind == "onnx" else _PLUGINS[kind](builder, found, settings)
    )

    builder.insert(model, len(graph.node))
    outputs = (*OUTPUTS, EXTRAS)[: len(results)]
    report.renamed = {name: builder.names.take(f"{name}_replaced") for name in outputs if builder.names.is_tensor(name)}
    moves = report.renamed | {result.name: name for result, name in zip(results, outputs, strict=True)}
    boundary.replace_outputs(graph, [*results, *kept])
    for scope in walk.graphs(graph):
        value_info.drop_records(scope, set(outputs))
        names.rename_mentions(scope, moves)

    report.changed.append(f"the tail is now {kind} NMS over {found.classes} score columns")
    if kind != "onnx":
        tensorrt.import_domain(model)
        if max_classes_per_detection > 1:
            report.warnings.append(
                f"the {kind} plug-in ignores max_classes_per_detection = {max_classes_per_detection}, "
                f"and gives {max_detections} rows of one class each"
            )
    return report


def _image_sizes(inputs: Mapping[str, list[Dimension] | None], metadata: Mapping[str, str]) -> list[list[Dimension]]:
    """The heights and widths that the detector may see."""
    if METADATA_KEY in metadata:
        framing = Framing.recorded(metadata)
        return [[framing.height, framing.width]]
    return [sides for shape in inputs.values() if shape and len(shape) == 4 for sides in (shape[1:3], shape[2:])]


def _refuse_taken_outputs(graph: onnx.GraphProto, tensors: list[str]) -> None:
    """An inner tensor with the name of a new output is renamed, but these and the inputs must keep their names."""
    for name in (*tensors, *(value.name for value in graph.input)):
        if name in (*OUTPUTS, EXTRAS):
            raise BuildError(
                f'"{name}" is the name of an output that append_nms writes', fix="rename that tensor in an earlier step"
            )
