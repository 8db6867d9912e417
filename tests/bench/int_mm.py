"""`torch._int_mm` alone, on the operands of matmul's W8A8 tier. It applies no scales, so it is an op of its own.

opbench run matmul int_mm --plugin tests/bench/int_mm.py --set quant=W8A8 --set M=4096 --set K=4096 --set N=4096
"""

import torch

from opbench import Case, Implementation, Op, Work, hookimpl
from opbench.sdk import registry


def inputs(case):
    matmul = registry().op("matmul")
    tier = Case({**matmul.params, **case, "dtype": "bf16", "quant_algo": "W8A8"}, device=case.device, seed=case.seed)
    operands = matmul.inputs(tier)
    return {name: operands[name] for name in ("x", "weight")}


@hookimpl
def opbench_ops():
    yield Op(
        name="int_mm",
        params={"M": 4096, "K": 4096, "N": 4096},
        dtypes="int8",
        inputs=inputs,
        reference=lambda x, weight: (x.double() @ weight.double()).int(),
        work=lambda case, _: Work(flops=2 * case["M"] * case["K"] * case["N"]),
        input_sets="plain",
    )


@hookimpl
def opbench_implementations():
    yield Implementation(op="int_mm", backend="torch", build=lambda _: lambda x, weight: torch._int_mm(x, weight))
