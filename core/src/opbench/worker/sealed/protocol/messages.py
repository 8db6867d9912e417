"""The records that the judge and a sealed process exchange. Nothing that the process sends is a verdict."""

from typing import Any, Literal

from attrs import field, frozen

from opbench.authoring.timers import Sample
from opbench.errors import ReasonCode
from opbench.model.settings import Mode, Settings
from opbench.model.source import Source
from opbench.worker.check.bound_call import ArgumentRoles
from opbench.worker.sealed.protocol.tensor_codec import TensorLayout

SealedCallKind = Literal["guarded", "plain", "probed", "traced", "wall", "timed"]
"""A `CallKind`, or a call that is traced at torch's dispatcher, timed by the host's clock, or by the scope's timer."""

MOST_HELD_BYTES = 2**30
"""The device memory that a sealed process may keep between jobs."""


@frozen(kw_only=True)
class BuildRequest:
    """What a sealed process learns of a job: no reference, no seed, and no source but the implementation's own."""

    op: str
    backend: str | None
    """`None` builds nothing, for calls that are idle."""
    candidate: str | None
    config: dict[str, Any]
    source: Source | None
    baseline_sources: tuple[Source, ...] | None
    """Given for the op's own backends, which may need all of the op."""
    params: dict[str, Any]
    mode: Mode
    settings: Settings
    roles: ArgumentRoles
    scratch: str
    """Its working folder."""
    protected: tuple[str, ...]
    """The files and folders that it must not change."""


@frozen(kw_only=True)
class TorchUse:
    """What torch did during a traced call."""

    computed_with: tuple[str, ...] = ()
    copied_with: tuple[str, ...] = ()
    """The copies and fills that made every result, if nothing else wrote to them."""
    floats_to_host: int = 0
    integers_to_host: int = 0


@frozen(kw_only=True)
class CallReport:
    """A sealed process's account of one call."""

    layout: TensorLayout
    sample: Sample | None = None
    host_us: float = 0
    forward_us: float = 0
    """The untimed forward pass before a backward one."""
    peak_memory_bytes: int | None = None
    torch_use: TorchUse | None = None
    recorded: dict[str, Any] = field(factory=dict)


@frozen(kw_only=True)
class FailureReport:
    """A sealed process's account of why it could not do what was asked."""

    status: Literal["unsupported", "rejected", "error", "crash", "oom"]
    reason: str
    reason_code: ReasonCode | None = None
    extra: dict[str, str] = field(factory=dict)


@frozen(kw_only=True)
class ReleaseReport:
    """A sealed process's account of itself after a job."""

    held_bytes: int
    has_read_a_clock: bool
