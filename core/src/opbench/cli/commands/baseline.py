"""`opbench baseline`."""

import os
from pathlib import Path

import click

import opbench
from opbench import sdk
from opbench.cli.help import shown_in_help
from opbench.cli.options import PATH, baseline_dir_option, filter_option, report_dir_option
from opbench.cli.streams import echo
from opbench.errors import BadInput


def _file_meant(context: click.Context, option: click.Parameter, typed: str | None) -> Path | None:
    """A final `/` names a folder even before it exists, and a `Path` would drop it."""
    if typed is None:
        return None
    from opbench.results.baselines import BASELINE_FILE

    path = PATH.convert(typed, option, context)
    return path / BASELINE_FILE if typed.endswith(os.sep) and not path.is_file() else path


@shown_in_help("opbench baseline trusted --out baseline.json", task="Read and gate results")
@click.command("baseline")
@click.argument("folders", nargs=-1, type=PATH, metavar="DIR...")
@click.option("--out", callback=_file_meant, metavar="FILE", help="The baseline to write or replace, or its folder/.")
@filter_option
@report_dir_option
@baseline_dir_option("Instead of --out: write DIR/baseline.json.")
def command(
    folders: tuple[Path, ...],
    report_dirs: tuple[Path, ...],
    out: Path | None,
    baseline_dir: Path | None,
    only: tuple[str, ...],
) -> None:
    """Store runs as a baseline to compare later ones with."""
    from opbench.results.baselines import BASELINE_FILE, baseline_file

    file = out or (baseline_dir and baseline_dir / BASELINE_FILE)
    if not file or (out and baseline_dir):
        raise BadInput("say where the baseline goes, with either --out FILE or --baseline-dir DIR")
    rows = opbench.write_baseline([*folders, *report_dirs], file, only=only)
    echo(f"wrote a baseline of {sdk.count_of(len(rows), 'row')} to {baseline_file(file)}")
