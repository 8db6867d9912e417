"""`opbench report`."""

import shlex
from pathlib import Path
from typing import Any

import click

from opbench import sdk
from opbench.cli.help import shown_in_help
from opbench.cli.options import PATH, baseline_dir_option, filter_option, json_option, report_dir_option, set_option
from opbench.cli.streams import echo, print_message
from opbench.errors import BadInput
from opbench.processes.tools import gc_paused


@shown_in_help("opbench report opbench-runs --out report", task="Read and gate results")
@click.command("report")
@click.argument("folders", nargs=-1, type=PATH, metavar="DIR...")
@click.option("--format", "formats", multiple=True, metavar="html,csv,md,json", help="By default these four.")
@click.option("--out", type=PATH, metavar="DIR", help="Where to write; by default `report` in the first DIR.")
@set_option("peak_flops in TFLOP/s (one number, or bf16:989,fp8:1979) or peak_bw in GB/s.")
@filter_option
@click.option("--no-html", is_flag=True, help="Leave the page out.")
@report_dir_option
@baseline_dir_option("Accepted, and not written: `opbench baseline` does that.")
@json_option
@gc_paused()
def command(
    folders: tuple[Path, ...],
    report_dirs: tuple[Path, ...],
    formats: tuple[str, ...],
    out: Path | None,
    no_html: bool,
    baseline_dir: Path | None,
    as_json: bool,
    **choices: Any,
) -> None:
    """Merge runs into a web page, CSV, Markdown and JSON.

    Each DIR is searched for run folders. Of two rows for one job, the newer counts.
    """
    from opbench.reports.json_rows import flat_json
    from opbench.reports.overview import remarks, saving_table
    from opbench.reports.steps import step_tables, steps_in_runs
    from opbench.reports.write import report, usual_formats
    from opbench.sweep.request import names

    paths = [*folders, *report_dirs]
    if not paths:
        raise BadInput("name at least one run folder, as in `opbench report opbench-runs`")
    out = out or (paths[0].parent if paths[0].is_file() else paths[0]) / "report"
    chosen = [name for name in names(formats) or usual_formats() if not (no_html and name.lower() == "html")]
    if not chosen:
        raise BadInput("--no-html leaves no format to write")
    merged = report(paths, out, formats=chosen, **choices)
    if baseline_dir:
        baseline = shlex.join(["opbench", "baseline", *map(str, paths), "--baseline-dir", str(baseline_dir)])
        sdk.log.warning("a report never writes a baseline; this does: {command}", command=baseline)
    for remark in remarks(merged):
        (print_message if as_json else echo)(sdk.one_line(remark))
    if as_json:
        echo(flat_json(merged))
        return
    for table in (*step_tables(steps_in_runs(merged.runs)).values(), saving_table(merged)):
        if table.rows:
            echo(table.text() + "\n")
    failed = sum(row.failed for row in merged)
    counts = sdk.count_of(len(merged), "row") + (f", {failed:,} of them failures," if failed else "")
    echo(f"wrote {counts} as {', '.join(chosen)} to {out}")
