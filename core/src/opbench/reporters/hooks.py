"""Registers the built-in reporters."""

from collections.abc import Iterator

from opbench.hookspecs import hookimpl
from opbench.model.extensions import Reporter
from opbench.reporters.flat import write_json
from opbench.reporters.markdown import write_markdown
from opbench.reporters.spreadsheet import write_csv


@hookimpl
def opbench_reporters() -> Iterator[Reporter]:
    yield Reporter(name="csv", write=write_csv)
    yield Reporter(name="md", write=write_markdown)
    yield Reporter(name="json", write=write_json)
