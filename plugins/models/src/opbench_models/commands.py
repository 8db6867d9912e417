"""`opbench optimize`."""

import shlex
from collections.abc import Iterator
from pathlib import Path

import click

import opbench_models
from opbench import hookimpl, sdk
from opbench.sdk import json_option

_PATH = click.Path(path_type=Path)


@sdk.shown_in_help("opbench optimize model.py:build --out tuned", task="Speed up models")
@click.command()
@click.argument("build", metavar="FILE.py:FUNCTION")
@click.option("--out", required=True, type=_PATH, metavar="DIR", help="A new folder for choices.json and the run.")
@click.option("--backend", multiple=True, metavar="A,B", help="The backends that may be chosen; by default all.")
@click.option("--plugin", multiple=True, type=_PATH, metavar="FILE", help="A Python file with further backends.")
@click.option(
    "--compile/--no-compile",
    default=None,
    help="Whether torch.compile is a rival; by default on an accelerator.",
)
@json_option
def optimize(
    build: str, out: Path, backend: tuple[str, ...], plugin: tuple[Path, ...], compile: bool | None, as_json: bool
) -> None:
    """Find the kernels that make a model's step faster by the clock.

    FUNCTION returns (model, step), where step() runs one step on a fixed batch.
    """
    folder = sdk.user_path(out).absolute()
    choices = folder / "choices.json"
    model, step = sdk.load_step(build)
    result = opbench_models.optimize(
        model, step, choices, backend=backend, plugin=plugin, compile=compile, run_folder=folder
    )
    if as_json:
        sdk.echo(sdk.to_json(result))
        return
    tables = sdk.step_tables({result.model: result})
    for name in ("time_by_op", "time_by_module", "swaps", "steps"):
        if tables[name].rows:
            sdk.echo(tables[name].text() + "\n")
    advice = f"opbench_models.apply(model, {str(out / choices.name)!r}) puts the swaps in, and " if result.swaps else ""
    sdk.echo(f"wrote {out}; {advice}`opbench report {shlex.quote(str(out))}` shows the races")


@hookimpl
def opbench_commands() -> Iterator[click.Command]:
    """Supplies `opbench optimize`."""
    yield optimize
