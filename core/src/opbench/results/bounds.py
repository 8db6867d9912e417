"""What limits a timed row: its launches, the memory, the arithmetic, or none of them."""

from typing import Literal, NamedTuple

from opbench.model.result import Result, Timing

_LAUNCH_US = 5
"""An empty kernel reads about 1 µs with tracing and 5 µs with events, so one this short is mostly its launch."""
_CALL_ON_A_CPU_US = 20
_NEAR_PEAK = 0.75
_SUBSTANTIAL = 0.5
_SLIGHT = 0.1


class Bound(NamedTuple):
    """What limits a kernel, the figures that show it, and what to try."""

    kind: Literal["memory", "compute", "launch", "neither"]
    evidence: str
    advice: str

    @property
    def verdict(self) -> str:
        return "neither memory nor compute limits it" if self.kind == "neither" else f"{self.kind}-bound"

    def __str__(self) -> str:
        return f"{self.verdict}: {self.evidence}; {self.advice}"


def bound_of(row: Result) -> Bound | None:
    """What limits a row, from its metrics. `None` without a time, or without its share of the memory's peak."""
    if not (row.timing and row.time_us and "mbu" in row.metrics):
        return None
    memory, compute = row.metrics["mbu"], row.metrics.get("mfu", 0)
    launches = sum(row.timing.kernels.values()) if row.timing.kernels else 1
    moving = f"{row.metrics['gbps']:,.1f} GB/s, {_share(memory)}"
    shortest = _LAUNCH_US if row.platform != "cpu" else _CALL_ON_A_CPU_US
    if max(memory, compute) < _SUBSTANTIAL and row.time_us < shortest * launches:
        evidence = f"{row.time_us / launches:.1f} µs a launch is mostly fixed cost ({moving})"
        return Bound("launch", evidence, "try larger sizes, or fuse it with a neighbour")
    computing = f"{row.metrics['tflops']:,.2f} TFLOP/s, {_share(compute)}" if compute else "no FLOPs were counted"
    advice = "little is left to gain" if max(memory, compute) >= _NEAR_PEAK else _likely_cause(row.timing)
    if max(memory, compute) < _SLIGHT:
        evidence = f"both are nearly idle ({moving}; {computing}), so other instructions or latency take the time"
        return Bound("neither", evidence, advice)
    if compute > memory:
        return Bound("compute", computing, advice)
    return Bound("memory", moving, advice)


def _share(share: float) -> str:
    return f"{share:.0%} of the peak" if share < 1 else "at or above the peak"


def _likely_cause(timing: Timing) -> str:
    """The first thing to try for a row that is far from both peaks."""
    longest = max(timing.launches, key=lambda launch: launch.duration_us, default=None)
    if longest is None:
        return "there is room to gain"
    if longest.duration_us < _SUBSTANTIAL * sum(launch.duration_us for launch in timing.launches):
        return "its time is spread over several kernels, so fusing them saves trips to memory"
    if longest.core_share is not None and longest.core_share < _SUBSTANTIAL:
        return f"its longest kernel has blocks for only {longest.core_share:.0%} of the cores, so use more blocks"
    if longest.local_bytes:
        return f"its longest kernel keeps {longest.local_bytes:,} bytes a thread in local memory, so try smaller tiles"
    return "there is room to gain, and --profile shows where"
