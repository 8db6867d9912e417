"""What a recording holds: every call, the stretches of calls that are named ops, and their cases."""

from collections import Counter, defaultdict
from typing import Any, NamedTuple

from attrs import define, field

from opbench.model.step import Account


@define(eq=False)
class CapturedCase:
    """One case of an op, and how often the model ran each of its passes."""

    op: str
    case: dict[str, Any]
    inputs: dict[str, Any] | None = field(repr=False)
    """Those of the first call, on the host, if they are to be saved."""
    strides: str = ""
    """The setting `strides` for the first call."""
    calls: Counter[str] = field(factory=Counter)
    time_us: float = 0
    """The device's time for all those calls, in the model."""


class Span(NamedTuple):
    """A stretch of a forward pass: the places of its calls, and the numbers of the autograd nodes that it made."""

    calls: range
    nodes: range


@define(eq=False)
class Region:
    """The calls, forward and backward, that make up one call of a named op."""

    case: CapturedCase
    module: str
    strides: str
    differentiable: bool
    shapes: str
    site: Any = None
    """What the finder that claimed it wants to remember."""
    calls: list["Call"] = field(factory=list, repr=False)
    backward_passes: int = 0
    time_us: float = 0


@define(eq=False)
class Call:
    """One call that reached torch's dispatcher."""

    name: str
    shapes: tuple[tuple[int, ...], ...]
    module: str
    device: str | None = None
    """Where it works; `None` for a view or an allocation."""
    node: int | None = None
    """In a backward pass, the number of the autograd node that made it."""
    case: CapturedCase | None = None
    region: Region | None = None
    time_us: float = 0


@define
class Capture:
    """What a model called. It is filled when the recording ends.

    Args:
        cases: The calls that matched a named op, with how often each was made.
        unmatched: The other calls: by function, then by the dtypes and shapes of their tensors.
        replays: Those other calls and their backward passes, as cases of the operators that they reached.
        regions: Each call of a named op, with its module and its time.
        account: Where the device's time went, if that could be recorded.
    """

    cases: list[CapturedCase] = field(factory=list)
    unmatched: dict[str, Counter[str]] = field(factory=lambda: defaultdict(Counter))
    replays: list[CapturedCase] = field(factory=list, repr=False)
    regions: list[Region] = field(factory=list, repr=False)
    account: Account | None = field(default=None, repr=False)
