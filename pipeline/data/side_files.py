"""The side files that say how a model takes its data: its tokenizer and its settings, as transformers saves them."""

import contextlib
import json
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.errors import BuildError, missing_extra, no_file
from pipeline.manifest.data_kinds import PREPROCESSOR, TOKENIZER, DataSet
from pipeline.store.text import read_text

if TYPE_CHECKING:
    from tokenizers import CompiledTokenizer

_MOST_BYTES = 1 << 30
_KEYS = {TOKENIZER: "tokenizer", PREPROCESSOR: "preprocessor"}


def settings(data: DataSet, name: str) -> dict[str, Any]:
    """The table in a side file. Empty if the model has no such file."""
    return read_table(data.side_files[name]) if name in data.side_files else {}


def read_table(path: str) -> dict[str, Any]:
    try:
        table = json.loads(_text(path))
    except (ValueError, RecursionError) as error:
        raise BuildError(f"{path} is not JSON: {error}", fix="mend it, or get it again") from None
    if not isinstance(table, dict):
        raise BuildError(f"{path} holds no JSON object", fix="mend it, or get it again")
    return table


@contextlib.contextmanager
def interpreting(path: str, form: str) -> Iterator[None]:
    """A value of the wrong kind in a file of the user's is their mistake, and no fault of the code that reads it."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise BuildError(f"{path} is not {form}", details=[problem], fix="mend it, or get it again") from None


def as_size(value: Any) -> int:
    """For use while `interpreting`."""
    if int(value) < 1:
        raise ValueError(f"{value} is no size")
    return int(value)


def require_side_file(data: DataSet, name: str) -> str:
    if name not in data.side_files:
        named = f', or give the data set {_KEYS[name]} = "PATH"' if name in _KEYS else ""
        raise BuildError(
            f"{data} needs the model's {name}", where=data.where, fix=f"list it among the model's files{named}"
        )
    return data.side_files[name]


def load_tokenizer(data: DataSet) -> "CompiledTokenizer":
    if not find_spec("tokenizers"):
        raise missing_extra(f"a data set of {data.kind}", "audio" if data.kind == "audio" else "text")
    from tokenizers import Tokenizer

    path = require_side_file(data, TOKENIZER)
    text = _text(path)
    try:
        return Tokenizer.from_str(text).compile()
    except Exception as error:  # its errors have no common base
        raise BuildError(
            f"{path} is no tokenizer that the library tokenizers reads",
            details=[str(error)],
            fix="give the tokenizer.json that save_pretrained writes",
        ) from None


def _text(path: str) -> str:
    if not Path(path).is_file():
        raise no_file(path, "put the file there, or correct the path, which is relative to the manifest")
    return read_text(Path(path), path, _MOST_BYTES)
