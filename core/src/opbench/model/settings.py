"""How a job is run, as opposed to what it computes."""

from typing import Literal, get_args

from attrs import frozen

Mode = Literal["fwd", "bwd", "fwd_bwd"]
Scope = Literal["kernel_only", "device_e2e_no_h2d_d2h", "host_e2e_with_h2d_d2h"]
Cache = Literal["cold", "warm"]

MODES: tuple[Mode, ...] = get_args(Mode)
SCOPES: tuple[Scope, ...] = get_args(Scope)
CACHES: tuple[Cache, ...] = get_args(Cache)

ALWAYS_STORED = ("scope", "cache", "sustain", "sealed", "seed")


@frozen(kw_only=True)
class Settings:
    """The settings of docs/commands.md. The first five are `None` in imported rows that omit them."""

    scope: Scope | None = None
    cache: Cache | None = "cold"
    sustain: float | None = 0
    sealed: bool | None = False
    seed: int | None = 0
    timeout: float = 300
    budget: float | None = None
    rounds: int = 1
    warmup: int | None = None
    repeat: int | None = None
    check_only: bool = False
    atol: float | None = None
    rtol: float | None = None
    inputs: str | None = None
    save: bool = False
    allow_torch: bool = True
    """False makes a sealed job reject work that is handed to torch or a vendor's library."""
    calls: int | None = None
    """How often a model makes this call in one step; reports weigh savings by it."""
    peak_flops: dict[str, float] | None = None
    """TFLOP/s by dtype; the key `*` stands for every dtype."""
    peak_bw: float | None = None
