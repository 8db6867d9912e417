"""A comparison as a table, JSON, Markdown or JUnit XML."""

from collections.abc import Callable
from typing import Any
from xml.etree import ElementTree

from attrs import evolve

from opbench.files.outputs import OutputKind
from opbench.gate.comparison import FAILING, Comparison, Finding
from opbench.gate.gated_metric import TIME
from opbench.model.codec import to_json
from opbench.model.parameters import format_case
from opbench.model.settings import Role, settings_with
from opbench.model.strictness import lacking_checks
from opbench.printable import printable
from opbench.reports.naming import backend_name, case_keys, shared_keys, without
from opbench.reports.table import Table, escape_markdown
from opbench.reports.text import format_time, one_line

_FIGURES = ("baseline", "current", "change", "95% interval")
_HEADER = ("verdict", "op", "case", "backend", *_FIGURES, "notes")
_MOST_ROWS = 300
_LONGEST_NOTE = 200
_OUTCOMES = {0: "passed", 1: "failed", 3: "nothing comparable", 4: "inconclusive"}

_STARTS = (
    r"verdict +op ",
    r"\*\*(Passed|Failed|Nothing comparable|Inconclusive): [^\n]*threshold",
    r'\{\s*"outcome": "[a-z ]+",\s*"exit_code": \d,\s*"metric"',
    r'<\?xml[^>]*>\s*<testsuites[^>]*>\s*<testsuite name="opbench compare"',
)
COMPARISON = OutputKind("a comparison", "|".join(_STARTS))


def as_table(comparison: Comparison) -> str:
    """The comparison for a terminal or a log."""
    blocks = [_jobs_table(comparison).text(), *_left_out(comparison)]
    if changes := _changes(comparison):
        blocks.append(Table(("", "baseline", "current"), changes, title="What changed around the jobs:").text())
    return "\n\n".join([*blocks, *map(printable, filter(None, (comparison.advice, _summary(comparison))))])


def as_markdown(comparison: Comparison) -> str:
    """The comparison for a pull request."""
    blocks = [f"**{escape_markdown(_summary(comparison))}**", _jobs_table(comparison).markdown()]
    blocks += _left_out(comparison)
    if changes := _changes(comparison):
        blocks.append(Table(("changed", "baseline", "current"), changes).markdown())
    return "\n\n".join(blocks + ([escape_markdown(comparison.advice)] if comparison.advice else []))


def as_json(comparison: Comparison) -> str:
    """The comparison for a script."""
    document = {
        "outcome": _OUTCOMES[comparison.exit_code],
        "exit_code": comparison.exit_code,
        "metric": comparison.metric,
        "counts": comparison.counts,
        "advice": comparison.advice,
        "differences": comparison.differences,
        "jobs": [_job(finding) for finding in comparison.findings],
    }
    return to_json(document, indent=2)


def as_junit(comparison: Comparison) -> str:
    """The comparison as JUnit XML. Failing verdicts are failures; jobs with no verdict on their figure are skips."""
    suite = ElementTree.Element("testsuite", name="opbench compare")
    properties = ElementTree.SubElement(suite, "properties")
    for name, before, after in _changes(comparison):
        ElementTree.SubElement(properties, "property", name=printable(name), value=printable(f"{before} -> {after}"))
    for finding in comparison.findings:
        row = finding.row
        name = printable(f"{_backend(finding)} {format_case(case_keys(row))}")
        case = ElementTree.SubElement(suite, "testcase", classname=printable(row.op), name=name)
        before, after, change, interval = _figures(finding, comparison.metric)
        figures = [f"{before} to {after}, {change} ({interval or 'no interval'})"] if change else []
        message = printable("; ".join([finding.verdict, *figures, *finding.notes]))
        if finding.verdict in FAILING:
            ElementTree.SubElement(case, "failure", type=finding.verdict, message=message).text = message
        elif finding.verdict in ("improved", "no worse", "unchanged"):
            ElementTree.SubElement(case, "system-out").text = message
        else:
            ElementTree.SubElement(case, "skipped", message=message)
    if comparison.exit_code == 3:
        case = ElementTree.SubElement(suite, "testcase", classname="opbench", name="something is comparable")
        ElementTree.SubElement(case, "error", message=printable(comparison.advice or ""))
    counted = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
    suite.attrib |= {name: str(len(suite.findall(path))) for name, path in counted.items()}
    root = ElementTree.Element("testsuites", {name: value for name, value in suite.items() if name != "skipped"})
    root.append(suite)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}'


