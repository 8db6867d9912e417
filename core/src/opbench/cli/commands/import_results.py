"""`opbench import`."""

from pathlib import Path
from typing import Any

import click

from opbench import sdk
from opbench.cli.help import shown_in_help
from opbench.cli.options import PATH, json_option, set_option
from opbench.cli.streams import echo


@shown_in_help("opbench import their-reports/ --out imported", task="Read and gate results")
@click.command("import")
@click.argument("path", type=PATH)
@click.option("--out", required=True, type=PATH, metavar="DIR", help="The run folder to write.")
@click.option("--from", "importer", metavar="NAME", help="The importer, where it cannot be told from the file.")
@set_option("What the files do not say: device, label, scope, cache, peak_flops or peak_bw.")
@json_option
def command(path: Path, out: Path, importer: str | None, keys: dict[str, list[Any]], as_json: bool) -> None:
    """Turn another tool's results into a run folder.

    PATH is a file, or a folder to search. The rows keep that tool's timer and are marked unchecked.
    """
    from opbench.reports.json_rows import flat_json

    results = sdk.import_results(path, out, importer=importer, keys=keys)
    failed = sum(row.status != "ok" for row in results)
    summary = f"imported {sdk.count_of(len(results), 'row')} into {out}" + (
        f"; {failed:,} are not ok" if failed else ""
    )
    echo(flat_json(results) if as_json else summary)
