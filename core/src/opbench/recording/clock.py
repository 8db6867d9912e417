"""Times a model's whole step by the clock, in several variants that take turns."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch

from opbench.authoring.platform import Platform
from opbench.files.locks import device_lock
from opbench.model.result import Timing
from opbench.model.settings import Settings
from opbench.sweep.devices import choose_devices
from opbench.worker.catalogue import device_catalogue
from opbench.worker.devices import discovery, heap
from opbench.worker.devices.cpu import Cpu
from opbench.worker.timing.sampler import Series, sample_together

Variant = Callable[[], AbstractContextManager[object]]
"""Gives the context in which the step is one of its variants."""


def platform_of(device: torch.device) -> Platform:
    """The platform of a device that this process has tensors on.

    A CPU then keeps freed memory, so that a step is timed and later run with the allocator in the same state.
    """
    chosen = choose_devices(device_catalogue(), [str(device)])[0][0]
    platform = discovery.activate(chosen.platform, chosen.id)
    if isinstance(platform, Cpu):
        heap.keep_memory()
    return platform


def time_steps(
    step: Callable[[], object], variants: Sequence[Variant], platform: Platform, *, budget: float, lead_in: bool = False
) -> list[Timing]:
    """The step's time in each variant, from an idle device to an idle device.

    Args:
        step: Runs one step.
        variants: The variants.
        platform: Where it runs.
        budget: The seconds after which a variant's sampling may stop.
        lead_in: True to run an untimed step before each timed one, which then finds the device as a loop leaves it.
    """
    settings = Settings(scope="host_e2e_with_h2d_d2h", cache="warm", warmup=2, budget=budget)
    # The user's loop gives the device no rest either.
    rivals = [Series(platform, settings, step, step if lead_in else None, each, rests=False) for each in variants]
    with device_lock(platform.device):
        sample_together(rivals, settings)
    return [timing for series in rivals if (timing := series.timing())]
