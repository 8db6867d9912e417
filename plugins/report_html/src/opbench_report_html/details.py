"""What an opened row shows. The page parses it only when the first row is opened."""

import base64
import functools
import struct
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

from opbench import Report, Result, Settings, Timing
from opbench.sdk import READERS, Run, bound_of, format_value, invocation_of
from opbench_report_html.packing import Texts, finite

_SPREAD = ("mean_us", "min_us", "max_us", "p90_us", "tick_us")
_DEVICE = ("peak_memory_bytes", "clock_start_mhz", "clock_end_mhz", "throttle")
_ERRORS = ("max_abs_error", "max_rel_error", "mean_abs_error", "mean_rel_error")
_FIELDS = {
    "timing": (*_SPREAD, *_DEVICE),
    "check": ("passed", *_ERRORS, "note", "output", "bad_count", "first_bad_index", "place", "pattern"),
    "work": ("flops", "read_bytes", "write_bytes"),
    "launch": ("start_us", "duration_us", "grid", "block", "registers", "local_bytes", "shared_bytes", "core_share"),
}
_VALUES = {part: attrgetter(*names) for part, names in _FIELDS.items()}
_NO_TIMING = Timing(scope=None, timer=None, cache=None)
_LARGEST_FLOAT32 = 3.4e38

_setting_values = attrgetter(*READERS)


class Origins:
    """The starts of runs that rows came from, numbered."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._numbers: dict[tuple[int, str | None], int] = {}
        self.described: list[dict[str, str | None]] = []

    def number(self, row: Result) -> int | None:
        """The place of the row's origin in `described`."""
        if (run := self._report.run_of(row)) is None:
            return None
        key = id(invocation_of(run, row)), row.device
        if key not in self._numbers:
            self._numbers[key] = len(self.described)
            self.described.append(_origin(run, row))
        return self._numbers[key]


def details(rows: Sequence[Result], report: Report, texts: Texts) -> dict[str, Any]:
    """For each row, a list in the order of `columns`. Its records are lists in the order of `fields`."""
    settings_text = functools.cache(lambda values: _listed(dict(zip(READERS, values, strict=True))))

    def settings_of(settings: Settings) -> str:
        values = _setting_values(settings)
        # Peaks by dtype are a mapping, which cannot be a key.
        return (settings_text.__wrapped__ if settings.peak_flops else settings_text)(values)

    def of_row(row: Result) -> dict[str, Any]:
        timing, peaks, bound = row.timing or _NO_TIMING, report.peaks(row), bound_of(row)
        return {
            "time": row.time,
            "code": texts[row.code],
            "settings": texts[settings_of(row.settings)],
            "config": texts[_listed(row.config)],
            "extra": texts[_listed(row.extra)],
            "lacking": texts[", ".join(report.lacking_checks(row))],
            "published": texts[str(row.published) if row.published else None],
            "tflopsSource": texts[peaks.tflops_source],
            "gbpsSource": texts[peaks.gbps_source],
            "bound": texts[f"{bound.verdict}: {bound.advice}" if bound else None],
            "hazard": row.hazard,
            "compileSec": finite((row.compile_sec,))[0],
            "limits": [[hazard, texts[text]] for hazard, text in row.limits.items()],
            "timing": _record("timing", row.timing),
            "check": _record("check", row.check),
            "work": _record("work", row.work),
            "kernels": [finite((texts[name], count)) for name, count in (timing.kernels or {}).items()],
            "launches": [[texts[launch.name], _record("launch", launch)] for launch in timing.launches],
            "rounds": finite(timing.round_medians_us),
            "samples": _float32(timing.samples_us),
        }

    columns = list(of_row(rows[0])) if rows else []
    return {"columns": columns, "fields": _FIELDS, "rows": [[*of_row(row).values()] for row in rows]}


def _origin(run: Run, row: Result) -> dict[str, str | None]:
    start = invocation_of(run, row)
    found = next((each for each in reversed(run.info.environments) if each.device.name == row.device), None)
    return {
        "id": run.info.id,
        "folder": str(run.path),
        "started": start.started,
        "commit": start.git_commit,
        "command": start.command,
        "versions": _listed(found.versions) if found else None,
        "precision": _listed(found.precision) if found else None,
    }


def _listed(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={format_value(value)}" for name, value in values.items() if value is not None)


def _record(part: str, record: object) -> list[Any] | None:
    return None if record is None else finite(_VALUES[part](record))


def _float32(samples: Sequence[float]) -> str:
    """Samples are most of a report, and as bytes they are far quicker to write than as decimals."""
    try:
        packed = struct.pack(f"<{len(samples)}f", *samples)
    except OverflowError:
        return _float32([max(-_LARGEST_FLOAT32, min(sample, _LARGEST_FLOAT32)) for sample in samples])
    return base64.b64encode(packed).decode()
