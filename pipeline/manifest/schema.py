"""The keys of `models.toml`, as JSON Schema. Steps and backends bring their own."""

from typing import Any, get_args

from pipeline.api import Changes
from pipeline.manifest.validation import Schema
from pipeline.util.fitting import Interpolation

FORMAT = 1
MAX_STEPS = 100
MAX_THREADS = 1024


def table(properties: dict[str, Schema], *required: str, **more: Any) -> Schema:
    closed: dict[str, Any] = {
        "type": "object",
        "properties": properties,
        "required": list(required),
        "additionalProperties": False,
    }
    return closed | more


def of_parameters(step: str, parameters: Schema) -> Schema:
    """A step's schema, with the words that errors use for its keys."""
    return {**parameters, "title": f"{step} parameter"}


def _text(description: str, form: str = "") -> Schema:
    return {"type": "string", "description": description} | ({"format": form} if form else {})


def _list(items: Schema, description: str, **more: Any) -> Schema:
    return {"type": "array", "items": items, "description": description, **more}


def _by_name(values: Schema, description: str) -> Schema:
    return {"type": "object", "additionalProperties": values, "description": description}


_STRING: Schema = {"type": "string"}
_NAME: Schema = {"type": "string", "format": "trimmed"}
_PATH: Schema = {"type": "string", "format": "path"}
_SIZE: Schema = {"type": "integer", "minimum": 0}
_SHA256 = _text("The hash of the download. Without it the build stops and prints the real one.", "sha256")
_DATA = _by_name({"type": "string", "format": "sha256"}, "External weight files beside the model, with their hashes.")
_MEMBER = _text("A file's name inside the archive or folder that the source gives.", "inner-name")
_DEPS = _list(_PATH, "Other files and folders that the command reads.", default=[])

SOURCES: dict[str, Schema] = {
    "url": table(
        {
            "url": _text("An HTTP(S) address.", "uri"),
            "sha256": _SHA256,
            "mirrors": _list({"type": "string", "format": "uri"}, "Further addresses, tried in order."),
            "member": _MEMBER,
            "data": _DATA,
        },
        "url",
    ),
    "hf": table(
        {
            "hf": _text("A Hugging Face repository, as owner/name.", "trimmed"),
            "file": _text("The model's path in the repository.", "inner-name"),
            "revision": _text("A commit, tag or branch; main if absent.", "trimmed"),
            "sha256": _SHA256,
            "data": _DATA,
        },
        "hf",
        "file",
    ),
    "path": table(
        {"path": _text("A local .onnx or .onnxtxt file, a folder or an archive.", "path"), "member": _MEMBER}, "path"
    ),
    "command": table(
        {
            "command": _list(
                _STRING,
                "An exporter's arguments; {output} is the file to write, and {output_dir} its folder.",
                minItems=1,
            ),
            "member": _MEMBER,
            "deps": _DEPS,
        },
        "command",
    ),
}
"""Each kind of source, by the key that marks it."""
_EXPORT: dict[str, Schema] = {
    "export": {"type": "boolean", "description": "Export a checkpoint of transformers or timm, with optimum-onnx."},
    "task": _text("optimum's name for what to export; by default, what the checkpoint was saved for.", "trimmed"),
    "opset": {"type": "integer", "minimum": 7, "description": "The opset to export to; optimum's choice if absent."},
    "member": _MEMBER,
}
CHECKPOINTS: dict[str, Schema] = {
    "hf": table(
        {"hf": SOURCES["hf"]["properties"]["hf"], "revision": _text("A commit.", "trimmed"), **_EXPORT}, "hf", "export"
    ),
    "path": table({"path": _text("A folder that save_pretrained wrote.", "path"), **_EXPORT}, "path", "export"),
}
"""The kinds that may have `export = true`, with the keys that they then have."""

COMMAND_STEP = table(
    {
        "run": _list(_STRING, "The arguments; {input} and {output} stand for the two model files.", minItems=1),
        "deps": _DEPS,
        "changes": {"enum": list(get_args(Changes)), "default": "nothing"},
        "cuts": {"type": "boolean", "default": False},
    },
    "run",
)

