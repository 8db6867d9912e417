"""Registers the built-in commands. Their modules import little until they are called."""

from collections.abc import Iterator

import click

from opbench.cli import baseline, calibrate, capture, compare, doctor, importing, listing, new, report, run
from opbench.hookspecs import hookimpl


@hookimpl
def opbench_commands() -> Iterator[click.Command]:
    for module in (run, listing, doctor, calibrate, report, baseline, compare, importing, capture, new):
        yield module.command
