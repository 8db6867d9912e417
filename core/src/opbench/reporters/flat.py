"""Rows without nesting, for scripts and spreadsheets."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opbench.model.codec import to_json
from opbench.model.result import Check, Result, Timing, Work
from opbench.store.files import write_text

_NO_TIMING = Timing(scope=None, timer=None, cache=None)
_STRICT = json.JSONEncoder(allow_nan=False)


def flat_row(result: Result) -> dict[str, Any]:
    """A row of the JSON reporter. Only `case`, `flags` and `extra` hold more than one value."""
    timing, work, settings = result.timing or _NO_TIMING, result.work or Work(), result.settings
    check = result.check or Check(passed=False)
    own = ("op", "case", "mode", "backend", "resolved_backend", "candidate", "label", "device", "platform", "time")
    times = ("timer", "median_us", "mean_us", "min_us", "max_us", "p90_us", "ci_low_us", "ci_high_us", "host_us")
    row = {
        **{name: getattr(result, name) for name in (*own, "status", "reason", "flags", "compile_sec", "baseline")},
        **{name: getattr(settings, name) for name in ("scope", "cache", "sustain", "sealed", "seed")},
        "passed": result.check.passed if result.check else None,
        "max_abs_error": check.max_abs_error,
        "max_rel_error": check.max_rel_error,
        **{name: getattr(timing, name) for name in times},
        "step_time_ms_mean": None if timing.mean_us is None else timing.mean_us / 1000,
        "samples": len(timing.samples_us) or None,
        "peak_memory_bytes": timing.peak_memory_bytes,
        **{name: getattr(work, name) for name in ("flops", "read_bytes", "write_bytes")},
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
