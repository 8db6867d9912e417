"""The calls that every timer is given."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from opbench_cuda.driver import Driver

SPIN_LENGTHS_US = (2, 10, 100, 1000)


class Workload(NamedTuple):
    name: str
    call: Callable
    nominal_us: float | None = None


def spin(microseconds):
    torch.cuda.synchronize()
    return Driver().kernel("opbench_spin", round(1000 * microseconds))


def behind_python(call, microseconds=200):
    def slow():
        end = time.perf_counter() + microseconds / 1e6
        while time.perf_counter() < end:
            pass
        call()

    return slow


def on_side_stream(call):
    stream = torch.cuda.Stream()

    def unjoined():
        with torch.cuda.stream(stream):
            call()

    return unjoined


def workloads():
    torch.manual_seed(0)
    small = torch.randn(1024, device="cuda")
    rows, square = (torch.randn(size, 4096, device="cuda", dtype=torch.bfloat16) for size in (2048, 4096))
    weight, half, target = rows[0].clone(), square[:2048, :2048].contiguous(), torch.empty_like(square)
    variants = {"": lambda call: call, " behind Python": behind_python, " on a side stream": on_side_stream}
    spins = [
        Workload(f"spin {length}{suffix}", wrap(spin(length)), length)
        for suffix, wrap in variants.items()
        for length in SPIN_LENGTHS_US
    ]
    return [
        *spins,
        Workload("add, 1k floats", lambda: small + small),
        Workload("RMSNorm 2048×4096", lambda: torch.nn.functional.rms_norm(rows, (4096,), weight)),
        Workload("copy 32 MiB", lambda: target.copy_(square)),
        Workload("product 2048³", lambda: half @ half),
        Workload("product 4096³", lambda: square @ square),
    ]
