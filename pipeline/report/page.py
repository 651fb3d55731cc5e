"""`dist/index.html`: one file that needs no network."""

import base64
import functools
import hashlib
import json
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.report.overview import OTHER_TARGETS, Overview
from pipeline.util.text import accuracy_text, score_text, shape_text
from pipeline.util.units import size_text

if TYPE_CHECKING:
    import jinja2

_TEMPLATES = Path(__file__).parent / "templates"


@functools.cache
def load_template() -> "jinja2.Template":
    """Slow enough to be worth calling ahead, while the jobs run."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters |= {"size": size_text, "shape": shape_text, "value": _value, "figure": _figure}
    environment.filters |= {"accuracy": accuracy_text, "score": score_text}
    return environment.get_template("page.html")


def render_page(overview: Overview) -> bytes:
    style, script = ((_TEMPLATES / name).read_text(encoding="utf-8") for name in ("page.css", "page.js"))
    # The browser is told to run this one script and to fetch nothing, whatever a model's names may hold.
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = load_template().render(
        zoo=overview, other=OTHER_TARGETS, style=style, script=script, script_hash=script_hash
    )
    return page.encode("utf-8", "replace")


def _value(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _figure(number: object) -> str:
    return f"{number:.3g}" if isinstance(number, int | float) else str(number or "")
