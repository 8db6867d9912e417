"""Tries `torch.compile` on a model: whole if there is time for that, and else on its repeated blocks."""

import time
from collections.abc import Callable, Iterable

from torch import nn

from opbench.sdk import Account, log, run_step
from opbench_models.choices import CompiledBlocks
from opbench_models.patterns.compiled import repeated_blocks, signatures_of
from opbench_models.patterns.settings import is_replaced
from opbench_models.proof import Proof, Trial

_MOST_CLASSES = 2
_LEAST_SHARE = 0.1
_LEAST_SECONDS, _SECONDS_A_MODULE = 35, 0.25
"""About what compiling one pass takes."""


def compiled_trials(
    model: nn.Module, step: Callable[[], object], account: Account, proof: Proof, deadline: float
) -> list[Trial]:
    """The compiled code that gains. None is begun that is unlikely to be ready by the deadline, a monotonic time."""
    with signatures_of(model) as own, repeated_blocks(model) as blocks:
        run_step(step)
    differentiated = any(share.mode == "bwd" for share in account.shares)

    def tried(name: str, calls: dict[str, set[str]]) -> list[Trial]:
        modules = len([*model.get_submodule(min(calls)).modules()])
        if time.monotonic() + max(_LEAST_SECONDS, _SECONDS_A_MODULE * modules * (1 + differentiated)) > deadline:
            log.warning("no time was left to try torch.compile on {name}; ask for `compile`", name=name)
            return []
        signatures = {path: tuple(sorted(each)) for path, each in calls.items()}
        return proof.best_of_each([[CompiledBlocks(name=name, signatures=signatures, differentiated=differentiated)]])

    if own and None not in own and not is_replaced(model) and (whole := tried(type(model).__name__, {"": own})):
        return whole
    times = {name: _time_us(account, paths) for name, paths in blocks.items()}
    longest = sorted(times, key=lambda name: -times[name])[:_MOST_CLASSES]
    worthwhile = (name for name in longest if times[name] >= _LEAST_SHARE * account.busy_us)
    return [trial for name in worthwhile for trial in tried(name, blocks[name])]


def _time_us(account: Account, paths: Iterable[str]) -> float:
    within = tuple(f"{path}." for path in paths)
    return sum(share.time_us for share in account.shares if f"{share.module}.".startswith(within))
