"""The table that a run prints."""

import io
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import IO, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from opbench.model import flags, identity
from opbench.model.parameters import format_case
from opbench.model.result import Result
from opbench.model.settings import Role, unusual_settings
from opbench.printable import PLAIN_SIGNS, printable
from opbench.reports.matrix import Matrix, has_many_ops
from opbench.reports.naming import backend_name, by_limit, by_reason, shared_keys, without
from opbench.reports.text import format_time, one_line
from opbench.results import intervals, ranking
from opbench.results.metrics import USUAL_METRICS

_MOST_ROWS = 400
_REASON_LINES = 30
_LONGEST_LIMIT = 240
_MOST_REFUSING = 4
_UNWRAPPED_WIDTH = 200
_MARKS = {" *": " * is the fastest correct backend.", " =": " = is tied for the fastest, within noise."}


def print_table(results: Iterable[Result], file: IO[str] | None = None) -> None:
    """Prints the table of `opbench run`: each case's backends, the reasons for failures, limits and flags.

    Args:
        results: The rows.
        file: Where to print; by default standard output.
    """
    console = Console(file=file, highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = _UNWRAPPED_WIDTH
    # Left to itself, rich fails on a narrow encoding, and exits 1 on a closed pipe.
    with console.capture() as captured:
        _print_all(console, list(results))
    console.file.write(captured.get().encode(console.encoding, PLAIN_SIGNS).decode(console.encoding))
    console.file.flush()


def table_text(results: Iterable[Result]) -> str:
    """What `print_table` prints, as plain text."""
    plain: dict[str, Any] = dict.fromkeys(("highlight", "markup", "emoji", "force_terminal", "force_jupyter"), False)
    _print_all(Console(file=(text := io.StringIO()), width=_UNWRAPPED_WIDTH, color_system=None, **plain), list(results))
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _print_all(console: Console, results: Sequence[Result]) -> None:
    rankings = ranking.rank_cases(results)
    marks, eager = ranking.leader_marks(rankings, "*"), ranking.eager_notes(rankings)
    if has_many_ops(results):
        marks = {}
        _print_matrix(console, results)
    else:
        for rows in identity.grouped(results[:_MOST_ROWS], lambda row: (row.op, row.device)).values():
            _print_section(console, rows, marks, eager)
        if len(results) > _MOST_ROWS:
            console.print(f"… and {len(results) - _MOST_ROWS:,} more rows; `opbench report` shows them all.\n")
        _print_reasons(console, results)
    _print_limits(console, results)
    for flag in dict.fromkeys(flag for row in results for flag in row.flags if flag in flags.FLAGS):
        console.print(f"{flag}: {flags.FLAGS[flag]}", style="dim", soft_wrap=True)
    counts = Counter(row.status for row in results)
    summary = ", ".join(f"{count:,} {status}" for status, count in counts.items())
    legend = "".join(meaning for mark, meaning in _MARKS.items() if mark in marks.values())
    console.print(f"{summary or 'no jobs'}{legend and f'.{legend}'}", soft_wrap=True)


def _print_limits(console: Console, results: Sequence[Result]) -> None:
    """The refusals of many backends are only counted, so that they bury neither the result nor a wrong answer."""
    limits = by_limit(results)
    refusals = [key for key in limits if key[2].startswith("refused")]
    counted = set(refusals) if len({key[:2] for key in refusals}) > _MOST_REFUSING else set()
    for op, name, text in [key for key in limits if key not in counted][:_MOST_ROWS]:
        line = f"limit {op} {name} ({', '.join(limits[op, name, text])}): {text}"
        console.print(one_line(line, _LONGEST_LIMIT), soft_wrap=True)
    if counted:
        backends = ", ".join(dict.fromkeys(name for _, name, _ in refusals))
        line = f"{len(counted):,} limits are hazards that a backend refuses; `opbench report` lists them: {backends}"
        console.print(one_line(line, _LONGEST_LIMIT), style="dim", soft_wrap=True)


def _print_matrix(console: Console, results: Sequence[Result]) -> None:
    """The totals come last, where they are still on the screen."""
    matrix = Matrix(results)
    console.print(matrix.table().text(), soft_wrap=True, end="\n\n")
    _print_reasons(console, [row for row in results if row.failed])
    console.print(f"\n{matrix.totals().text()}\n`opbench report` has every case and reason.\n", soft_wrap=True)


def _print_section(
    console: Console, rows: Sequence[Result], marks: Mapping[int, str], eager: Mapping[int, Sequence[str]]
) -> None:
    keys = [_keys(row) for row in rows]
    shared = shared_keys(keys)
    timers = sorted({row.timing.timer for row in rows if row.timing and row.timing.timer})
    title = Text.assemble((printable(rows[0].op), "bold"), printable(f" on {rows[0].device}  {format_case(shared)}"))
    console.print(title + (printable(f" timer={','.join(timers)}") if timers else ""), soft_wrap=True)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
    varied = any(own.keys() - shared.keys() for own in keys)
    for name in ("case", "backend") if varied else ("backend",):
        table.add_column(name, overflow="fold")
    has_eager = any(id(row) in eager for row in rows)
    for name in ("time", "±", *["eager"] * has_eager, "speedup", "error", "of peak"):
        table.add_column(name, justify="right", no_wrap=True)
    table.add_column("notes", overflow="fold")
    common = [flag for flag in rows[0].flags if len(rows) > 1 and all(flag in row.flags for row in rows)]
    for rivals in identity.grouped(rows, lambda row: identity.hashable(_keys(row))).values():
        own = format_case(without(_keys(rivals[0]), shared))
        for row in rivals:
            mark = marks.get(id(row), "")
            cells = [
                *([own if row is rivals[0] else ""] if varied else []),
                *_cells(row, mark, eager.get(id(row), ()) if has_eager else None, common),
            ]
            style = "red" if row.failed else "dim" if row.status != "ok" else "bold green" if mark else None
            table.add_row(*(Text(printable(cell)) for cell in cells), style=style)
    console.print(table)
    if common:
        console.print(printable(f"every row: {', '.join(common)}"), style="dim", soft_wrap=True)
    console.print()


def _keys(row: Result) -> dict[str, object]:
    measured = {"mode": row.mode, "scope": row.settings.scope, "cache": row.settings.cache}
    return row.case | {
        f"bench.{name}" if name in row.case else name: value
        for name, value in (measured | unusual_settings(row.settings, Role.AXIS)).items()
    }


def _cells(row: Result, mark: str, eager_notes: Sequence[str] | None, common_flags: Sequence[str]) -> list[str]:
    metrics, spread = row.metrics, intervals.half_width(row.timing)
    error = None if row.check is None else row.check.max_rel_error
    shares = [(metrics[name], label) for name, label in (("mfu", "math"), ("mbu", "mem")) if name in metrics]
    notes = [f"{name}={value:.4g}" for name, value in metrics.items() if name not in USUAL_METRICS]
    return [
        backend_name(row) + mark,
        format_time(row.time_us) if row.status == "ok" else row.status,
        "" if spread is None else f"{spread:.1%}",
        *([] if eager_notes is None else [format_time(ranking.eager_us(row))]),
        f"{metrics['speedup']:.2f}×" if "speedup" in metrics else "",
        "" if error is None else f"{error:.1e}" if error else "0",
        "{:.0%} {}".format(*max(shares)) if shares else "",
        ", ".join([*(eager_notes or ()), *notes, *(flag for flag in row.flags if flag not in common_flags)]),
    ]


def _print_reasons(console: Console, results: Sequence[Result]) -> None:
    alike = by_reason(sorted((row for row in results if row.status != "ok"), key=lambda row: not row.failed))
    for (status, op, name, reason), rows in list(alike.items())[:_MOST_ROWS]:
        where = f"{len(rows):,} cases" if len(rows) > 1 else f"{format_case(rows[0].case)} {rows[0].mode}"
        lines = reason.splitlines()
        shown = "\n    ".join(lines[:_REASON_LINES] + ["…"] * (len(lines) > _REASON_LINES))
        label = (status, "bold red" if rows[0].failed else "dim")
        console.print(Text.assemble(label, printable(f" {op} {name} ({where}): {shown}")), soft_wrap=True)
