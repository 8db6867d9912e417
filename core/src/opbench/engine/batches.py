"""Which groups go to a device together: those that share each round's worker, and sealed ones that compile together."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from opbench.model.identity import backend_key, grouped
from opbench.model.job import HELD_OUT, Job

Batch = list[Sequence[Job]]

_MOST_GROUPS = 32
"""More would hold finished work back for longer."""
_MOST_SEALED_GROUPS = 512


def batches_of(groups: Sequence[Sequence[Job]]) -> Iterator[Batch]:
    """The groups in batches, in order. All are for the same devices, and each device gets some of a small sweep."""
    if any(map(_is_held_out, groups)):
        of_ops = grouped(groups, lambda group: group[0].op).values()
        groups = [group for theirs in of_ops for group in sorted(theirs, key=_is_held_out)]
    share = math.ceil(len(groups) / len(groups[0][0].device_ids))
    batch: Batch = []
    for group in groups:
        if batch and (len(batch) >= share or not _may_join(batch, group[0])):
            yield batch
            batch = []
        batch.append(group)
    yield batch


def parts_of(batch: Batch, most_candidates: int) -> list[Batch]:
    """A batch in parts of at most so many candidates, each with all its cases. A baseline goes with its op's first."""
    places: dict[Hashable, int] = {}
    first_of_op: dict[str, int] = {}
    for job in (job for group in batch for job in group):
        first_of_op.setdefault(job.op, len(places))
        if candidate := _candidate(job):
            places.setdefault(candidate, len(places))

    def part_of(job: Job) -> int:
        return places.get(_candidate(job), first_of_op[job.op]) // most_candidates

    parts: dict[int, Batch] = defaultdict(list)
    for group in batch:
        for number, jobs in grouped(group, part_of).items():
            parts[number].append(jobs)
    return [parts[number] for number in sorted(parts)]


def stages_of(part: Batch) -> list[Batch]:
    """What must not overlap: the shown groups, then the held-out ones."""
    return [stage for _, stage in sorted(grouped(part, _is_held_out).items())]


def _candidate(job: Job) -> Hashable:
    """Equal for the jobs that one sealed process of their own runs, and `None` for other jobs."""
    return (job.op, backend_key(job)) if job.settings.sealed and not job.trusted else None


def _is_held_out(group: Sequence[Job]) -> bool:
    return group[0].label == HELD_OUT


def _may_join(batch: Batch, job: Job) -> bool:
    settings, theirs = job.settings, batch[0][0].settings
    if (settings.rounds, settings.sealed) != (theirs.rounds, theirs.sealed):
        return False
    if settings.rounds > 1:
        return len(batch) < _MOST_GROUPS
    return bool(settings.sealed) and len(batch) < _MOST_SEALED_GROUPS
