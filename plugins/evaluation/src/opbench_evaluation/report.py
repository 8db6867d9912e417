"""Scores as `scores.json`, as `scores.md` and on a terminal."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from opbench.sdk import OutputKind, Table, one_line, to_json
from opbench_evaluation.portability import portability
from opbench_evaluation.records import FORMAT
from opbench_evaluation.scores import OpScore, Scores, Summary
from opbench_evaluation.verdicts import PASSED, CandidateVerdict

_SHOWN_K = (1, 2, 3, 5, 10, 20, 50, 100)
_LONGEST_REASON = {"markdown": 300, "terminal": 110}
_MOST_ON_A_TERMINAL = 30
_JSON = OutputKind("a file of scores", r'\{\s*"format": \d+,\s*"runs":')
_MARKDOWN = OutputKind("a page of scores", r"# Scores\s+Shares are of all operators")
_LEGEND = (
    "Shares are of all operators: a missing or failed candidate counts against them. A speedup is the geometric mean "
    "over an operator's timed cases, and then over the `timed` operators, each by its first candidate that passed; "
    "`with launch` is the same by the host's clock. fast_p is the share that is right and more than p times as fast. "
    "pass@k by round is the share solved in the first k rounds (KernelGenBench's); unbiased is 1 − C(n−c, k) / C(n, k) "
    "(KernelBench's), over the n rounds in which every operator was sampled."
)


def scores_json(runs: Sequence[Scores]) -> str:
    """The text of `scores.json`."""
    return to_json({"format": FORMAT, "runs": runs, "portability": portability(runs)}, indent=2)


def check_outputs(folder: Path) -> None:
    """Raises `BadInput` if the scores would replace a file of the user's, or scores that were edited."""
    _JSON.check(folder / "scores.json")
    _MARKDOWN.check(folder / "scores.md")


def write_scores(runs: Sequence[Scores], folder: Path) -> None:
    """Writes `scores.json` and `scores.md` into the folder."""
    check_outputs(folder)
    _JSON.write(folder / "scores.json", scores_json(runs) + "\n")
    parts = ["# Scores", _LEGEND, *map(Table.markdown, _tables(runs, "markdown", each_operator=True))]
    _MARKDOWN.write(folder / "scores.md", "\n\n".join(parts) + "\n")


def scores_text(runs: Sequence[Scores]) -> str:
    """The scores as tables for a terminal."""
    brief = len(runs) == 1 and len(runs[0].operators) <= _MOST_ON_A_TERMINAL
    tables = _tables(runs, "terminal", each_operator=brief)
    return "\n\n".join(map(Table.text, tables))


def _tables(runs: Sequence[Scores], medium: str, *, each_operator: bool) -> Iterator[Table]:
    longest_reason = _LONGEST_REASON[medium]
    named = list(zip(_names(runs), runs, strict=True))
    lines = [(name, source, summary) for name, run in named for source, summary in _sources(run)]
    bad_cases = dict.fromkeys(bad for run in runs for bad in run.bad_cases)
    fast_p = [f"fast_{p}" for p in runs[0].overall.fast_p]
    tables = [
        Table(
            ["run", "source", "solved", "accuracy", "timed", "speedup", "with launch", *fast_p],
            [[name, source, *_figures(summary)] for name, source, summary in lines],
            title="Accuracy and speed",
        ),
        _by_published_rule(lines, longest_reason),
        _candidates(named),
        _pass_at_k(lines),
        _portability(runs),
        Table(["run", "tokens", "tokens per solved operator", "seconds"], [*_costs(named)], title="Cost"),
        Table(["run", "left out", "ops with no reply"], [*_open_rounds(named, longest_reason)], title="Not scored"),
        Table(
            ["op", "case", "also passed by"],
            [[bad.op, bad.case, ", ".join(bad.passed_by)] for bad in bad_cases],
            title="Bad cases, which give no credit",
        ),
        Table(
            ["run", "rounds", "timed as", "rules", "baselines", "ops with no held-out case"],
            [
                [
                    name,
                    str(run.rounds),
                    run.scope or "",
                    str(run.protocol),
                    _baselines(run),
                    one_line(", ".join(run.without_held_out), longest_reason),
                ]
                for name, run in named
            ],
            title="Protocol",
        ),
    ]
    for name, run in named if each_operator else ():
        header = ["op", "verdict", "file", "cases", "overloads", "speedup", "with launch", "reason"]
        rows = [_operator(outcome, longest_reason) for outcome in run.operators]
        tables.append(Table(header, rows, title=f"Operators: {name}"))
    for name, run in named if medium == "markdown" or len(runs) == 1 else ():
        most = _MOST_ON_A_TERMINAL if medium == "terminal" else None
        tables += [_passes(name, run, most), _failures(name, run, most)]
    return (table for table in tables if table.rows)


