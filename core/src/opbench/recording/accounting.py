"""From a recording's calls to its cases and its account."""

from collections import Counter
from collections.abc import Sequence

from opbench.model.settings import Mode
from opbench.model.step import Account, Share
from opbench.recording.captured import Call, Capture, CapturedCase
from opbench.recording.device_record import Unowned


def device_of(calls: Sequence[Call]) -> str | None:
    """The accelerator that most calls work on, or else the CPU; `None` if no call does any work."""
    places = Counter(call.device for call in calls if call.device)
    return max(places, key=lambda place: (place != "cpu", places[place]), default=None)


def count_cases(capture: Capture, calls: Sequence[Call]) -> None:
    """Fills in the capture's regions and cases. A call within a named op counts for that op alone."""
    device, replayed = device_of(calls), dict[CapturedCase, None]()
    for call in calls:
        if call.region:
            call.region.calls.append(call)
            call.region.time_us += call.time_us
        elif call.case and call.device == device:
            call.case.calls["fwd"] += 1
            call.case.time_us += call.time_us
            replayed[call.case] = None
    capture.regions = list(dict.fromkeys(call.region for call in calls if call.region and call.node is None))
    for region in capture.regions:
        region.case.calls["fwd"] += 1
        region.case.time_us += region.time_us
        if region.backward_passes and region.differentiable:
            region.case.calls["bwd"] += region.backward_passes
        elif region.backward_passes:
            capture.unmatched[f"the backward pass of {region.case.op}"][region.shapes] += region.backward_passes
    capture.cases = list(dict.fromkeys(region.case for region in capture.regions))
    capture.replays = list(replayed)


def account_of(calls: Sequence[Call], device: str, busy_us: float, unowned: Unowned) -> Account:
    """The account of calls that have their times."""
    times: Counter[tuple[str, str, bool, bool]] = Counter({(*key, False): time for key, time in unowned.items()})
    for call in calls:
        name = call.region.case.op if call.region else call.name
        times[name, call.module, call.node is not None, bool(call.region or call.case)] += round(1000 * call.time_us)
    modes: tuple[Mode, Mode] = ("fwd", "bwd")
    shares = (
        Share(op=name, module=module, mode=modes[is_backward], time_us=time / 1000, has_case=has_case)
        for (name, module, is_backward, has_case), time in times.most_common()
        if time
    )
    return Account(device=device, busy_us=busy_us, shares=tuple(shares))
