"""From run folders to reports."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from opbench import plugins
from opbench.analysis.report import Report
from opbench.api.planning import Names, PathLike
from opbench.api.reading import filtered, home_path, runs_in
from opbench.errors import BadInput
from opbench.garbage import no_collection
from opbench.model.extensions import Reporter
from opbench.reporters.spreadsheet import edited_peaks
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


def _reporters(formats: Sequence[str]) -> list[Reporter]:
    installed = plugins.extensions("reporters")
    chosen = [name if name in installed else _FORMAT_ALIASES.get(name.lower(), name.lower()) for name in formats]
    if "html" in chosen and "html" not in installed:
        raise BadInput("html needs opbench-report-html: `pip install ./plugins/report_html` in a checkout")
    return [plugins.extension("reporters", name) for name in dict.fromkeys(chosen or usual_formats())]
