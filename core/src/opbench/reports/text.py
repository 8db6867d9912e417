"""Figures and text as people read them."""

from opbench.printable import printable


def format_time(microseconds: float | None) -> str:
    """A time in µs, ms or s, whichever suits it."""
    if microseconds is None:
        return "–"
    scale, unit = (1e6, "s") if microseconds >= 1e6 else (1e3, "ms") if microseconds >= 1e3 else (1, "µs")
    value = microseconds / scale
    return f"{value:.{3 if scale > 1 and value < 10 else 2 if value < 100 else 1}f} {unit}"


def one_line(text: str, longest: int | None = None) -> str:
    """Printable text with single spaces for all its white space, cut with `…` after `longest` characters."""
    line = " ".join(printable(text).split())
    return line if longest is None or len(line) <= longest else f"{line[:longest]}…"


def count_of(count: int, noun: str) -> str:
    """Such as `1 row` or `2,048 rows`, for a noun whose plural adds an s."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
