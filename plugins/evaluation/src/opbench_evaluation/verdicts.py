"""From a candidate's rows to what it earned."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import geometric_mean

from attrs import field, frozen

from opbench import Result, sdk
from opbench_evaluation.records import HELD_OUT, SELDOM_SET, Candidate
from opbench_kernel_files import published

PASSED = "passed"
UNJUDGED = "unjudged"
BAD_CASE = "bad_case"


@frozen(kw_only=True)
class CandidateVerdict:
    """What one candidate earned.

    `status` is `passed`, `bad_case`, `unjudged`, or that of the first row that failed.
    """

    file: str
    round: int
    status: str
    reason: str | None = None
    case: str | None = None
    line: int | None = field(default=None, metadata=SELDOM_SET)
    """The line of its file at which it raised."""
    held_out: bool = False
    """True if it failed only on cases that feedback never shows."""
    hazard: str | None = field(default=None, metadata=SELDOM_SET)
    """The hazard behind `status`, if a hazard it was."""
    only_hazards: bool = field(default=False, metadata=SELDOM_SET)
    """True if it is right on the ordinary inputs of every case, and failed on a hazard."""
    passed_cases: int = 0
    cases: int = 0
    ungraded_cases: int = 0
    """Those besides `cases` that could not be graded: the op's own code failed, or they are `ungraded_bf16_cases`."""
    ungraded_bf16_cases: int = field(default=0, metadata=SELDOM_SET)
    """Those that Triton's interpreter only emulates."""
    interpreted: bool = field(default=False, metadata=SELDOM_SET)
    """True if it passed in an interpreter, where large cases and races are not tried."""
    published: bool | None = field(default=None, metadata=SELDOM_SET)
    """Its verdict on the shown cases by the problem set's own rule, where there is one and the rows tell."""
    overloads: tuple[str, ...] = ()
    baseline: str | None = None
    speedup: float | None = None
    speedup_with_launch: float | None = None

    @property
    def passed(self) -> bool:
        return self.status == PASSED


def judge_candidates(candidates: Iterable[Candidate], results: Sequence[Result]) -> dict[str, list[CandidateVerdict]]:
    """Each op's verdicts, by round. `results` has the rows of the candidates and of their baselines."""
    baseline_of = sdk.baseline_finder(results)
    rows: dict[str | None, list[Result]] = defaultdict(list)
    for row in results:
        rows[row.candidate].append(row)
    verdicts: dict[str, list[CandidateVerdict]] = defaultdict(list)
    for candidate in sorted(candidates, key=lambda candidate: candidate.round):
        pairs = [(row, baseline_of(row)) for row in rows[candidate.file]]
        verdicts[candidate.op].append(_verdict(candidate, pairs))
    return verdicts


def mean_speedup(speedups: Iterable[float | None]) -> float | None:
    """The geometric mean of the speedups that are known."""
    known = [speedup for speedup in speedups if speedup]
    return geometric_mean(known) if known else None


def judge_failed(row: Result) -> bool:
    """Whether the row shows only that its job could not be run, which no candidate can claim for itself."""
    return row.reason_code == "judge_failed"


