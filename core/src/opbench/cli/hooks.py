"""Registers the built-in commands. Their modules import little until they are called."""

from collections.abc import Iterator

import click

from opbench.cli import baseline, calibrate, compare, doctor, importing, listing, report, run
from opbench.hookspecs import hookimpl


@hookimpl
def opbench_commands() -> Iterator[click.Command]:
    for module in (run, listing, doctor, calibrate, report, baseline, compare, importing):
        yield module.command
