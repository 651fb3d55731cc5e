"""Building HTML and SVG so that text stays text.

A template engine would do, but importing it and compiling the page takes longer than a small build's steps.
"""

from collections.abc import Iterable
from html import escape
from typing import TypeAlias


class Markup(str):
    """Finished HTML. Any other string is escaped."""

    __slots__ = ()


Content: TypeAlias = "str | Iterable[Content] | None"


def tag(name: str, *content: Content, **attributes: str | float | None) -> Markup:
    """An element. `name` may end in classes, as in "p.note". An attribute's "_" becomes "-", and None leaves it out."""
    name, _, classes = name.partition(".")
    opening = f'{name} class="{escape(classes.replace(".", " "))}"' if classes else name
    for key, value in attributes.items():
        if value is not None:
            opening += f' {key.replace("_", "-")}="{escape(value) if isinstance(value, str) else round(value, 1)}"'
    return Markup(f"<{opening}>{_joined(content)}</{name}>")


def _joined(content: Iterable[Content]) -> str:
    return "".join(
        [
            item if isinstance(item, Markup) else escape(item, False) if isinstance(item, str) else _joined(item)
            for item in content
            if item
        ]
    )
