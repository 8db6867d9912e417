"""The product kernels: compiled without a device, and run on a GPU."""

import importlib

import pytest

import opbench
from opbench import Unsupported, check_close
from opbench.sdk import registry
from support.memory_bound import assert_correct
from support.products import assert_product_past_two_billion, case_of

TIERS = ["NO_QUANT", "W8A8", "W8A8_FP8"]


@pytest.fixture
def product():
    """Imported late, so that collecting the tests does not wait for TileLang."""
    return importlib.import_module("opbench_tilelang.matmul.product")


def source(product, program, arch):
    return (
        importlib.import_module("tilelang").compile(program, target={"kind": "cuda", "arch": arch}).get_kernel_source()
    )


def test_the_hopper_kernel_compiles_and_keeps_a_product_in_flight(product):
    tile = product.choose_tile(8192, 8192, 132)
    text = source(product, product.kernels.hopper(1040, 272, "int8", tile, 132, transposed=True), "sm_90a")
    assert all(part in text for part in ("tl::tma_load", "tl::wgmma_ss", "tl::wait_wgmma<1>", "tl::tma_store"))


def test_the_portable_kernel_compiles(product):
    text = source(product, product.kernels.portable(1001, 131, "float16", product.PORTABLE_TILE), "sm_80")
    assert "mma_sync" in text
    assert "int64_t" in text, "offsets pass 2³¹"


def test_every_hopper_tile_fits_shared_memory(product):
    for rows, cols, depth_bytes, stages, _, pieces in product.HOPPER_TILES:
        operands, result, scales = stages * (rows + cols) * depth_bytes, 2 * rows * cols // pieces, 4 * (rows + cols)
        assert operands + result + scales <= 226 * 1024


@pytest.mark.parametrize(
    ("params", "capability", "limit"),
    [
        ({"dtype": "fp32"}, (9, 0), "bf16, fp16"),
        ({"quant_algo": "W4A4_MXFP4"}, (9, 0), "W8A8 and W8A8_FP8 only"),
        ({}, (7, 5), "8.0"),
        ({"quant_algo": "W8A8"}, (8, 0), "Hopper"),
        ({"quant_algo": "W8A8", "K": 24}, (9, 0), "multiple of 16"),
        ({"quant_algo": "W8A8_FP8", "K": 32768}, (9, 0), "8,192"),
        ({"N": 2**22 + 8}, (9, 0), "4,194,304"),
    ],
)
def test_limits_are_named(product, params, capability, limit):
    with pytest.raises(Unsupported, match=limit):
        product.build_for(case_of("matmul", **params), capability, 132)


@pytest.mark.gpu
@pytest.mark.parametrize("preset", ["odd", "standard"])
@pytest.mark.parametrize("keys", [{"dtype": "fp16"}, *({"quant": tier} for tier in TIERS)], ids=["fp16", *TIERS])
def test_presets_pass(preset, keys):
    rows = opbench.run(
        "matmul", backend="tilelang", preset=preset, keys={**keys, "check_only": True, "hazards": preset != "odd"}
    )
    assert_correct([row for row in rows if "multiple of 16" not in (row.reason or "")])


@pytest.mark.gpu
@pytest.mark.parametrize("tier", ["NO_QUANT", "W8A8"])
def test_every_hopper_tile_passes(product, tier):
    op, case = registry().op("matmul"), case_of("matmul", "cuda", M=1100, K=1040, N=536, quant_algo=tier)
    inputs = op.inputs(case)
    for tile in product.HOPPER_TILES:
        check = check_close(product.on_hopper(tile, 3, **inputs), op.truth(case, inputs).values)
        assert check.passed, (tile, check.reason)


@pytest.mark.gpu
@pytest.mark.parametrize("large", ["x", "weight", "out"])
def test_past_two_billion_elements(large):
    assert_product_past_two_billion("matmul", "tilelang", large)
