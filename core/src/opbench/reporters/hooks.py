"""Registers the built-in reporters."""

from collections.abc import Iterator

from opbench.hookspecs import hookimpl
from opbench.model.extensions import Reporter
from opbench.reporters.flat import write_json


@hookimpl
def opbench_reporters() -> Iterator[Reporter]:
    yield Reporter(name="json", write=write_json)
