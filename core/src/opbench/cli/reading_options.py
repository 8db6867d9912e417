"""The flags of the commands that read results."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from opbench.cli.options import Command


class _UserPath(click.Path):
    """Expands `~`, as a shell does not in `--out=~/x`, and refuses a path that cannot even be looked at."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        path = Path(os.path.expanduser(value))
        try:
            path.exists()
        except OSError as error:
            self.fail(f"cannot use {path}: {error.strerror}", param, ctx)
        super().convert(path, param, ctx)
        return path


PATH = _UserPath()

report_dir_option = click.option(
    "--report-dir", "report_dirs", multiple=True, type=PATH, metavar="DIR", help="Another way to name a run folder."
)
filter_option = click.option(
    "--filter", "only", multiple=True, metavar="KEY=V1,V2", help="Only rows that match, as in op=*_norm or dtype=bf16."
)


def baseline_dir_option(description: str) -> Callable[[Command], Command]:
    return click.option("--baseline-dir", type=PATH, metavar="DIR", help=description)


def set_option(description: str) -> Callable[[Command], Command]:
    return click.option("--set", "keys", multiple=True, metavar="KEY=VALUE", callback=_keys, help=description)


def _keys(_context: click.Context, _option: click.Parameter, assignments: tuple[str, ...]) -> dict[str, list[Any]]:
    from opbench.sweep.syntax import parse_keys

    return parse_keys(assignments)
