"""The CSV files of Ascend's profilers, as written or after a spreadsheet has saved them."""

import codecs
import csv
import functools
import io
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from opbench import BadInput

LARGEST_BYTES = 256 * 2**20

_HEAD_BYTES = 2**14
_MOST_TITLE_LINES = 20
_SEPARATORS = ",;\t|"
_MISSING = ("", "N/A", "NA")
_CONTROL_ROWS = ("PROFILING_ENABLE", "PROFILING_DISABLE", "PLACE_HOLDER_SQE", "PROFILER_TRACE_EX")
_NUMBER = re.compile(r"\d{1,30}(\.\d{0,30})?([eE][+-]?\d{1,2})?", re.ASCII)
_THOUSANDS = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3})")


class Layout(NamedTuple):
    """The columns of one kind of file."""

    kind: str
    name: str
    duration: str
    core: str
    start: str | None = None
    op_type: str | None = None

    @property
    def required(self) -> set[str]:
        return {_folded(each) for each in (self.name, self.duration, self.start or self.core)}


LAYOUTS = (
    Layout("kernel_details", "Name", "Duration(us)", "Accelerator Core", "Start Time(us)", "Type"),
    Layout("op_summary", "Op Name", "Task Duration(us)", "Task Type", "Task Start Time(us)", "OP Type"),
    Layout("task_time", "kernel_name", "task_time(us)", "kernel_type", "task_start(us)"),
    Layout("OpBasicInfo", "Op Name", "Task Duration(us)", "Op Type"),
)


class Task(NamedTuple):
    """One launch. Times are in microseconds; a start has more digits than a float holds."""

    name: str
    start: Decimal
    duration: Decimal
    core: str | None = None
    op_type: str | None = None
    input_shapes: str | None = None
    input_dtypes: str | None = None
    input_formats: str | None = None
    device: str | None = None
    blocks: str | None = None
    below_rated_clock: bool = False


def layout_of(path: Path) -> Layout | None:
    """Told by the header, since a spreadsheet may have renamed the file."""
    found = _header(_decoded(path, _HEAD_BYTES))
    return found and found[0]


def read_tasks(path: Path, only: Collection[str] = ()) -> list[Task]:
    """The launches in order of their starts; with `only`, those of these core types."""
    text = _decoded(path, LARGEST_BYTES + 1)
    if path.stat().st_size > LARGEST_BYTES:
        raise BadInput(f"{path} is larger than the limit of {LARGEST_BYTES // 2**20} MiB")
    if (found := _header(text)) is None:
        raise BadInput(f"{path} lacks the columns of kernel_details.csv, op_summary.csv and OpBasicInfo.csv")
    layout, separator = found
    rows = {
        line: row
        for line, row in _rows(path, text, separator, layout)
        if {_cell(row, layout.core), _cell(row, layout.name)}.isdisjoint(_CONTROL_ROWS)
        and (_cell(row, layout.core) or _cell(row, layout.start or layout.core))  # A row of totals has neither.
        and (not only or _cell(row, layout.core) in only)
    }
    durations = _numbers(path, rows, layout.duration, separator)
    starts = _numbers(path, rows, layout.start, separator) if layout.start else dict.fromkeys(rows, Decimal(0))
    if idle := next((line for line, duration in durations.items() if not duration and not only), None):
        raise BadInput(f"{path}:{idle}: {layout.duration} must be more than 0")
    tasks = [_task(row, layout, starts[line], durations[line]) for line, row in rows.items()]
    return sorted(tasks, key=lambda task: task.start)


def _task(row: Mapping[str, str], layout: Layout, start: Decimal, duration: Decimal) -> Task:
    clocks = [_cell(row, column) or "" for column in ("Current Freq", "Rated Freq")]
    return Task(
        name=_cell(row, layout.name) or _cell(row, layout.core) or "unnamed",
        start=start,
        duration=duration,
        core=_cell(row, layout.core),
        op_type=layout.op_type and _cell(row, layout.op_type),
        input_shapes=_cell(row, "Input Shapes"),
        input_dtypes=_cell(row, "Input Data Types"),
        input_formats=_cell(row, "Input Formats"),
        device=_cell(row, "Device Id"),
        blocks=_cell(row, "Block Dim") or _cell(row, "Block Num"),
        below_rated_clock=all(map(str.isdecimal, clocks)) and int(clocks[0]) < int(clocks[1]),
    )


def _decoded(path: Path, most: int) -> str:
    """The columns that are read are ASCII, whatever code page a spreadsheet chose."""
    try:
        with path.open("rb") as file:
            data = file.read(most)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return unicodedata.normalize("NFKC", data.decode("utf-16" if wide else "utf-8-sig", errors="replace"))


def _header(text: str) -> tuple[Layout, str] | None:
    for line in text[:_HEAD_BYTES].splitlines()[:_MOST_TITLE_LINES]:
        for separator in _SEPARATORS:
            names = set(map(_folded, line.split(separator)))
            if layout := next((each for each in LAYOUTS if each.required <= names), None):
                return layout, separator
    return None


def _rows(path: Path, text: str, separator: str, layout: Layout) -> Iterator[tuple[int, dict[str, str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator)
    try:
        header = next((names for cells in reader if layout.required <= set(names := list(map(_folded, cells)))), [])
        while header and not header[-1]:
            header.pop()
        if twice := next((name for name in header if name and header.count(name) > 1), None):
            raise BadInput(f"{path} has two columns called {twice}")
        for cells in (cells for cells in reader if any(map(str.strip, cells))):
            if len(cells) < len(header) or any(map(str.strip, cells[len(header) :])):
                raise BadInput(f"{path}:{reader.line_num}: {len(cells)} fields under a header of {len(header)}")
            yield reader.line_num, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise BadInput(f"{path}:{reader.line_num}: {error}") from None


def _numbers(path: Path, rows: Mapping[int, Mapping[str, str]], column: str, separator: str) -> dict[int, Decimal]:
    texts = {line: _THOUSANDS.sub("", _cell(row, column) or "") for line, row in rows.items()}
    point = _decimal_point(list(texts.values()), separator)
    if point is None:
        raise BadInput(f"{path}: the commas in {column} could be decimal or mark thousands; save it as plain numbers")
    grouping = re.compile(rf"(?<=\d)[{'.' if point == ',' else ','}](?=\d{{3}}(?!\d))")
    numbers = {}
    for line, text in texts.items():
        if not _NUMBER.fullmatch(plain := grouping.sub("", text).replace(point, ".")):
            raise BadInput(
                f"{path}:{line}: {column} must be a number from 0 up, not {repr(text[:40]) if text else 'missing'}"
            )
        numbers[line] = Decimal(plain)
    return numbers


def _decimal_point(texts: Sequence[str], separator: str) -> str | None:
    if both := next((text for text in texts if "," in text and "." in text), None):
        return "," if both.rindex(",") > both.rindex(".") else "."
    with_commas = [text for text in texts if "," in text]
    if not all(re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", text) for text in with_commas):
        return ","
    if not with_commas or any("." in text for text in texts):
        return "."
    # Spreadsheets separate with semicolons where the comma is decimal.
    return "," if separator == ";" else None


def _cell(row: Mapping[str, str], column: str) -> str | None:
    text = row.get(_folded(column), "").strip().strip('"').strip()
    return None if text.upper() in _MISSING else text


@functools.lru_cache(maxsize=256)
def _folded(name: str) -> str:
    return re.sub(r'[\s"_]', "", name).lower()
