"""A run of many ops as one table of op by dtype."""

from collections import Counter
from collections.abc import Iterator, Sequence

from opbench.model.dtypes import DTYPES
from opbench.model.identity import grouped
from opbench.model.result import Result
from opbench.reports.table import Table
from opbench.reports.text import format_time

VERDICTS = {
    "wrong": "gives a wrong result, or breaks a rule",
    "crash": "kills the process",
    "timeout": "does not finish",
    "error": "raises",
    "oom": "runs out of memory",
    "on CPU": "is left to the CPU",
    "missing": "has no kernel, or the device lacks the dtype",
    "partly": "is right where it runs, but declines some cases",
    "weak": "passes a check that proves little",
    "ok": "is right",
    "n/a": "cannot be tried",
}
"""What a cell may say, the gravest first."""

_MOST_OPS_APART = 40
_BY_REASON = {"cpu_fallback": "on CPU", "not_implemented": "missing"}
_WEAK_FLAGS = {"form_only", "weak_check"}
_ANY_DTYPE = "any"
_RANKS = {verdict: rank for rank, verdict in enumerate(VERDICTS)}
_VARIANT = ("mode", "backend", "device")


def has_many_ops(rows: Sequence[Result]) -> bool:
    """Whether the rows are better read as a `Matrix` than in a table for each op."""
    return len({row.op for row in rows}) > _MOST_OPS_APART


class Matrix:
    """A line for each op, pass, backend and device, with a cell for each dtype."""

    def __init__(self, rows: Sequence[Result]) -> None:
        lines = grouped(rows, lambda row: (row.op, str(row.mode or ""), _backend(row), row.device or ""))
        self._lines = {key: grouped(lines[key], _dtype) for key in sorted(lines)}
        self._verdicts = {
            key: {dtype: _cell_verdict(cell) for dtype, cell in cells.items()} for key, cells in self._lines.items()
        }
        present = {dtype: None for cells in self._lines.values() for dtype in cells}
        self.dtypes = [dtype for dtype in dict.fromkeys([*DTYPES, *present]) if dtype in present]
        self._values = [{key[place] for key in self._lines} for place in range(1, 1 + len(_VARIANT))]

    def table(self) -> Table:
        """The matrix. A cell that is right and was timed has the sum of its cases' times."""
        lines = [[key[0], *self._varied(key[1:]), *self._cells(key)] for key in self._lines]
        shared = ", ".join(value for values in self._values if len(values) == 1 for value in values if value)
        title = f"Ops by dtype{shared and f': {shared}'}"
        behind = [[row for cell in cells.values() for row in cell] for cells in self._lines.values()]
        return Table(("op", *_VARIANT, *self.dtypes), lines, title=title, behind=behind)

    def totals(self) -> Table:
        """How many cells of each dtype have each verdict, and for how many ops it is the gravest."""
        lines = []
        for variant, keys in sorted(grouped(self._lines, lambda key: key[1:]).items()):
            cells = Counter(pair for key in keys for pair in self._verdicts[key].items())
            ops = Counter(_gravest(set(self._verdicts[key].values())) for key in keys)
            for verdict, meaning in VERDICTS.items():
                if any(counts := [cells[dtype, verdict] for dtype in self.dtypes]):
                    figures = (f"{count:,}" for count in (ops[verdict], *counts))
                    lines.append([*self._varied(variant), verdict, *figures, meaning])
        figured = ("ops", *self.dtypes)
        return Table((*_VARIANT, "verdict", *figured, "the op"), lines, figured, title="Totals")

    def columns(self) -> Iterator[tuple[str, Sequence[object]]]:
        """The same for a CSV file: verdicts and times in columns of their own, and each line's gravest reason."""
        yield from zip(("op", *_VARIANT), zip(*self._lines, strict=True), strict=True)
        for dtype in self.dtypes:
            yield dtype, [verdicts.get(dtype) for verdicts in self._verdicts.values()]
        for dtype in self.dtypes:
            if any(times := [_time_us(cells.get(dtype, ())) for cells in self._lines.values()]):
                yield f"{dtype}_us", times
        rows = ([row for cell in cells.values() for row in cell] for cells in self._lines.values())
        yield "reason", [min(own, key=lambda row: _RANKS[_verdict(row)]).reason for own in rows]

    def _varied(self, variant: Sequence[str]) -> list[str]:
        """Empty where all lines agree, so that a table leaves the column out."""
        return [value if len(values) > 1 else "" for value, values in zip(variant, self._values, strict=True)]

    def _cells(self, key: tuple[str, str, str, str]) -> Iterator[str]:
        for dtype in self.dtypes:
            verdict = self._verdicts[key].get(dtype, "")
            time = _time_us(self._lines[key][dtype]) if verdict == "ok" else None
            yield verdict if time is None else format_time(time)


def _verdict(row: Result) -> str:
    if row.status == "ok":
        return "ok" if row.correct and _WEAK_FLAGS.isdisjoint(row.flags) else "weak"
    by_status = {"mismatch": "wrong", "rejected": "wrong", "unsupported": "n/a"}.get(row.status, row.status)
    return _BY_REASON.get(row.reason_code or "", by_status)


def _cell_verdict(rows: Sequence[Result]) -> str:
    found = set(map(_verdict, rows))
    return _gravest(found | {"partly"} if "n/a" in found and found & {"ok", "weak"} else found)


def _gravest(verdicts: set[str]) -> str:
    """A good check outweighs weak ones: `isnan` proves little on whole numbers, and is no less right for that."""
    return min(verdicts - {"weak"} if "ok" in verdicts else verdicts, key=_RANKS.__getitem__)


def _backend(row: Result) -> str:
    return " ".join(filter(None, (row.backend, row.candidate, row.label and f"[{row.label}]")))


def _dtype(row: Result) -> str:
    return str(row.case.get("dtype", _ANY_DTYPE))


def _time_us(rows: Sequence[Result]) -> float | None:
    times = [row.time_us for row in rows if row.correct and row.time_us is not None]
    return sum(times) if times and len(times) == len(rows) else None
