"""Registers the local executor."""

from collections.abc import Iterator

from opbench.hookspecs import hookimpl
from opbench.model.extensions import Executor
from opbench.runner.local import run_locally


@hookimpl
def opbench_executors() -> Iterator[Executor]:
    yield Executor(name="local", run=run_locally)
