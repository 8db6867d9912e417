"""The ops that only xpu-perf's workloads need."""

import pytest
import torch

import opbench
from support.datasets import inputs_of, op_named, verdict

NAMES = [
    *(f"aten::{name}" for name in ("exp", "log", "sqrt", "max", "min", "topk", "index_add_")),
    *(f"xpu_perf::moe_{name}" for name in ("gather", "scatter_dynamic_quant", "quant_group_gemm_combine")),
    *("xpu_perf::store_kv_cache", "xpu_perf::sparse_block_estimate"),
]


def test_torch_passes_every_small_case():
    keys = {"check_only": True, "hazards": False}
    rows = opbench.run(dataset="xpu_perf", preset=["smoke", "odd"], device="cpu", keys=keys)
    assert {row.op for row in rows} == {*NAMES, "xpu_perf::quant_attention"}
    assert [(row.op, row.case, row.reason) for row in rows if not row.correct] == []


@pytest.mark.parametrize("name", NAMES)
def test_one_wrong_value_fails(name):
    def wrong(**inputs):
        result = op_named(name).reference(**inputs)
        first = inputs["k_cache"] if result is None else result if torch.is_tensor(result) else result[0]
        first.view(-1)[0] = -100 if first.view(-1)[0] > 0 else 100
        return result

    assert not verdict(name, wrong).passed


def test_the_largest_values_may_come_in_any_order_but_only_once():
    def reversed_order(self, k, **_):
        return tuple(part.flip(-1) for part in self.topk(k))

    def repeated(self, k, **_):
        return tuple(part.repeat(1, k) for part in self.topk(1))

    assert verdict("aten::topk", reversed_order).passed
    assert not verdict("aten::topk", repeated).passed


def test_new_tokens_are_stored_after_those_in_the_cache():
    inputs = inputs_of("xpu_perf::store_kv_cache")
    op_named("xpu_perf::store_kv_cache").reference(**inputs)
    last_block = inputs["block_table"][1, 20 // 8]
    assert torch.equal(inputs["k_cache"][last_block, :, 20 % 8], inputs["qkv"][1, -1, 4:6])
    assert torch.equal(inputs["v_cache"][last_block, :, 20 % 8], inputs["qkv"][1, -1, 6:])