def _verdict(candidate: Candidate, pairs: Sequence[tuple[Result, Result | None]]) -> CandidateVerdict:
    in_bf16 = [row for row, _ in pairs if _is_beyond_interpreter(row)]
    tried = [(row, baseline) for row, baseline in pairs if not (_is_beyond_interpreter(row) or judge_failed(row))]
    # Only the baseline's row can void a case, since a candidate could make the op's check fail on purpose.
    graded = [(row, baseline) for row, baseline in tried if not (baseline and _is_void(baseline, row))]
    ungraded = [baseline for row, baseline in tried if baseline and _lacks_truth(baseline, row)]
    failed = sorted((row for row, _ in graded if not row.correct), key=_telling_first)
    sound = [(row, baseline) for row, baseline in graded if "bad_case" not in row.flags]
    verdict = functools.partial(
        CandidateVerdict,
        file=candidate.file,
        round=candidate.round,
        published=_published(candidate, pairs),
        overloads=candidate.overloads,
        cases=len(graded),
        ungraded_cases=len(ungraded) + len(in_bf16),
        ungraded_bf16_cases=len(in_bf16),
        passed_cases=len(graded) - len(failed),
    )
    unjudged = functools.partial(verdict, status=UNJUDGED)
    if len({row.code for row, _ in pairs}) > 1 or any(row.outdated for row, _ in pairs):
        return unjudged(reason="its rows are of different code; grade it again into another --out")
    if failed and (row := failed[0]).status != "ok":
        return verdict(
            status=row.status,
            reason=row.reason,
            case=sdk.format_case(row.case),
            line=_line_of(row, candidate.file),
            held_out=row.label == HELD_OUT,
            hazard=row.hazard,
            only_hazards=all(other.hazard for other in failed) and len(pairs) >= candidate.jobs,
        )
    if failed:
        return unjudged(reason="the op has no reference to check it against")
    if lost := next((row for pair in pairs for row in pair if row and judge_failed(row)), None):
        return unjudged(reason=f"{lost.reason}; resume with --retry reference_failed")
    if len(pairs) < candidate.jobs:
        return unjudged(reason=f"{len(pairs)} of its {candidate.jobs} cases have run; resume the evaluation")
    # A reference that raises does so everywhere. One short of memory or time may serve on the next try.
    if unfinished := next((baseline for baseline in ungraded if baseline.status != "error"), None):
        status = unfinished.status
        return unjudged(reason=f"the op's own code ended in {status} on a case; resume with --retry {status}")
    if all(row.label == HELD_OUT for row, _ in graded):
        causes = [*in_bf16, *(baseline for _, baseline in pairs if baseline)]
        reason = causes[0].reason if causes else "it defines no overload that has a case"
        return unjudged(reason=f"no case could be graded: {reason}")
    if not sound:
        answers = " or ".join(graded[0][0].passed_by)
        return verdict(status=BAD_CASE, reason=f"every case is also passed by {answers}")
    timed = [(row, baseline) for row, baseline in sound if baseline and baseline.time_us and row.time_us]
    return verdict(
        status=PASSED,
        interpreted=any("interpreted" in row.flags for row, _ in sound),
        baseline=pairs[0][0].baseline,
        speedup=mean_speedup(_possible_us(baseline) / _possible_us(row) for row, baseline in timed),
        speedup_with_launch=mean_speedup(_wall_us(baseline) / _wall_us(row) for row, baseline in timed),
    )


def _published(candidate: Candidate, pairs: Sequence[tuple[Result, Result | None]]) -> bool | None:
    if not candidate.has_published_rule or len(pairs) < candidate.jobs or any(row.outdated for row, _ in pairs):
        return None
    return published.passes([row for row, _ in pairs if row.label != HELD_OUT])


def _is_beyond_interpreter(row: Result) -> bool:
    """Only planning gives a row this status with this flag, so a candidate cannot decline a case this way."""
    return row.status == "unsupported" and "interpreted" in row.flags


def _line_of(row: Result, file: str) -> int | None:
    lines = re.findall(rf'/{re.escape(file)}", line (\d{{1,9}})', str(row.extra.get("traceback")))
    return int(lines[-1]) if lines else None


def _is_void(baseline: Result, row: Result) -> bool:
    """The op itself fails on this case, or is not defined there."""
    undefined = baseline.status == row.status == "unsupported" and baseline.reason == row.reason and not row.compile_sec
    return _lacks_truth(baseline, row) or undefined


def _lacks_truth(baseline: Result, row: Result) -> bool:
    """The reference failed for the baseline, and the candidate's own check did not finish either."""
    return "reference_failed" in baseline.flags and not (row.correct or row.status == "mismatch")


def _telling_first(row: Result) -> tuple[bool, ...]:
    return row.status == "ok", "not_run" in row.flags, row.label == HELD_OUT, row.hazard is not None


def _possible_us(row: Result) -> float:
    """A time under the device's floor counts as the floor, so that it cannot lift a mean."""
    return max(row.time_us or 0, row.floor_us or 0)


def _wall_us(row: Result) -> float:
    return max(row.wall_us or 0, _possible_us(row))
