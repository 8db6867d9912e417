"""What a gate found."""

from collections import Counter
from typing import Literal, get_args

from attrs import frozen

from opbench.model.result import Result

Verdict = Literal[
    "regressed",
    "broken",
    "missing",
    "inconclusive",
    "not comparable",
    "known failure",
    "improved",
    "new",
    "no worse",
    "unchanged",
]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
FAILING: tuple[Verdict, ...] = ("regressed", "broken", "missing")
Doubt = Literal["noise", "drift", "weaker_check", "code_changed", "other_conditions"]

_UNCOMPARED: tuple[Verdict, ...] = ("missing", "not comparable", "new")


@frozen(kw_only=True)
class Finding:
    """One job's verdict. `ratio` is the current figure over the baseline's, within `low` and `high` at 95%.

    Args:
        verdict: Such as `regressed` or `unchanged`; docs/how-to/gate.md lists them.
        baseline: The baseline's row, if it has one.
        current: The current row, if there is one.
        threshold: The share by which the figure was allowed to change.
        baseline_value: The gated figure in the baseline.
        current_value: The gated figure now.
        ratio: `current_value` over `baseline_value`.
        low: The lower end of the ratio's interval.
        high: Its upper end.
        doubt: Why the job is neither a pass nor a failure: `noise`, `drift`, `weaker_check`, `code_changed` or
            `other_conditions`.
        notes: What a reader should know besides.
    """

    verdict: Verdict
    baseline: Result | None
    current: Result | None
    threshold: float
    baseline_value: float | None = None
    current_value: float | None = None
    ratio: float | None = None
    low: float | None = None
    high: float | None = None
    doubt: Doubt | None = None
    notes: tuple[str, ...] = ()

    @property
    def row(self) -> Result:
        """The current row, or the baseline's where there is none."""
        row = self.current or self.baseline
        assert row
        return row


@frozen(kw_only=True)
class Difference:
    """A driver, package or precision flag that is not what it was. `None` is absent."""

    name: str
    baseline: str | None
    current: str | None


@frozen(kw_only=True)
class Comparison:
    """A baseline held against current results.

    Args:
        metric: The name of the gated figure.
        findings: One for each job, the gravest first.
        differences: The drivers, packages and precision flags that changed.
        advice: How to get an answer, where there is none.
    """

    metric: str
    findings: tuple[Finding, ...]
    differences: tuple[Difference, ...] = ()
    advice: str | None = None

    @property
    def counts(self) -> dict[Verdict, int]:
        """How many jobs got each verdict."""
        counted = Counter(finding.verdict for finding in self.findings)
        return {verdict: counted[verdict] for verdict in VERDICTS}

    @property
    def exit_code(self) -> int:
        """3 if nothing could be compared, else 1 for a failure, else 4 if any job is in doubt, else 0."""
        verdicts = {finding.verdict for finding in self.findings}
        if verdicts.issubset(_UNCOMPARED):
            return 3
        return 1 if verdicts.intersection(FAILING) else 4 if any(finding.doubt for finding in self.findings) else 0