VERIFY_TABLE = table(
    {
        "shapes": _by_name({"type": "array", "items": _SIZE}, "The shape to feed, by input."),
        "dims": _by_name(_SIZE, "The size of each symbolic axis."),
        "ranges": _by_name(
            {
                "type": "array",
                "items": {"anyOf": [{"type": "integer"}, {"type": "number"}]},
                "minItems": 2,
                "maxItems": 2,
            },
            "The lowest and highest value to feed, by input.",
        ),
        "values": _by_name({}, "A fixed value, by input."),
        "inputs": _text('Real inputs: an .npz with arrays by name, or "data:NAME".', "samples"),
        "sizes": _list(
            _by_name({"anyOf": [_SIZE, {"type": "array", "items": _SIZE}]}, "A shape by input, or a size by axis."),
            "More sizes to run the artifact at.",
        ),
        "rtol": {"type": "number", "minimum": 0, "description": "The relative tolerance."},
        "atol": {"type": "number", "minimum": 0, "description": "The absolute tolerance."},
    }
)
_VERIFY: Schema = {
    "anyOf": [{"type": "boolean"}, VERIFY_TABLE],
    "description": "How to feed the source's inputs, or false for no check that runs or loads the model.",
}
ACCURACY = table(
    {
        "inputs": _text('The samples to measure on: an .npz, or "data:NAME".', "samples"),
        "metric": _text('top1, cosine, boxes, map, miou, perplexity, wer, or your own as "metrics.py:name".', "metric"),
        "output": _text("The output to score; may be left out where there is one."),
        "min": {"type": "number", "description": "The least that the artifact may score."},
        "max": {"type": "number", "description": "The most that it may score, where lower is better."},
        "max_drop": {
            "anyOf": [{"type": "number", "minimum": 0}, {"type": "string"}],
            "description": 'How much worse than the source it may score; "2%" is a share of the source\'s score.',
        },
        "class_axis": {"type": "integer", "description": "For top1 and miou: the output's axis of classes."},
        "boxes": _text("For boxes and map: the output with the corners."),
        "scores": _text("For boxes and map: the output with the scores."),
        "classes": _text("For boxes and map: the output with the classes."),
        "score_threshold": {
            "type": "number",
            "description": "A detection scores above it: 0.5 for boxes, and 0 for map.",
        },
    }
)
_ACCURACY: Schema = {
    "anyOf": [{"enum": [False]}, ACCURACY],
    "description": "What the artifact must score on real data, or false for no such gate.",
}
_PER_CHANNEL = [{"type": "number"}, {"type": "array", "items": {"type": "number"}, "minItems": 1, "maxItems": 4}]
DATA_SET = table(
    {
        "images": _text("A folder of images, in any depth. Its sub-folders give the labels.", "path"),
        "text": _text("A .txt file with a sample a line; or a .csv, .tsv or .jsonl file.", "path"),
        "audio": _text("A folder of clips. A transcript is NAME.txt, or in metadata.csv.", "path"),
        "annotations": _text("COCO's JSON file; or a folder of YOLO's .txt files, or of masks.", "path"),
        "labels": {"type": "boolean", "description": "false says that it has no labels."},
        "tokenizer": _text("A side file's name or a path, in place of the side file tokenizer.json.", "path"),
        "preprocessor": _text("The same for preprocessor_config.json.", "path"),
        "column": _text("The column with the text; text if absent.", "trimmed"),
        "label_column": _text("The column with the labels; label if absent.", "trimmed"),
        "max_length": {"type": "integer", "minimum": 2, "description": "The most tokens of a text."},
        "language": _text("Whisper's code for the language spoken; detected if absent.", "trimmed"),
        "scale": {"type": "number", "description": "A value is (pixel * scale - mean) / std; 1 if absent."},
        "mean": {"anyOf": _PER_CHANNEL, "description": "One number, or one for each channel; 0 if absent."},
        "std": {"anyOf": _PER_CHANNEL, "description": "One number, or one for each channel; 1 if absent."},
        "color": {"enum": ["rgb", "bgr"], "description": "The order of the channels; rgb if absent."},
        "fit": {"enum": ["stretch", "crop", "letterbox"], "description": "How an image gets the input's size."},
        "crop_fraction": {"type": "number", "description": "With crop: the share of the shorter side that is kept."},
        "interpolation": {"enum": list(get_args(Interpolation)), "description": "bilinear if absent."},
        "frame_color": {"enum": ["rgb", "bgr"], "description": "That of the frames for preprocess; color if absent."},
        "limit": {"type": "integer", "minimum": 1, "description": "Use only so many samples, evenly spread."},
        "size": _list(
            {"type": "integer", "minimum": 1},
            "Height and width, where the input leaves them open.",
            minItems=2,
            maxItems=2,
        ),
        "layout": {"enum": ["nchw", "nhwc"], "description": "Where the channels are, if the input leaves that open."},
    }
)
_BYTES = [_STRING, {"type": "integer"}]
BUDGET = table(
    {
        "size": {"anyOf": _BYTES, "description": 'The most for the model\'s files, without side files, as "30MB".'},
        "latency": _text('The most for one run on the machine that builds, as "40ms".'),
        "speedup": {"type": "number", "description": "At least so many times as fast as the source."},
        "memory": {"anyOf": _BYTES, "description": 'The most for loading and running it, as "300MB".'},
        "threads": {
            "type": "integer",
            "minimum": 1,
            "description": "The threads to time with.",
        },
    }
)
_BUDGET: Schema = {
    "anyOf": [{"enum": [False]}, BUDGET],
    "description": "The size, time and memory that the artifact may take, or false for no bounds.",
}
_STEPS = _list(
    {"anyOf": [_NAME, {"type": "object", "properties": {"use": _NAME}}]},
    "Each step is its name, or a table with `use` and parameters.",
    maxItems=MAX_STEPS,
)

