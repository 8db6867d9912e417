"""Markdown in which names and messages stay text."""

import functools
import re
from collections.abc import Iterable, Sequence

from opbench.reporters.text import printable

_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "@": "@\u2060", "://": ":\u2060//", "www.": "www\u2060."}
# An underscore within a word starts no emphasis, and names are full of them.
_SPECIAL = re.compile(r"[\\`*\[\]|~$#!{}&<>@]|://|www\.|(?<![^\W_])_|_(?![^\W_])")


@functools.lru_cache(maxsize=4096)
def escape(text: str) -> str:
    """One line of text with no markup, mention or link in it."""
    line = text if text.isprintable() else " ".join(printable(text).split())
    return _SPECIAL.sub(lambda found: _ENTITIES.get(found[0], f"\\{found[0]}"), line)


def table(header: Sequence[str], rows: Iterable[Sequence[str]], *, figures: Iterable[str] = ()) -> str:
    """Columns that are empty throughout are left out. `figures` names those to align right."""
    body = list(rows)
    kept = [index for index in range(len(header)) if any(row[index] for row in body)]
    right = set(figures)
    lines = [
        [escape(header[index]) for index in kept],
        ["---:" if header[index] in right else "---" for index in kept],
        *([escape(row[index]) for index in kept] for row in body),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
