"""The hazards that the core tries on every op, by name. `opbench.worker.hazards.table` says how each is made."""

from typing import Any, NamedTuple

from attrs import define, field, frozen

from opbench.errors import ReasonCode
from opbench.model.result import Check, Status


class Hazard(NamedTuple):
    """A condition that real programs create. `description` completes "the result is wrong …"."""

    kind: str
    description: str


HAZARDS = {
    "smaller": Hazard("size", "on a small case"),
    "transposed": Hazard("layout", "on transposed inputs"),
    "gapped": Hazard("layout", "on inputs with gaps between their rows or elements"),
    "broadcast": Hazard("layout", "on an input whose rows are one row, broadcast"),
    "gradient_layout": Hazard("layout", "on an incoming gradient that is transposed, gapped or broadcast"),
    "misaligned": Hazard("address", "on inputs that start one element off alignment"),
    "far_offsets": Hazard("address", "on a view whose offsets pass 2^31"),
    "huge": Hazard("address", "on tensors of more than 2^31 elements"),
    "large_offset": Hazard("values", "on values with a large common offset"),
    "outliers": Hazard("values", "on outliers near the root of the dtype's maximum"),
    "very_negative": Hazard("values", "on values that are all very negative"),
    "negative_infinity": Hazard("values", "on runs of -inf"),
    "nan": Hazard("values", "on a NaN among the inputs"),
    "zero_row": Hazard("values", "on a row of zeros"),
    "incoming_gradient": Hazard("ownership", "when the caller still needs the incoming gradient"),
    "saved_tensors": Hazard("ownership", "in a second backward pass through the same graph"),
    "held_result": Hazard("ownership", "when a result is held across the next call"),
    "refilled": Hazard("ownership", "when the same tensors are refilled with other values"),
    "repeated": Hazard("ownership", "in one of many calls on the same inputs"),
    "side_stream": Hazard("stream", "on a side stream whose inputs arrive late"),
    "graph": Hazard("stream", "when it is captured in a graph and replayed"),
    "empty": Hazard("size", "on an empty case"),
    "one_row": Hazard("size", "on a single row"),
    "ragged": Hazard("size", "on sizes that are no multiple of a tile"),
    "neighbours": Hazard("size", "on one of a series of cases that differ in one parameter"),
    "long": Hazard("size", "on a thin case with one long size"),
}
OF_THE_BACKWARD_PASS = ("gradient_layout", "incoming_gradient", "saved_tensors")

HOST_TRUTH = "host_truth"
"""Tried like a hazard, but always: a small case against a truth that owes nothing to the device's own kernels."""


@frozen(kw_only=True)
class HazardFailure:
    """The fields of the rows that a hazard fails."""

    status: Status
    reason: str
    reason_code: ReasonCode | None = None
    hazard: str | None = None
    check: Check | None = None
    flags: tuple[str, ...] = ()
    extra: dict[str, Any] = field(factory=dict)


@define
class HazardOutcome:
    """What the hazards showed of one backend: the first failure that binds, and its limits by hazard."""

    case: dict[str, Any] = field(factory=dict)
    """That of the job for which they were tried. A reason names only what a trial changed of it."""
    failure: HazardFailure | None = None
    raised: bool = False
    """True if a call raised anything but `Unsupported`, which may have another cause than its inputs."""
    limits: dict[str, str] = field(factory=dict)
