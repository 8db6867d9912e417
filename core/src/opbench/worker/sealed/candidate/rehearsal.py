"""Has a spare process load the kernels that checking a call takes, since a device loads each at its first use."""

from typing import Any

import torch

from opbench.authoring.platform import Platform
from opbench.worker.check.bound_call import ArgumentRoles, BoundCall
from opbench.worker.hazards.conditions import Condition
from opbench.worker.job.untimed_calls import UntimedCalls

_SHAPE = (256, 256)


def rehearse(platform: Platform) -> None:
    """Checks a function of our own, before the process is given any other."""

    def bind(arguments: dict[str, Any], **options: Any) -> BoundCall:
        roles = ArgumentRoles((), (), (), ())
        return BoundCall(roles, "fwd", lambda x: x.T.contiguous(), arguments, lambda _, output: output, **options)

    conditions = [Condition("held_result"), Condition("repeated", {"count": 1})]
    conditions += [Condition("side_stream")] if platform.has_streams else []
    for dtype in (torch.float32, torch.float16):
        calls, inputs = UntimedCalls(platform), {"x": torch.ones(_SHAPE, dtype=dtype, device=platform.torch_device)}
        calls.guarded(bind, inputs)
        for condition in conditions:
            calls.under(condition, bind, inputs)
    platform.release_memory()
