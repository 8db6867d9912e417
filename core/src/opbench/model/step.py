"""One step of a model: where its time went, and what changing its kernels was measured to gain."""

from typing import Any

from attrs import frozen

from opbench.model.result import FORMAT
from opbench.model.settings import Mode

_HOST_BOUND_IDLE_SHARE = 0.2


@frozen(kw_only=True)
class Share:
    """The device's time in a step for one op in one pass of one module.

    Args:
        op: A named op, an ATen operator, or a kernel that was launched directly.
        module: The module's path in the model; empty outside any.
        mode: `fwd` or `bwd`.
        time_us: The time of all its kernels.
        has_case: Whether a case replays it.
    """

    op: str
    module: str
    mode: Mode
    time_us: float
    has_case: bool


@frozen(kw_only=True)
class Account:
    """Where the time of a step went, by the device's own record.

    Args:
        device: The id of the device.
        busy_us: How long the device was working.
        clock_us: The step by the clock; `None` if it only ran while its calls were intercepted.
        shares: The parts of the device's time, the largest first.
    """

    device: str
    busy_us: float
    clock_us: float | None = None
    shares: tuple[Share, ...] = ()

    @property
    def coverage(self) -> float:
        """The share of the device's time that has a case, from 0 to 1."""
        whole = sum(share.time_us for share in self.shares)
        return sum(share.time_us for share in self.shares if share.has_case) / (whole or 1)

    @property
    def idle_share(self) -> float | None:
        """The share of the step in which the device waited for the host."""
        return max(1 - self.busy_us / self.clock_us, 0) if self.clock_us else None

    @property
    def host_bound(self) -> bool | None:
        """Whether the device waits for a fifth of the step or more, so that faster kernels alone gain little."""
        return None if self.idle_share is None else self.idle_share >= _HOST_BOUND_IDLE_SHARE


@frozen(kw_only=True)
class Swap:
    """A backend in place of a model's own code.

    Args:
        op: The op, or the class of a compiled module.
        backend: The backend.
        case: The op's parameters in the step.
        mode: `fwd`, or `fwd_bwd` where gradients are needed.
        modules: The paths of the modules.
        saved_us: What this swap alone took off the step by the clock, if that was measured.
        reason: Why it was left out; `None` if it is in use.
    """

    op: str
    backend: str
    case: dict[str, Any]
    mode: Mode
    modules: tuple[str, ...]
    saved_us: float | None = None
    reason: str | None = None

    @property
    def keeps_memory(self) -> bool:
        """Whether it is no kernel, but has a CPU keep what it frees."""
        return (self.op, self.backend) == ("memory", "reuse")


@frozen(kw_only=True)
class ModelStep:
    """A model's step with its own code and with the chosen swaps, timed in turns. It is stored as `step.json`.

    Args:
        format: The version of the stored form.
        model: The name of the model's class.
        account: Where the time went before.
        before_ms: The median step by the clock. On a CPU it has the page faults of the process that measured it.
        after_ms: The same with `swaps`. Without any, it is `before_ms`.
        peak_bytes_before: The most memory that a step added, where the device tells.
        peak_bytes_after: The same with `swaps`.
        swaps: Those in use.
        left_out: Those that were wrong, or that the clock did not show to help.
    """

    format: int = FORMAT
    model: str
    account: Account
    before_ms: float
    after_ms: float
    peak_bytes_before: int | None = None
    peak_bytes_after: int | None = None
    swaps: tuple[Swap, ...] = ()
    left_out: tuple[Swap, ...] = ()

    @property
    def coverage(self) -> float:
        """The share of the device's time that has a case, from 0 to 1."""
        return self.account.coverage

    @property
    def speedup(self) -> float:
        """The step before over the step after."""
        return self.before_ms / self.after_ms

    @property
    def least_speedup(self) -> float:
        """`speedup` in a process that had no page faults to be spared. Chance in its heap decides how many it has."""
        spared_us = sum(swap.saved_us or 0 for swap in self.swaps if swap.keeps_memory)
        return (self.before_ms - spared_us / 1000) / self.after_ms
