"""Rows without nesting, for scripts and spreadsheets."""

import json
from collections.abc import Callable, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

from opbench.model.codec import to_json
from opbench.model.result import Check, Result, Timing, Work
from opbench.store.files import write_text

_NO_TIMING = Timing(scope=None, timer=None, cache=None)
_STRICT = json.JSONEncoder(allow_nan=False)


def _fields(*names: str) -> Callable[[object], dict[str, Any]]:
    values = attrgetter(*names)
    return lambda record: dict(zip(names, values(record), strict=True))


_of_result = _fields(
    *("op", "case", "mode", "backend", "resolved_backend", "candidate", "label", "device", "platform", "time"),
    *("status", "reason", "flags", "compile_sec", "baseline"),
)
_of_settings = _fields("scope", "cache", "sustain", "sealed", "seed")
_of_timing = _fields(
    "timer", "median_us", "mean_us", "min_us", "max_us", "p90_us", "ci_low_us", "ci_high_us", "host_us"
)
_of_work = _fields("flops", "read_bytes", "write_bytes")


def flat_row(result: Result) -> dict[str, Any]:
    """A row of the JSON reporter. Only `case`, `flags` and `extra` hold more than one value."""
    timing, work, settings = result.timing or _NO_TIMING, result.work or Work(), result.settings
    check = result.check or Check(passed=False)
    row = {
        **_of_result(result),
        **_of_settings(settings),
        "passed": result.check.passed if result.check else None,
        "max_abs_error": check.max_abs_error,
        "max_rel_error": check.max_rel_error,
        **_of_timing(timing),
        "step_time_ms_mean": None if timing.mean_us is None else timing.mean_us / 1000,
        "samples": len(timing.samples_us) or None,
        "peak_memory_bytes": timing.peak_memory_bytes,
        **_of_work(work),
        "extra": result.extra,
    }
    metrics = dict.fromkeys(("tflops", "gbps", "mfu", "mbu", "speedup")) | result.metrics
    return row | {name: value for name, value in metrics.items() if name not in row}


def flat_json(results: Sequence[Result]) -> str:
    """A JSON list with a row on each line."""
    return "[\n" + ",\n".join(_line(flat_row(result)) for result in results) + "\n]"


def write_json(results: Sequence[Result], out: Path) -> None:
    write_text(out / "results.json", flat_json(results) + "\n")


def _line(row: dict[str, Any]) -> str:
    """A flat row is nearly always plain data, which needs none of the codec's slow search for records."""
    try:
        return _STRICT.encode(row)
    except (ValueError, TypeError):
        return to_json(row)
