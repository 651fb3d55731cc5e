"""The fenced blocks of the manual."""

import re
from dataclasses import dataclass

from tests.helpers import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


@dataclass
class Block:
    language: str
    text: str

    @property
    def is_fragment(self):
        return self.text.startswith("# ...\n")

    @property
    def file_name(self):
        """What a Python block is saved as, if its first line says."""
        named = re.match(r"# (\w+\.py)\n", self.text)
        return named[1] if named and self.language == "python" else None


def blocks_of(page):
    return [Block(*found) for found in re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)]
