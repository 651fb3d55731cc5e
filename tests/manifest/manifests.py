"""Loading a manifest's text with the real steps and backends, without doit."""

from functools import cache

from pipeline.backends.base import built_in
from pipeline.backends.registry import BUILT_IN
from pipeline.manifest.document import parse_document
from pipeline.manifest.load import Vocabulary, load_manifest
from pipeline.manifest.schema import COMMAND_STEP, table
from pipeline.plugins.backends import describe
from pipeline.plugins.steps import describe_built_in

SHA256 = "ab" * 32
_ADAPT = table({"backend": {"type": "string", "format": "backend"}})


@cache
def _vocabulary():
    steps = describe_built_in(["rename", "set_outputs", "set_metadata", "remove_uint8_casts"])
    return Vocabulary(
        {name: step["schema"] for name, step in steps.items()} | {"command": COMMAND_STEP, "adapt": _ADAPT},
        {name: describe(built_in(name)) for name in BUILT_IN},
    )


def load(text):
    return load_manifest(parse_document(text), _vocabulary())


def model_with(*lines, name="m", source='{ path = "m.onnx" }'):
    return "\n".join([f"[models.{name}]", f"source = {source}", *lines, ""])
