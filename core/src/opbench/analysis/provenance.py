"""Tells rows that opbench measured from those of other tools."""

from attrs import evolve

from opbench.model.result import Result

_ORIGIN = "imported_from"


def imported(row: Result, importer: str) -> Result:
    """The row, marked as another tool's. Whatever that tool checked, opbench did not."""
    flags = tuple(dict.fromkeys((*row.flags, "unchecked"))) if row.status == "ok" else row.flags
    return evolve(row, check=None, flags=flags, extra={_ORIGIN: importer, **row.extra})


def is_imported(row: Result) -> bool:
    return _ORIGIN in row.extra
