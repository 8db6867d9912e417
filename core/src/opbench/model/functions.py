"""What is known of a user's plain functions, as plain data: the `args` of their source."""

from typing import Any

from attrs import field, frozen

KERNEL, REFERENCE = "kernel", "torch"
"""The backend names of the function under test, and of the reference."""
INPUTS, AUTOTUNER = "*inputs", "*autotuner"
"""The keys of `FunctionSpec.named` that are no backends."""
FRESH_WEIGHTS = "varied_weights"
"""In a row's `extra`: the arguments that were all 1 or all 0, and so were varied."""


@frozen(kw_only=True)
class FunctionSpec:
    """The op that a kernel and its reference amount to. The fields from `params` on are found by running them."""

    name: str
    rivals: tuple[str, ...] = ()
    limits: dict[str, str] = field(factory=dict)
    code: str
    """What the source's files do not say of its code: the hash of a payload's functions, or else their names."""
    named: dict[str, tuple[int, str]] = field(factory=dict)
    """Without a payload: for each backend and the keys above, the index of its file and its name there."""
    dtype_keys: tuple[str, ...] = ()
    """The parameters that `inputs` gets as torch dtypes."""
    keys: tuple[str, ...] = ()
    """The parameters that `inputs` gets."""
    params: dict[str, Any] = field(factory=dict)
    dtypes: tuple[str, ...] = ()
    axis: str | None = None
    differentiable: tuple[str, ...] = ()
    mutates: tuple[str, ...] = ()
