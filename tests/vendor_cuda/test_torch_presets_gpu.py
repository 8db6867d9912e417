"""torch is the baseline of every op, so it passes the presets too. Attention's tests have its library backends."""

import pytest

import opbench
from support.attention import assert_passes
from support.memory_bound import ACTIVATIONS, BAG, DTYPES, NORMS, assert_passes_on_gpu
from support.products import TIERS

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("preset", ["odd", "standard"])]


@pytest.mark.parametrize("op", [*NORMS, *ACTIVATIONS, BAG])
def test_memory_bound_ops_pass(op, preset):
    assert_passes_on_gpu(op, "torch", preset, DTYPES)


@pytest.mark.parametrize("op", TIERS)
def test_products_pass_in_every_tier(op, preset):
    rows = opbench.run(op, backend="torch", preset=preset, keys={"quant": TIERS[op], "check_only": True})
    assert_passes(rows, ["positive multiples of"])