def _names(runs: Sequence[Scores]) -> list[str]:
    plain = [_with_protocol(f"{run.model} on {run.device}", run.protocol.name, runs) for run in runs]
    return [f"{name} ({run.run})" if plain.count(name) > 1 else name for name, run in zip(plain, runs, strict=True)]


def _with_protocol(name: str, protocol: str, runs: Sequence[Scores]) -> str:
    """Scores of different protocols are not comparable, so each then says which it is of."""
    return name if all(run.protocol.name == protocol for run in runs) else f"{name} under {protocol}"


def _sources(run: Scores) -> list[tuple[str, Summary]]:
    return [*([("all", run.overall)] if len(run.by_source) > 1 else []), *run.by_source.items()]


def _figures(summary: Summary) -> list[str]:
    untimed = summary.solved and not summary.timed  # 0% would say that they were slow.
    return [
        f"{summary.solved}/{summary.operators}",
        _share(summary.accuracy),
        str(summary.timed),
        _ratio(summary.speedup),
        _ratio(summary.speedup_with_launch),
        *(_share(None if untimed and p != "0" else share) for p, share in summary.fast_p.items()),
    ]


def _by_published_rule(lines: Sequence[tuple[str, str, Summary]], longest: int) -> Table:
    rows = [
        [
            name,
            source,
            _share(summary.accuracy),
            _share(summary.published_accuracy),
            one_line(", ".join(summary.passed_only_by_published_rule), longest),
        ]
        for name, source, summary in lines
        if summary.published_accuracy is not None
    ]
    header = ["run", "source", "accuracy", "by their rule", "passed by their rule only"]
    return Table(header, rows, title="By the problem set's own rule")


def _candidates(named: Sequence[tuple[str, Scores]]) -> Table:
    """Every candidate's verdict, counted: an op is solved by one pass, however many others failed."""
    counts = [Counter(verdict.status for op in run.operators for verdict in op.candidates) for _, run in named]
    statuses = [PASSED, *sorted({status for count in counts for status in count} - {PASSED})]
    rows = [
        [
            name,
            _count(count.total()),
            *(_count(count[status]) for status in statuses),
            _count(run.overall.failed_only_on_hazards),
        ]
        for (name, run), count in zip(named, counts, strict=True)
    ]
    return Table(["run", "candidates", *statuses, "failed on a hazard alone"], rows, title="Candidates")


def _passes(name: str, run: Scores, most: int | None) -> Table:
    """Those of the ops that several passed, the fastest first. An op's own line names only the one that scores."""
    rows = []
    for op in run.operators:
        if len(passed := [verdict for verdict in op.candidates if verdict.passed]) > 1:
            passed.sort(key=lambda verdict: -(verdict.speedup or 0))
            rows += [[op.op, each.file, _ratio(each.speedup), _ratio(each.speedup_with_launch)] for each in passed]
    title = f"Ops that several candidates passed{_part(len(rows[:most]), len(rows))}: {name}"
    return Table(["op", "file", "speedup", "with launch"], rows[:most], title=title)


def _failures(name: str, run: Scores, most: int | None) -> Table:
    """People read this one for its reasons, so a terminal gets as much of each as a page."""
    failed = [verdict for op in run.operators for verdict in op.candidates if not verdict.passed]
    rows = [
        [verdict.file, verdict.status, verdict.hazard or "", _reason(verdict, _LONGEST_REASON["markdown"])]
        for verdict in failed[:most]
    ]
    title = f"Candidates that did not pass{_part(len(rows), len(failed))}: {name}"
    return Table(["file", "verdict", "hazard", "reason"], rows, title=title)


