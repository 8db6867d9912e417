import pytest
import torch

import opbench
from opbench import Case
from opbench.sdk import relative_distance
from opbench_ops_matmul import grouped, products
from opbench_ops_matmul.tiers import Operand
from support.running import run_here

TIERS = grouped.OP.choices["quant_algo"]
OPTIONAL_TIERS = ("W8A8_FP8", "W4A8", "W4A4_MXFP4")
SHAPE = {"num_tokens": 50, "hidden_size": 96, "moe_inter": 40, "experts": 6, "top_k": 2}


def case_of(seed=0, **params):
    return Case({**grouped.OP.params, **SHAPE, "dtype": "bf16", **params}, seed=seed)


def group_sizes(case):
    return grouped.OP.inputs(case)["offsets"].diff(prepend=torch.zeros(1, dtype=torch.int32))


def test_the_torch_backend_is_right_on_odd_shapes():
    keys = {"quant": [tier for tier in TIERS if tier not in OPTIONAL_TIERS], "check_only": True}
    rows = opbench.run("gmm", preset="odd", backend="torch", device="cpu", keys=keys)
    assert [(row.case, row.reason) for row in rows if not row.correct] == []
    assert {row.resolved_backend for row in rows} == {
        "torch (loop over experts)",
        "torch (mxfp8 emulated)",
        "torch (fp8 emulated)",
    }


@pytest.mark.parametrize("tier", OPTIONAL_TIERS)
@pytest.mark.parametrize("odd", [{"num_tokens": 0}, {"hidden_size": 0}, {"moe_inter": 0}, {"hidden_size": 33}])
def test_an_optional_tier_is_a_feature_that_torch_has(tier, odd):
    case = {**SHAPE, **odd, "quant_algo": tier}
    assert [name for name, is_needed in grouped.OP.features.items() if is_needed(case_of(**case))] == [tier]
    assert run_here("grouped_matmul", {"torch": None}, case=case, check_only=True)["torch"].correct


def test_the_truth_multiplies_each_row_by_its_own_expert():
    case = case_of(routing="skewed", experts=40)
    inputs = grouped.OP.inputs(case)
    weights = inputs["weight"].double().repeat_interleave(group_sizes(case_of(routing="skewed", experts=40)), 0)
    torch.testing.assert_close(grouped.OP.truth(case, inputs).values, (inputs["x"].double()[:, None] @ weights)[:, 0])


@pytest.mark.parametrize("routing", ["uniform", "skewed"])
def test_a_token_goes_to_different_experts(routing):
    assert group_sizes(case_of(routing=routing, top_k=6)).tolist() == [50] * 6


def test_routing_is_seeded_and_as_named():
    def sizes(routing, seed=0):
        return group_sizes(case_of(seed, routing=routing, num_tokens=4000, experts=32, hidden_size=1, moe_inter=1))

    uniform, skewed = sizes("uniform"), sizes("skewed")
    assert uniform.sum() == skewed.sum() == 8000
    assert uniform.max() < 1.5 * uniform.min()
    assert skewed.max() > 15 * skewed.min()
    assert torch.equal(skewed, sizes("skewed"))
    assert not torch.equal(skewed, sizes("skewed", seed=1))


@pytest.mark.parametrize(
    ("tier", "row_bytes", "column_bytes"),
    [
        ("NO_QUANT", 192, 192),
        ("W8A8_DYNAMIC", 192, 100),
        ("W8A8_MXFP8", 99, 99),
        ("W8A8_FP8", 100, 100),
        ("W4A8", 100, 52),
        ("W4A4_MXFP4", 51, 51),
    ],
)
def test_only_the_weights_of_experts_with_a_row_count(tier, row_bytes, column_bytes):
    case = case_of(num_tokens=1, experts=30, top_k=3, quant_algo=tier)
    work = grouped.OP.work(case, grouped.OP.inputs(case))
    assert (work.flops, work.write_bytes) == (2 * 3 * 96 * 40, 3 * 40 * 2)
    assert work.read_bytes == 3 * row_bytes + 3 * 40 * column_bytes + 30 * 4
    assert (case.recorded["active_experts"], case.recorded["largest_group"]) == (3, 1)


@pytest.mark.parametrize("tier", TIERS[1:])
def test_quant_error_is_the_distance_from_the_unquantised_product(tier):
    quantized = case_of(quant_algo=tier)
    truths = [grouped.OP.truth(case, grouped.OP.inputs(case)).values for case in (quantized, case_of())]
    assert quantized.recorded["quant_error"] == pytest.approx(relative_distance(*truths), rel=1e-3)


def test_the_dynamic_tier_gets_unquantised_activations():
    inputs = grouped.OP.inputs(case_of(quant_algo="W8A8_DYNAMIC"))
    assert (inputs["x"].dtype, inputs["weight"].dtype, "x_scale" in inputs) == (torch.bfloat16, torch.int8, False)


def test_int4_weights_are_signed_and_the_first_of_a_pair_is_in_the_low_bits():
    rows = torch.tensor([[-14.0, 2.2, 5.8]])
    operand = Operand.in_int4(rows)
    assert operand.values.tolist() == [[0x19, 0x03]]
    torch.testing.assert_close(operand.dequantized(torch.float32, 3), torch.tensor([[-14.0, 2, 6]]))


def one_row_early(offsets, **others):
    return grouped.grouped_matmul(offsets=offsets - (torch.arange(len(offsets)) == 2).int(), **others)


@pytest.mark.parametrize("tier", TIERS)
def test_one_row_at_the_wrong_expert_fails(tier):
    rows = run_here("grouped_matmul", {"wrong": one_row_early}, case={**SHAPE, "quant_algo": tier}, check_only=True)
    assert rows["wrong"].status == "mismatch"


def test_skipping_the_dynamic_quantisation_fails():
    def unquantized(x, weight, weight_scale, offsets):
        return grouped.grouped_matmul(x.float(), weight * weight_scale, offsets).bfloat16()

    case = {**SHAPE, "quant_algo": "W8A8_DYNAMIC"}
    assert run_here("grouped_matmul", {"wrong": unquantized}, case=case, check_only=True)["wrong"].status == "mismatch"


def test_a_large_case_is_checked_on_a_sample(monkeypatch):
    monkeypatch.setattr(products, "_MOST_FLOPS_ON_CPU", 1)
    row = run_here("grouped_matmul", {"torch": None}, case={**SHAPE, "num_tokens": 1000}, check_only=True)["torch"]
    assert row.correct
    assert row.check.note.startswith("checked on 384 of 2,000 rows")


@pytest.mark.parametrize("key", ["top_k=0", "top_k=129", "experts=0", "routing=zipf", "num_tokens=200000000"])
def test_illegal_values_are_refused_by_name(cli, key):
    outcome = cli("run", "gmm", "--set", key, "--dry-run")
    assert outcome.code == 2
    assert key.split("=")[0] in outcome.stderr
