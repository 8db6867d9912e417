"""From a trace of device activity to one sample for each timed call."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from opbench import OpbenchError, Sample

BEGINS = "opbench_call_begins"
ENDS = "opbench_call_ends"
_LONGEST_NAME = 300


class Activity(NamedTuple):
    """A kernel, memset or copy, with times in nanoseconds."""

    start: int
    end: int
    name: str
    with_host: bool = False


def shorten(name: str) -> str:
    """Names of templated kernels run to kilobytes, and every row stores them."""
    return name[:_LONGEST_NAME]


def split_calls(trace: Iterable[Activity], count: int) -> list[list[Activity]]:
    """What lies between each pair of markers. Position decides, never a name, a thread or a stream."""
    ordered = sorted(trace)
    markers = [each for each in ordered if each.name in (BEGINS, ENDS)]
    if [marker.name for marker in markers] != [BEGINS, ENDS] * count:
        raise OpbenchError(f"the trace has {len(markers)} markers for {count} calls; is another profiler active?")
    edges = [marker.start for marker in markers]
    calls: list[list[Activity]] = [[] for _ in range(count)]
    for activity in ordered:
        if not 0 < activity.start <= activity.end:
            raise OpbenchError(f"the trace has no time for {activity.name}, so it cannot be trusted")
        passed = bisect_right(edges, activity.start)
        if passed % 2 and activity.name not in (BEGINS, ENDS):
            calls[passed // 2].append(activity)
    return calls


def to_sample(call: Sequence[Activity], *, with_gaps: bool) -> Sample:
    """Overlapping work counts once. Copies to and from the host are noted and not counted."""
    own = [each for each in call if not each.with_host]
    busy = reached = 0
    for activity in own:
        busy += max(activity.end - max(activity.start, reached), 0)
        reached = max(reached, activity.end)
    nanoseconds = reached - own[0].start if with_gaps and own else busy
    return Sample(nanoseconds / 1000, tuple(each.name for each in own), synchronizing=len(own) < len(call))
