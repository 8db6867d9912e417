"""Tries `torch.compile` on a model: whole if it needs no gradients and there is time, else on its repeated blocks.

A compiled function hides the paths between its outputs from autograd, so a hook on a model's logits would be skipped.
"""

import time
from collections.abc import Callable, Iterable

from attrs import evolve
from torch import nn

from opbench.sdk import Account, run_step
from opbench_models.choices import CompiledBlocks
from opbench_models.patterns.compiled import repeated_blocks, signatures_of
from opbench_models.patterns.settings import is_replaced
from opbench_models.proof import Proof, Trial

_MOST_CLASSES = 2
_LEAST_SHARE = 0.1
_LEAST_SECONDS, _SECONDS_A_MODULE = 35, 0.25
"""About what compiling takes: at least, and for each module within."""


def compiled_trials(
    model: nn.Module, step: Callable[[], object], account: Account, proof: Proof, deadline: float
) -> list[Trial]:
    """The compiled code that gains. None is begun that is unlikely to be ready by the deadline, a monotonic time."""
    with signatures_of(model, allows_gradients=False) as own, repeated_blocks(model) as blocks:
        run_step(step)
    differentiated = any(share.mode == "bwd" for share in account.shares)

    def tried(name: str, calls: dict[str, set[str]]) -> list[Trial]:
        signatures = {path: tuple(sorted(each)) for path, each in calls.items()}
        choice = CompiledBlocks(name=name, signatures=signatures, differentiated=differentiated and "" not in calls)
        modules = max(len([*model.get_submodule(path).modules()]) for path in calls)
        if time.monotonic() + max(_LEAST_SECONDS, _SECONDS_A_MODULE * modules) > deadline:
            proof.left_out.append(evolve(choice.swap, reason="no time was left to compile it; ask for `compile`"))
            return []
        return proof.best_of_each([[choice]])

    if own and None not in own and not is_replaced(model) and (whole := tried(type(model).__name__, {"": own})):
        return whole
    times = {name: _time_us(account, paths) for name, paths in blocks.items()}
    longest = sorted(times, key=lambda name: -times[name])[:_MOST_CLASSES]
    worthwhile = (name for name in longest if times[name] >= _LEAST_SHARE * account.busy_us)
    return [trial for name in worthwhile for trial in tried(name, blocks[name])]


def _time_us(account: Account, paths: Iterable[str]) -> float:
    within = tuple(f"{path}." for path in paths)
    return sum(share.time_us for share in account.shares if f"{share.module}.".startswith(within))
