"""Squeezes logits into (-cap, cap)."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from opbench import BadCase, Case, Implementation, Op, Unsupported, Work, hookimpl


def inputs(case: Case) -> dict[str, Any]:
    return {"x": case.randn(case["rows"], case["cols"], std=case["cap"]), "cap": case["cap"]}


def reference(x: torch.Tensor, cap: float) -> torch.Tensor:
    return cap * torch.tanh(x / cap)


def work(case: Case, inputs: dict[str, Any]) -> Work:
    count = case["rows"] * case["cols"]
    return Work(flops=3 * count, read_bytes=count * case.itemsize, write_bytes=count * case.itemsize)


def resolve(params: dict[str, Any]) -> dict[str, Any]:
    if params["cap"] <= 0:
        raise BadCase("cap must be more than 0")
    return params


def one_buffer(x: torch.Tensor, cap: float) -> torch.Tensor:
    return (x / cap).tanh_().mul_(cap)


def build(case: Case) -> Callable[..., torch.Tensor]:
    if case.mode != "fwd":
        raise Unsupported("it overwrites what the backward pass needs")
    return one_buffer


@hookimpl
def opbench_ops() -> Iterator[Op]:
    yield Op(
        name="softcap",
        params={"rows": 4096, "cols": 4096, "cap": 30.0},
        dtypes=("fp32", "bf16"),
        inputs=inputs,
        reference=reference,
        work=work,
        resolve=resolve,
        differentiable=("x",),
        axis="rows",
        presets={"smoke": {"rows": 37, "cols": 129}, "standard": {"rows": [1024, 4096, 16384]}},
    )


@hookimpl
def opbench_implementations() -> Iterator[Implementation]:
    yield Implementation(op="softcap", backend="one-buffer", build=build)