def _part(shown: int, whole: int) -> str:
    return f" (the first {shown} of {whole:,}; scores.md has all)" if shown < whole else ""


def _reason(verdict: CandidateVerdict, longest: int) -> str:
    reason = (verdict.reason or "").partition("\nTo repeat it: ")[0]  # A command that is cut short is of no use.
    return one_line(f"held-out case: {reason}" if verdict.held_out else reason, longest)


def _pass_at_k(lines: Sequence[tuple[str, str, Summary]]) -> Table:
    lengths = {
        len(shares) for *_, summary in lines for shares in (summary.pass_at_k_by_round, summary.pass_at_k_unbiased)
    }
    shown = [str(k) for k in sorted({*_SHOWN_K, *lengths}) if k <= max(lengths)]
    rows = [
        [name, source, form, *(_share(shares.get(k)) for k in shown)]
        for name, source, summary in lines
        for form, shares in (("by round", summary.pass_at_k_by_round), ("unbiased", summary.pass_at_k_unbiased))
    ]
    return Table(["run", "source", "form", *(f"pass@{k}" for k in shown)], rows, title="pass@k")


def _portability(runs: Sequence[Scores]) -> Table:
    models = portability(runs)
    devices = sorted({on.device for model in models for on in model.devices})
    rows = []
    for model in models:
        cells = (
            "; ".join(f"{_share(on.accuracy)} / {_ratio(on.speedup)}" for on in model.devices if on.device == device)
            for device in devices
        )
        name = _with_protocol(model.model, model.protocol, runs)
        rows.append([name, str(model.operators), *(cell or "–" for cell in cells), _share(model.solved_everywhere)])
    header = ["model", "operators in common", *devices, "solved on all"]
    return Table(header, rows, title="Portability: accuracy / speedup over each chip's own baseline")


def _costs(named: Sequence[tuple[str, Scores]]) -> Iterator[list[str]]:
    for name, run in named:
        if cost := run.cost:
            tokens = f"{'about ' if cost.tokens_estimated else ''}{_count(cost.tokens)}"
            yield [name, tokens, _count(run.tokens_per_solved_operator), _count(cost.seconds)]


def _open_rounds(named: Sequence[tuple[str, Scores]], longest: int) -> Iterator[list[str]]:
    for name, run in named:
        if gap := run.open_round:
            left_out = f"round {gap.round}" if gap.round else "these ops"
            yield [name, left_out, one_line(", ".join(gap.unanswered), longest)]


def _baselines(run: Scores) -> str:
    used = {(op.source, verdict.baseline) for op in run.operators for verdict in op.candidates if verdict.baseline}
    return ", ".join(f"{baseline} for {source}" for source, baseline in sorted(used))


def _operator(outcome: OpScore, longest_reason: int) -> list[str]:
    if (verdict := outcome.deciding) is None:
        return [outcome.op, outcome.status, *[""] * 6]
    return [
        outcome.op,
        outcome.status,
        verdict.file,
        f"{verdict.passed_cases}/{verdict.cases}"
        + f", {verdict.ungraded_cases} more ungraded" * bool(verdict.ungraded_cases)
        + ", interpreted" * verdict.interpreted,
        f"{len(verdict.overloads)}/{len(outcome.overloads)}" if outcome.overloads else "",
        _ratio(verdict.speedup) if verdict.passed else "",
        _ratio(verdict.speedup_with_launch) if verdict.passed else "",
        _reason(verdict, longest_reason),
    ]


def _share(value: float | None) -> str:
    return "–" if value is None else f"{value:.1%}"


def _ratio(value: float | None) -> str:
    return "–" if value is None else f"{value:.2f}×" if value >= 0.1 else f"{value:.2g}×"


def _count(value: float | None) -> str:
    return "–" if value is None else f"{value:,.0f}"
