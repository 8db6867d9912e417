"""Reads torch's profile of a step, and gives each piece of the device's time to the call that launched it."""

import contextlib
import os
import warnings
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from attrs import frozen

from opbench.recording.captured import Call

MARK = "opbench#"
"""Starts the name of a stretch in a profile: one call by its place, or with nothing after it opbench's own work."""

Unowned = Counter[tuple[str, str, bool]]
"""Nanoseconds that no recorded call launched: by name, by the nearest module, and by whether in a backward pass."""


@contextlib.contextmanager
def profiling(*, shapes: bool) -> Iterator[list[Any]]:
    """Profiles a block. The list of events is complete once it has ended."""
    events: list[Any] = []
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Else it prints a line at each start and stop.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="torch.profiler")  # Of schedules, which are not in use.
        profile = torch.profiler.profile(record_shapes=shapes)
        profile.start()
    try:
        yield events
    finally:
        profile.stop()
    assert profile.profiler is not None
    assert profile.profiler.kineto_results is not None
    events += profile.profiler.kineto_results.events()


def with_shapes_of(shaped: list[Any], timed: list[Any]) -> list[Any]:
    """The events of `timed` with the shapes of `shaped`, or `shaped` alone if the two runs made different calls."""
    shaped, timed = sorted(shaped, key=_outside_in), sorted(timed, key=_outside_in)
    if [event.name() for event in shaped] != [event.name() for event in timed]:
        return shaped
    return [_Shaped(event, twin.shapes) for event, twin in zip(timed, shaped, strict=True)]


@frozen
class _Shaped:
    """An event with the shapes of its twin in another profile."""

    event: Any
    shapes: Callable[[], Iterable[Sequence[int]]]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.event, name)


def _outside_in(event: Any) -> tuple[int, int]:
    return event.start_ns(), -event.end_ns()


def shapes_key(shapes: Iterable[Sequence[int]]) -> tuple[tuple[int, ...], ...]:
    """The shapes of a call's tensors as both a profile and the dispatcher can tell them."""
    return tuple(sorted(tuple(shape) for shape in shapes if len(shape)))


class _HostEvent(NamedTuple):
    """An event on the host: the call that it is or lies within, and the last call before it."""

    event: Any
    call: Call | None
    nearest: Call | None
    is_outermost_work: bool


def attribute(events: Sequence[Any], calls: Sequence[Call], device: str, *, marked: bool) -> tuple[float, Unowned]:
    """Adds to each call its `time_us`. Gives how long the device was busy, in µs, and the time that is left over.

    Args:
        events: A profile.
        calls: The calls of the same run if it is `marked`, else those of another run of the same step.
        device: The step's device.
        marked: Whether the profile has a `MARK` around each call.
    """
    host = list(_host_events(events, calls, marked))
    if device == "cpu":
        work = [(entry.event, entry) for entry in host if entry.is_outermost_work]
    else:
        launchers = {entry.event.correlation_id(): entry for entry in host}
        kernels = (event for event in events if not _is_on_host(event) and not event.is_user_annotation())
        nobody = _HostEvent(None, None, None, False)
        work = [(kernel, launchers.get(kernel.linked_correlation_id(), nobody)) for kernel in kernels]
    unowned: Unowned = Counter()
    busy = reached = 0
    nearest = None
    for event, launcher in sorted(work, key=lambda pair: pair[0].start_ns()):
        call, nearest = launcher.call, launcher.nearest or nearest
        if call is _OWN_WORK or (call and not call.device and device == "cpu"):
            continue
        if call:
            call.time_us += event.duration_ns() / 1000
        else:
            place = (nearest.module, nearest.node is not None) if nearest else ("", False)
            unowned[event.name(), *place] += event.duration_ns()
        busy += max(event.end_ns() - max(event.start_ns(), reached), 0)  # Streams may overlap.
        reached = max(reached, event.end_ns())
    return busy / 1000, unowned


_OWN_WORK = Call("", (), "")


def _host_events(events: Sequence[Any], calls: Sequence[Call], marked: bool) -> Iterator[_HostEvent]:
    """Walks each thread's events from the outside in. The outermost one that is a call owns all within it."""
    waiting: dict[object, deque[Call]] = defaultdict(deque)
    for each in () if marked else calls:
        waiting[each.name, each.shapes].append(each)
    operators = (event for event in events if _is_on_host(event) and not event.linked_correlation_id())
    ordered = sorted(operators, key=_outside_in)
    stacks: dict[int, list[tuple[int, Call | None, bool]]] = defaultdict(list)
    nearest = None
    for event, following in zip(ordered, [*ordered[1:], None], strict=False):
        stack, name = stacks[event.start_thread_id()], event.name()
        while stack and stack[-1][0] <= event.start_ns():
            stack.pop()
        _, call, is_within_work = stack[-1] if stack else (0, None, False)
        is_work = not is_within_work and "::" in name and not name.startswith("autograd::")
        if call is None and marked:
            place = name.removeprefix(MARK)
            call, is_work = None if place == name else calls[int(place)] if place else _OWN_WORK, False
        elif call is None and is_work:
            call = _take(waiting, name, shapes_key(event.shapes()))
            is_work = call is not None or following is None or following.start_ns() >= event.end_ns()
        nearest = nearest if call in (None, _OWN_WORK) else call
        stack.append((event.end_ns(), call, is_within_work or is_work))
        yield _HostEvent(event, call, nearest, is_work)


def _take(waiting: dict[object, deque[Call]], name: str, shapes: object) -> Call | None:
    """The next call like this one. Interception turns autograd's in-place additions into plain ones."""
    alike = [queue for spelling in (name, name.removesuffix("_")) if (queue := waiting.get((spelling, shapes)))]
    return alike[0].popleft() if alike else None


def _is_on_host(event: Any) -> bool:
    return bool(event.device_type().name == "CPU")
