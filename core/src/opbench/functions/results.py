"""What `check` gives, and what it raises."""

import html
import re
from collections.abc import Iterable, Sequence
from typing import overload

from opbench.errors import BadInput
from opbench.model.functions import FRESH_WEIGHTS, KERNEL
from opbench.model.hazards import HAZARDS
from opbench.model.parameters import format_case
from opbench.model.result import Result
from opbench.reports.naming import describe_failures
from opbench.reports.terminal import table_text


class Results(Sequence[Result]):
    """The rows of a `check`. They print as the table of `opbench run`, in a notebook too.

    Args:
        rows: The rows.
    """

    def __init__(self, rows: Iterable[Result]) -> None:
        self._rows = tuple(rows)

    @overload
    def __getitem__(self, index: int) -> Result: ...

    @overload
    def __getitem__(self, index: slice) -> "Results": ...

    def __getitem__(self, index: int | slice) -> "Result | Results":
        return Results(self._rows[index]) if isinstance(index, slice) else self._rows[index]

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        cases = (row.case.items() for row in self._rows)
        sizes = dict.fromkeys(name for case in cases for name, value in case if type(value) in (int, list, tuple))
        varied = f"Sizes varied: {', '.join(sizes) or 'none'}"
        return f"{table_text(self._rows)}\n{varied}. Hazards vary only those that `inputs` takes from `sweep`."

    def _repr_html_(self) -> str:
        # A notebook would wrap the lines of plain text.
        return f'<pre style="white-space: pre; overflow-x: auto">{html.escape(repr(self))}</pre>'


class CheckFailed(AssertionError):
    """The kernel is wrong, or did not run on every case.

    Args:
        message: Why.
        results: All the rows.
    """

    def __init__(self, message: str, results: Iterable[Result] = ()) -> None:
        super().__init__(message)
        self.results = Results(results)


def require_sound_reference(rows: Iterable[Result]) -> None:
    """Raises `BadInput` if `inputs` or the reference failed, which says nothing of the kernel."""
    for row in rows:
        if "reference_failed" in row.flags and row.backend == KERNEL:
            cause = (row.reason or "").replace("in the op's own code: ", "")
            raise BadInput(f"`inputs` or the reference fails for {format_case(row.case)} {row.mode}: {cause}")


def require_correct(rows: Sequence[Result]) -> None:
    """Raises `CheckFailed` unless each of the kernel's rows is correct."""
    __tracebackhide__ = True
    require_sound_reference(rows)
    own = [row for row in rows if row.backend == KERNEL]
    if wrong := [row for row in own if not row.correct]:
        raise CheckFailed(
            f"{own[0].op}: the kernel fails {len(wrong)} of {len(own)} checks\n{describe_failures(wrong, advice)}", rows
        )


def advice(row: Result) -> list[str]:
    """What to do about a failed row, if anything can be said."""
    if row.hazard in ("smaller", "repeated"):  # Ordinary calls, so no limit is to be suggested.
        return []
    if row.hazard in HAZARDS and HAZARDS[row.hazard].kind in ("ownership", "stream"):  # It cannot see these coming.
        return [f"  If no caller uses it that way, pass limits={{{row.hazard!r}: 'why'}}."]
    if row.hazard:
        return [f"  If it need not take such inputs, raise for them, or pass limits={{{row.hazard!r}: 'why'}}."]
    if row.reason_code == "changed_argument":
        return ["  A kernel may change only what the reference changes; if it is meant to, give it a clone."]
    if row.mode != "fwd" and row.check is not None and row.check.output and row.check.bad_count is None:
        return ["  Every float gets a gradient, unless some of the arguments have requires_grad."]
    if row.status == "mismatch" and (varied := row.extra.get(FRESH_WEIGHTS)):
        return [f"  Later inputs vary {varied}, like new weights. Give a mask or a zero point as bool or int."]
    frames = re.split(r"(?m)^(?=  File )", row.extra.get("traceback", ""))
    return [frame.rstrip() for frame in frames if frame and "/opbench/worker/" not in frame]
