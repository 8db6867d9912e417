"""Verdicts as text for a model's next prompt. It never shows a held-out case, a seed or a path."""

import re
from collections.abc import Iterator, Sequence

from opbench import Result, sdk
from opbench_evaluation.records import HELD_OUT
from opbench_evaluation.verdicts import BAD_CASE, UNJUDGED, CandidateVerdict

_LONGEST_FAILURE = 2000
_MOST_KERNELS = 4
_NEAR_PEAK = 0.6
_FOR_THE_GRADER = ", or allow it with --allow-torch"
_FOLDERS = re.compile(r"(?<![\w/.)\]])/(?:[^\s/'\"]+/)+")


def failure_text(verdict: CandidateVerdict) -> str:
    """What failed, and where."""
    if verdict.status in (UNJUDGED, BAD_CASE):
        return "It could not be graded here, which says nothing about the kernel."
    if verdict.held_out:
        return "It passed the cases shown, and failed on another. Handle every size, dtype and layout."
    if verdict.hazard:
        # One round of hazards speaks for several cases, so the reason may give the sizes of a held-out one.
        condition = _condition(verdict.hazard)
        return f"It is right on the ordinary inputs of {verdict.case}, and failed {condition} ({verdict.status})."
    reason = (verdict.reason or "").replace(_FOR_THE_GRADER, "")
    if verdict.status == "mismatch":
        reason = reason.partition("\n")[0]  # A command follows, which leads to the folder of held-out rows.
    case = f" on {verdict.case}" if verdict.case else ""
    line = f", at line {verdict.line}" if verdict.line else ""
    return f"It failed{case} ({verdict.status}){line}: {_FOLDERS.sub('', reason[:_LONGEST_FAILURE])}"


def success_text(verdict: CandidateVerdict, rows: Sequence[Result]) -> str:
    """How fast a kernel that passed is, and what limits it. `rows` are its own."""
    shown = [row for row in rows if row.label != HELD_OUT]
    parts = ["It passed."]
    if verdict.speedup and (timed := [row for row in shown if row.metrics.get("speedup")]):
        parts = [f"It passed, at {verdict.speedup:.3g} times the speed of {verdict.baseline}."]
        parts += _limits(min(timed, key=lambda row: row.metrics["speedup"]))
    elif any("interpreted" in row.flags for row in rows):
        parts.append("It ran in Triton's interpreter, so it was not timed, nor tried on large cases or for races.")
    if verdict.ungraded_bf16_cases:
        parts.append("The bf16 cases were not graded, since the interpreter only emulates them.")
    return " ".join(parts)


def _limits(row: Result) -> Iterator[str]:
    assert row.timing is not None
    assert row.time_us is not None
    own, baseline = sdk.format_time(row.time_us), sdk.format_time(row.time_us * row.metrics["speedup"])
    yield f"It does worst on {sdk.format_case(row.case)}, where it takes {own} against {baseline}."
    shares = {"memory bandwidth": row.metrics.get("mbu", 0), "arithmetic": row.metrics.get("mfu", 0)}
    if reached := [f"{share:.0%} of peak {name}" for name, share in shares.items() if share]:
        nearest = max(shares, key=shares.__getitem__)
        limit = f"so {nearest} limits it" if shares[nearest] >= _NEAR_PEAK else "so no peak limits it yet"
        yield f"There it reaches {' and '.join(reached)}, {limit}."
    if (launches := sum((kernels := row.timing.kernels or {}).values())) > 1:
        names = ", ".join(sdk.one_line(name, 60) for name in list(kernels)[:_MOST_KERNELS])
        yield f"A call launches {launches:g} kernels: {names}."
    if "synchronizing" in row.flags:
        yield "It copies to or from the host, as `.item()` does."


def _condition(hazard: str) -> str:
    known = sdk.HAZARDS.get(hazard)
    return known.description if known else f"on the hazard {hazard}"
