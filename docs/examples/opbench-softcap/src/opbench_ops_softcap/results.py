"""A metric and a reporter."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from opbench import Metric, MetricContext, Report, Reporter, Result, hookimpl, write_text


def logits_per_ns(result: Result, context: MetricContext) -> float | None:
    if result.op != "softcap" or not result.time_us:
        return None
    return float(result.case["rows"] * result.case["cols"]) / (1000 * result.time_us)


def write_wins(results: Sequence[Result], out: Path) -> None:
    wins = Counter(each.fastest.backend for each in Report.of(results).standings if each.fastest)
    write_text(out / "wins.txt", "".join(f"{count} {backend}\n" for backend, count in wins.most_common()))


@hookimpl
def opbench_metrics() -> Iterator[Metric]:
    yield Metric(name="logits_per_ns", unit="1/ns", higher_is_better=True, compute=logits_per_ns)


@hookimpl
def opbench_reporters() -> Iterator[Reporter]:
    yield Reporter(name="wins", write=write_wins)
