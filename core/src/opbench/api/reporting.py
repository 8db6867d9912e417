"""From run folders to reports."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from attrs import evolve

from opbench import plugins
from opbench.analysis.filters import row_filter
from opbench.analysis.report import Report
from opbench.api.planning import Names, PathLike
from opbench.errors import BadInput
from opbench.garbage import no_collection
from opbench.model.extensions import Reporter
from opbench.model.run import Run
from opbench.reporters.spreadsheet import edited_peaks
from opbench.store.baselines import load_runs_or_baseline
from opbench.sweep.request import names
from opbench.sweep.settings import read_settings

USUAL_FORMATS = ("html", "csv", "md", "json")

_FORMAT_ALIASES = {"markdown": "md"}


def merge(
    paths: PathLike | Iterable[PathLike],
    *,
    keys: Mapping[str, Any] | None = None,
    only: Sequence[str] = (),
    edits: PathLike | None = None,
) -> Report:
    """The newest row of each job in and under the folders, with metrics computed afresh.

    Peaks are those of `keys` (`peak_flops`, `peak_bw`), else those edited in the CSV files of the folder `edits`,
    else each run's own. `only` takes the texts of `--filter`.
    """
    given = read_settings(keys or {}, ("peak_flops", "peak_bw"))
    with no_collection():
        whole = runs_in(paths)
        runs = filtered(whole, only)
        ops = {row.op for run in runs for row in run.results} if edits else ()
        edited = edited_peaks(home_path(edits or ""), ops)
        return Report.merged(
            runs, lambda row, peaks: edited(row, peaks).overridden(given, "given to the report"), whole if only else ()
        )


@no_collection()
def report(
    paths: PathLike | Iterable[PathLike],
    out: PathLike,
    *,
    formats: Names = None,
    keys: Mapping[str, Any] | None = None,
    only: Sequence[str] = (),
) -> Report:
    """`opbench report`: merges the runs, and writes them into `out` in each format. Peaks edited there are kept."""
    reporters = _reporters(names(formats))
    merged = merge(paths, keys=keys, only=only, edits=out)
    try:
        home_path(out).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"cannot write a report to {out}: {error.strerror}; choose a folder with --out") from None
    for reporter in reporters:
        reporter.write(merged, home_path(out))
    return merged


def usual_formats() -> list[str]:
    return [name for name in USUAL_FORMATS if name in plugins.extensions("reporters")]


def home_path(path: PathLike) -> Path:
    """With `~` expanded. That of an unknown user stays, where `Path.expanduser` would raise."""
    return Path(os.path.expanduser(path))


def each_path(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    return [home_path(each) for each in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


def runs_in(paths: PathLike | Iterable[PathLike]) -> list[Run]:
    """The runs of folders and baseline files, each once however often the paths reach it."""
    runs: list[Run] = []
    for path in each_path(paths):
        seen = {run.path.resolve() for run in runs}
        runs += [run for run in load_runs_or_baseline(path) if run.path.resolve() not in seen]
    if not runs:
        raise BadInput("name at least one run folder")
    return runs


def filtered(runs: Sequence[Run], only: Sequence[str]) -> list[Run]:
    wanted = row_filter([only] if isinstance(only, str) else only, [row for run in runs for row in run.results])
    return [evolve(run, results=tuple(filter(wanted, run.results))) for run in runs]


def _reporters(formats: Sequence[str]) -> list[Reporter]:
    installed = plugins.extensions("reporters")
    chosen = [name if name in installed else _FORMAT_ALIASES.get(name.lower(), name.lower()) for name in formats]
    if "html" in chosen and "html" not in installed:
        raise BadInput("html needs opbench-report-html: `pip install ./plugins/report_html` in a checkout")
    return [plugins.extension("reporters", name) for name in dict.fromkeys(chosen or usual_formats())]
