"""When two jobs or rows count as the same."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opbench.model.job import Job
    from opbench.model.result import Result


def hashable(value: Any) -> Hashable:
    """A JSON value as a key, in which the order of a mapping does not count."""
    if value is None or isinstance(value, (str, int, float)):
        return value
    if not isinstance(value, (dict, Mapping)):
        return tuple(map(hashable, value))
    try:
        return frozenset(value.items())
    except TypeError:  # Some value is a list or a mapping.
        return frozenset((key, hashable(item)) for key, item in value.items())


def conditions(row: Job | Result, case: Mapping[str, Any] | None = None) -> Hashable:
    """What rows must share for their times to be set side by side. `case` stands in for the row's."""
    settings = row.settings
    measured = (settings.scope, settings.cache, settings.sustain, settings.sealed)
    return (row.op, hashable(row.case if case is None else case), row.mode, row.device, measured)


def identity(row: Job | Result) -> Hashable:
    """What `compare` matches rows by."""
    return (conditions(row), row.backend, row.candidate)


def contest(row: Job | Result) -> Hashable:
    """Equal for the backends that one run holds against each other. Limits on time do not count."""
    settings = row.settings
    counts = (settings.rounds, settings.warmup, settings.repeat, settings.check_only)
    data = (settings.seed, settings.inputs, settings.atol, settings.rtol)
    return (conditions(row), row.label, counts, data)


def job_key(row: Job | Result) -> Hashable:
    """Equal for a job and its row within one run folder."""
    return (contest(row), row.backend, row.candidate)
