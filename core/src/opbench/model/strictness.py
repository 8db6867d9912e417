"""The one rule for whether a row was checked less strictly than another."""

from collections.abc import Hashable, Sequence

from opbench.model.result import Check, Result
from opbench.model.settings import Settings

_USUALLY_CHECKED = Result(
    op="", case={}, mode=None, backend="", settings=Settings(), status="ok", check=Check(passed=True)
)


def weaker_check(row: Result, other: Result) -> list[str]:
    """The ways in which `row` was checked less strictly than `other`, as phrases. Empty if there are none.

    Each of two rows may be the weaker in some way. Nothing is weaker than a row that was not checked at all.
    """
    if _is_unchecked(other):
        return []
    if _is_unchecked(row):
        return ["unchecked"]
    own, theirs = row.settings, other.settings
    tolerance = " ".join(f"{name}={value:g}" for name in ("atol", "rtol") if (value := getattr(own, name)) is not None)
    tolerance = tolerance or "the automatic tolerance"
    ways = {
        tolerance: _is_looser(row, theirs),
        "no hazards": _met_hazards(other) and not _met_hazards(row),
        "one file of inputs": own.inputs and not theirs.inputs,
        "no timed calls": own.check_only and not theirs.check_only,
        "torch allowed": own.allow_torch and not theirs.allow_torch,
        "unconfined": own.sealed and own.confined is False and theirs.confined,
    }
    return [phrase for phrase, applies in ways.items() if applies]


def weaker_checks(rows: Sequence[Result], others: Sequence[Result]) -> list[str]:
    """`weaker_check` for several rows of one job. Each of `others` needs its match among `rows`, which has some."""
    ways = [way for other in others for way in min((weaker_check(row, other) for row in rows), key=len)]
    tried, before = set(map(input_values, rows)), set(map(input_values, others))
    if len(tried) < len(before):
        ways.append("fewer seeds or files of inputs")
    if any(other.failed and not _is_unchecked(other) and input_values(other) not in tried for other in others):
        ways.append("not on the values that failed")
    return list(dict.fromkeys(ways))


def input_values(row: Result) -> Hashable:
    """Equal for rows of one job that were checked on the same values."""
    return row.settings.seed, row.settings.inputs


def lacking_checks(row: Result) -> list[str]:
    """The ways in which an `ok` row was checked less strictly than the default settings check, as phrases."""
    return weaker_check(row, _USUALLY_CHECKED) if row.status == "ok" else []


def _met_hazards(row: Result) -> bool:
    return bool(row.settings.hazards) and "no_hazards" not in row.flags


def _is_unchecked(row: Result) -> bool:
    return "unchecked" in row.flags or (row.status == "ok" and row.check is None)


def _is_looser(row: Result, theirs: Settings) -> bool:
    atol, rtol = theirs.atol or 0, theirs.rtol or 0
    if row.settings.has_tolerance:
        return (row.settings.atol or 0) > atol or (row.settings.rtol or 0) > rtol
    if not theirs.has_tolerance or row.check is None:
        return False
    # The automatic tolerance is no single number, so the errors that it let through stand for it.
    return (row.check.max_abs_error or 0) > atol and (row.check.max_rel_error or 0) > rtol
