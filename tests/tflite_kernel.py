"""The real TFLite_Detection_PostProcess kernel, run from a model of that one operator."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from flatbuffers import flexbuffers

_FLOAT_OPTIONS = ("nms_score_threshold", "nms_iou_threshold", "y_scale", "x_scale", "h_scale", "w_scale")


def detect(encodings, scores, anchors, **options):
    """The kernel's results for one image, named as `append_nms` names them, with the rows that it leaves unset zeroed.

    `encodings` and `anchors` are [N,4] and `scores` [N,W]. `options` are the operator's own.
    """
    inputs = [np.float32(encodings)[None], np.float32(scores)[None], np.float32(anchors)]
    interpreter = Interpreter(model_content=_model([array.shape for array in inputs], options), num_threads=1)
    interpreter.allocate_tensors()
    for index, array in enumerate(inputs):
        interpreter.set_tensor(index, array)
    interpreter.invoke()
    boxes, classes, found_scores, count = (interpreter.get_tensor(index)[0] for index in range(3, 7))

    rows = np.arange(len(classes))
    if options["use_regular_nms"]:
        written = rows < count
    else:
        detection, rank = np.divmod(rows, options["max_classes_per_detection"])
        written = (detection < count) & (rank < options["num_classes"])
    return {
        "num_detections": np.int32([count]),
        "nmsed_boxes": np.where(written[:, None], boxes, 0),
        "nmsed_scores": np.where(written, found_scores, 0),
        "nmsed_classes": np.where(written, classes, 0),
    }


def _model(input_shapes, options):
    typed = {key: float(value) if key in _FLOAT_OPTIONS else value for key, value in options.items()}
    operator = _make(
        schema.OperatorT, inputs=[0, 1, 2], outputs=[3, 4, 5, 6], customOptions=list(flexbuffers.Dumps(typed))
    )
    tensors = [
        _make(schema.TensorT, name=f"tensor{index}", shape=list(shape), type=schema.TensorType.FLOAT32)
        for index, shape in enumerate([*input_shapes, (), (), (), ()])
    ]
    graph = _make(schema.SubGraphT, tensors=tensors, inputs=[0, 1, 2], outputs=[3, 4, 5, 6], operators=[operator])
    custom = schema.BuiltinOperator.CUSTOM
    code = _make(
        schema.OperatorCodeT,
        builtinCode=custom,
        deprecatedBuiltinCode=custom,
        customCode="TFLite_Detection_PostProcess",
    )
    model = _make(schema.ModelT, version=3, operatorCodes=[code], subgraphs=[graph], buffers=[schema.BufferT()])
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def _make(kind, **fields):
    table = kind()
    vars(table).update(fields)
    return table