_SOURCE: Schema = {
    "type": "object",
    "properties": {kind: {} for kind in SOURCES},
    "description": "Where the model comes from: url, hf, path or command.",
}
_ALLOW = _list(_NAME, 'Operators or rule names to accept, or "unverified" for a check with gaps.')
_OPTIONS: Schema = {"type": "object", "description": "The backend's options."}
_FILES = _by_name(
    {"anyOf": [_PATH, {"type": "object"}]},
    "Side files by their names in the artifact. Each is a path, a source, or a `member` of the model's source.",
)
MEMBER = table({"member": _MEMBER}, "member")
PART = table({"source": _SOURCE, "member": _MEMBER, "steps": _STEPS, "verify": _VERIFY, "accuracy": _ACCURACY})
TARGET_PART = table({"steps": _STEPS, "verify": _VERIFY, "accuracy": _ACCURACY, "allow": _ALLOW, "options": _OPTIONS})
TARGET = table(
    {
        "backend": _text("The backend; the target's name if absent.", "trimmed"),
        "steps": _STEPS,
        "verify": _VERIFY,
        "accuracy": _ACCURACY,
        "budget": _BUDGET,
        "allow": _ALLOW,
        "external_data": {"type": "boolean", "description": "Keep the weights in model.onnx.data."},
        "options": _OPTIONS,
        "files": _FILES,
        "parts": _by_name(TARGET_PART, "What this target adds for single parts."),
        "matrix": _by_name(
            {"anyOf": [{"type": "array"}, {"type": "object"}]},
            'Axes of values. Each combination is a target, in which "{axis}" stands for the value.',
        ),
    }
)
MODEL = table(
    {
        "source": _SOURCE,
        "parts": _by_name(PART, "The graphs of a model that has several. Each ships as PART.onnx."),
        "files": _FILES,
        "extends": {
            "anyOf": [_NAME, {"type": "array", "items": _NAME}],
            "description": "Templates whose keys it takes. Tables merge, and anything else is replaced.",
        },
        "license": _text("The model's licence, recorded in each artifact."),
        "tags": _list(_NAME, "Names for `doit tag:TAG`."),
        "steps": _STEPS,
        "verify": _VERIFY,
        "accuracy": _ACCURACY,
        "budget": _BUDGET,
        "targets": _by_name(TARGET, "The artifacts to make; one, for the backend onnx, if absent."),
    }
)
ZOO = table(
    {
        "format": {"enum": [FORMAT], "description": "The manifest's format."},
        "default": _list(_NAME, "Models, tags or tasks that a bare `doit` builds; everything if absent."),
        "plugins": _list(_PATH, "Python files that define steps."),
        "require_verified": {"type": "boolean", "description": "Let an unverified artifact fail the build."},
        "cache": _text("A shared cache: a folder, or a URL such as s3://bucket/prefix.", "trimmed"),
    }
)
MANIFEST = table(
    {
        "zoo": ZOO,
        "templates": _by_name({"type": "object"}, "Keys that models share, by name."),
        "data": _by_name(DATA_SET, 'Data sets, for "data:NAME".'),
        "models": _by_name(MODEL, "The models, by name."),
    }
)
