"""Values as a user would type them in the manifest."""

import datetime
import json
import math
import re
from collections.abc import Mapping


def toml_value(value: object) -> str:
    if isinstance(value, Mapping):
        return f"{{ {toml_pairs(value)} }}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(toml_value, value))}]"
    if isinstance(value, datetime.date | datetime.time) or (isinstance(value, float) and not math.isfinite(value)):
        return str(value)
    # JSON's escapes are TOML's too, but JSON leaves some unprintable characters as they are.
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in json.dumps(value, ensure_ascii=False))


def toml_pairs(table: Mapping[str, object]) -> str:
    return ", ".join(f"{toml_key(key)} = {toml_value(value)}" for key, value in table.items())


def toml_key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else toml_value(key)