FORMATS: dict[str, Callable[[Comparison], str]] = {
    "table": as_table,
    "json": as_json,
    "md": as_markdown,
    "markdown": as_markdown,
    "junit": as_junit,
}


def _summary(comparison: Comparison) -> str:
    counts = ", ".join(f"{count:,} {verdict}" for verdict, count in comparison.counts.items() if count)
    shares = sorted({finding.threshold for finding in comparison.findings})
    thresholds = ", ".join(f"{100 * share:g}%" for share in shares)
    line = f"{_OUTCOMES[comparison.exit_code].capitalize()}: {counts} ({comparison.metric}, threshold {thresholds})"
    partly = sum(bool(finding.current and lacking_checks(finding.current)) for finding in comparison.findings)
    return f"{line}; {partly:,} not fully checked" if partly else line


def _jobs_table(comparison: Comparison) -> Table:
    findings = comparison.findings[:_MOST_ROWS]
    keys = [case_keys(finding.row) for finding in findings]
    shared = shared_keys([without(own, finding.row.case) for finding, own in zip(findings, keys, strict=True)])
    lines = []
    for finding, own in zip(findings, keys, strict=True):
        job = (finding.row.op, format_case(without(own, shared)), _backend(finding))
        notes = one_line("; ".join(finding.notes), _LONGEST_NOTE)
        lines.append([finding.verdict, *job, *_figures(finding, comparison.metric), notes])
    return Table(_HEADER, lines, _FIGURES)


def _left_out(comparison: Comparison) -> list[str]:
    count = len(comparison.findings) - _MOST_ROWS
    return [f"… and {count:,} more jobs, none graver than these; JSON and JUnit have them all."] if count > 0 else []


def _backend(finding: Finding) -> str:
    """Without what may differ between the two rows, so that a JUnit test keeps its name from run to run."""
    return backend_name(evolve(finding.row, resolved_backend=None, label=None))


def _figures(finding: Finding, metric: str) -> list[str]:
    values = [
        "" if value is None else format_time(value) if metric == TIME else f"{value:.4g}"
        for value in (finding.baseline_value, finding.current_value)
    ]
    change = "" if finding.ratio is None else f"{finding.ratio - 1:+.1%}"
    bounded = finding.low is not None and finding.high is not None
    return [*values, change, f"{(finding.low or 0) - 1:+.1%} to {(finding.high or 0) - 1:+.1%}" if bounded else ""]


def _changes(comparison: Comparison) -> list[list[str]]:
    return [[item.name, item.baseline or "absent", item.current or "absent"] for item in comparison.differences]


def _job(finding: Finding) -> dict[str, Any]:
    row = finding.row
    return {
        "verdict": finding.verdict,
        **{name: getattr(row, name) for name in ("op", "case", "mode", "backend", "candidate", "config", "device")},
        **{name: getattr(row.settings, name) for name in settings_with(Role.IDENTITY)},
        "baseline_status": finding.baseline.status if finding.baseline else None,
        "current_status": finding.current.status if finding.current else None,
        **{name: getattr(finding, name) for name in ("baseline_value", "current_value", "ratio", "low", "high")},
        "threshold": finding.threshold,
        "doubt": finding.doubt,
        "notes": finding.notes,
    }
