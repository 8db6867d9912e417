"""From the paths that a user names to the runs in them."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from attrs import evolve

from opbench.analysis.filters import row_filter
from opbench.api.planning import PathLike
from opbench.errors import BadInput
from opbench.model.run import Run
from opbench.store.baselines import load_runs_or_baseline


def home_path(path: PathLike) -> Path:
    """With `~` expanded. That of an unknown user stays, where `Path.expanduser` would raise."""
    return Path(os.path.expanduser(path))


def each_path(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    return [home_path(each) for each in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


def runs_in(paths: PathLike | Iterable[PathLike]) -> list[Run]:
    """The runs of folders and baseline files, each once however often the paths reach it."""
    runs: list[Run] = []
    seen: set[Path] = set()
    for path in each_path(paths):
        fresh = [run for run in load_runs_or_baseline(path) if run.path.resolve() not in seen]
        seen.update(run.path.resolve() for run in fresh)
        runs += fresh
    if not runs:
        raise BadInput("name at least one run folder")
    return runs


def filtered(runs: Sequence[Run], only: Sequence[str]) -> list[Run]:
    wanted = row_filter(only, [row for run in runs for row in run.results])
    return [evolve(run, results=tuple(filter(wanted, run.results))) for run in runs]
