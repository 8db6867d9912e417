"""The pages of the manual, and the examples on them."""

import re
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
PATHS = sorted([*ROOT.glob("README*.md"), *(ROOT / "docs").rglob("*.md")])
PAGES = {
    re.sub(r"^docs/((how-to|reference|explanation)/)?|\.md$", "", path.relative_to(ROOT).as_posix()): path
    for path in PATHS
}
"""By their names without the manual's section, such as `gate` or `ops/norm`."""

_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
_COMMAND = re.compile(r"(\$|curl|make|opbench|pip|python) ")


class Example(NamedTuple):
    language: str
    text: str


def text_of(page):
    return PAGES[page].read_text(encoding="utf-8")


def prose(page):
    return _BLOCK.sub("", text_of(page))


def examples(page):
    """Each shell command and each other block, in order. A `text` block is output, but for lines that are commands."""
    found = []
    for language, block in _BLOCK.findall(text_of(page)):
        lines = [re.sub(r" +# .*", "", line).strip() for line in re.sub(r" *\\\n *", " ", block).splitlines()]
        if language in ("sh", "bash"):
            found += [Example("sh", line) for line in lines if line]
        elif language == "text":
            found += [Example("sh", line.removeprefix("$ ")) for line in lines if _COMMAND.match(line)]
        else:
            found.append(Example(language, textwrap.dedent(block)))
    return found


def own_examples(page):
    """Without those that a translation repeats from its original."""
    return [each for each in examples(page) if not (page.startswith("README.") and each in examples("README"))]
