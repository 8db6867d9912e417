"""The flags that every command which runs kernels takes."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])

device_option = click.option(
    "--device",
    "--devices",
    "device",
    multiple=True,
    metavar="D1,D2",
    help="Such as cpu, cuda:0, all or auto (the default).",
)
plugin_option = click.option(
    "--plugin",
    multiple=True,
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="A Python file with ops or backends.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON alone on standard output.")


def run_options(command: Command) -> Command:
    """Adds `--device`, `--plugin`, `--set` and `--out`, passed as `device`, `plugin`, `keys` and `out`."""
    options = [
        device_option,
        plugin_option,
        click.option(
            "--set",
            "keys",
            multiple=True,
            metavar="KEY=V1,V2",
            callback=_parse,
            help="A parameter or setting; a list sweeps.",
        ),
        click.option(
            "--out",
            "--report-dir",
            "out",
            type=click.Path(path_type=Path),
            metavar="DIR",
            help="The run folder to write.",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def _parse(_context: click.Context, _option: click.Parameter, assignments: tuple[str, ...]) -> dict[str, list[Any]]:
    from opbench.sweep.syntax import parse_keys

    return parse_keys(assignments)
