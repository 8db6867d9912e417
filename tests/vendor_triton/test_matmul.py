"""The product kernel: interpreted, compiled without a device, and on a GPU."""

import pytest
import torch
from hypothesis import given, strategies

import opbench
from opbench import Unsupported, check_close
from opbench.sdk import registry
from opbench_ops_matmul.tiers import LONGEST_FAST_SUM
from opbench_triton.binding import IS_KNOWN_RELEASE
from opbench_triton.matmul import formats, plans, product
from opbench_triton.matmul.plans import Gpu, ProductPlan, ProductShape
from support.compiling import SHARED_MEMORY, compiled_for, resources
from support.memory_bound import assert_correct, run_interpreted
from support.products import (
    GROUPED_SHAPE,
    MOST_TILES,
    TIERS,
    assert_product_past_two_billion,
    case_of,
    forcing,
    run_plans,
)

H100 = Gpu(90, 132, SHARED_MEMORY[90])
H100_WITH_GROUPS = H100._replace(runs_groups=True)
HOPPER_PLANS = [
    *(ProductPlan(tile, 1) for tile in plans.HOPPER_TILES),
    *(ProductPlan(tile, 3) for tile in plans.HOPPER_SPLIT_TILES),
]
each_hopper_plan = pytest.mark.parametrize("plan", HOPPER_PLANS, ids=lambda plan: f"{plan.tile[:3]}/{plan.splits}")
needs_gluon = pytest.mark.skipif(not IS_KNOWN_RELEASE, reason="this Triton's Gluon is not used")
CHECK_ONLY = {"check_only": True}


@pytest.fixture
def _interpreted(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")


@pytest.mark.usefixtures("_interpreted")
def test_every_tier_is_right_in_the_interpreter():
    cases = {
        "matmul": [
            {"M.K.N": [[5, 67, 19], [0, 8, 8], [3, 0, 8]], "quant": TIERS["matmul"]},
            {"M.K.N": [[130, 40, 8]], "quant": TIERS["matmul"][-2:]},
            {"M.K.N": [[5, 67, 19]], "dtype": ["fp16", "fp32"]},
        ],
        "grouped_matmul": {GROUPED_SHAPE: [[2, 33, 17, 5, 1], [0, 8, 8, 2, 1]], "quant": TIERS["grouped_matmul"]},
    }
    rows = run_interpreted(cases)
    assert_correct(rows)
    assert all(("emulated" in row.resolved_backend) == ("MX" in row.case["quant_algo"]) for row in rows)


@pytest.mark.usefixtures("_interpreted")
def test_each_way_to_load_split_and_store_is_right_in_the_interpreter():
    largest = f"sm90-tile{len(plans.TILES['half']) - 1}"
    cases = {
        "matmul": [
            {"M.K.N": [131, 70, 259], "backends": largest},
            {"M.K.N": [140, 8, 8], "backends": "sm90-tile0"},
            {"M.K.N": [3, 300, 9], "backends": "sm89-tile0-split"},
            {"M.K.N": [3, 1040, 9], "quant": "W8A8", "backends": "sm90-tile0-split"},
        ],
        "grouped_matmul": {GROUPED_SHAPE: [25, 9, 33, 3, 2], "routing": "skewed", "backends": "sm89-tile0,sm90-tile3"},
    }
    rows = run_plans(cases, "cpu", dtype="fp16")
    assert len(rows) == 6
    assert_correct(rows)


def compiled(op, arch, choose=plans.choose, **params):
    case = case_of(op, **params)
    with compiled_for(arch) as kernels:
        product.build_for(case, Gpu(arch, 132, SHARED_MEMORY[arch]))(**registry().op(op).inputs(case), choose=choose)
    return kernels


SMALL = {"M": 32, "K": 256, "N": 256, "num_tokens": 32, "hidden_size": 256, "moe_inter": 256, "experts": 3, "top_k": 1}


@pytest.mark.parametrize(
    ("arch", "op", "tier", "names"),
    [
        *((arch, "matmul", "NO_QUANT", "multiply") for arch in (80, 90, 100)),
        (90, "matmul", "W4A4_MXFP4", "expand_mx multiply"),
        (90, "grouped_matmul", "W8A8_DYNAMIC", "quantize_rows list_row_tiles multiply"),
    ],
)
def test_the_largest_tile_compiles_for_tensor_cores(arch, op, tier, names):
    def largest(problem, gpu):
        return [plan for plan in plans.candidates(problem, gpu) if plan.splits == 1][-1]

    kernels = compiled(op, arch, largest, **SMALL, quant_algo=tier)
    assert [kernel.name.strip("_") for kernel in kernels] == names.split()
    assert {80: "mma.sync", 90: "wgmma.mma_async", 100: "tcgen05.mma"}[arch] in kernels[-1].asm["ptx"]
    assert arch != 90 or resources(kernels[-1])["STACK"] == 0


def test_a_split_fp8_product_compiles():
    kernels = compiled("matmul", 90, forcing(0, split=True), **SMALL, quant_algo="W8A8_FP8")
    assert [kernel.name for kernel in kernels] == ["multiply", "add_splits"]


@needs_gluon
@each_hopper_plan
def test_each_hopper_plan_compiles_and_fits(plan):
    x, variant = torch.empty(256, 256, dtype=torch.bfloat16), HOPPER_PLANS.index(plan)
    weight, bias = x.mT if variant % 2 else x, x[0] if variant % 3 else None
    with compiled_for(90) as kernels:
        product.product(H100_WITH_GROUPS, x, weight, bias=bias, choose=lambda *_: plan)
    assert "wgmma.mma_async" in kernels[0].asm["ptx"]
    assert resources(kernels[0])["STACK"] == 0


@given(*[strategies.integers(1, 2**20)] * 3)
def test_only_dense_halves_go_to_the_hopper_kernel(rows, cols, depth_bytes):
    problem = ProductShape("half", rows, cols, depth_bytes, 0)
    assert plans.choose(problem, H100_WITH_GROUPS).tile in plans.HOPPER_TILES
    for other in (problem._replace(kind="fp8"), problem._replace(experts=2)):
        assert plans.choose(other, H100_WITH_GROUPS) == plans.choose(other, H100)


@needs_gluon
def test_torch_compile_leaves_the_hopper_kernel_alone():
    x = torch.zeros(256, 256, dtype=torch.bfloat16)
    with compiled_for(90) as kernels:
        torch.compile(lambda x: product.product(H100_WITH_GROUPS, x + 1, x), backend="eager")(x)
    assert kernels[0].name == "multiply_in_groups"


@given(
    strategies.sampled_from(list(plans.TILES)),
    *[strategies.integers(1, 2**20)] * 3,
    strategies.sampled_from([0, 1, 200]),
    strategies.sampled_from([H100, Gpu(80, 108, 163 * 1024), Gpu(89, 24, 99 * 1024)]),
)
def test_every_product_gets_a_plan_that_fits(kind, rows, cols, depth_bytes, experts, gpu):
    tile, splits = plans.choose(ProductShape(kind, rows, cols, depth_bytes, 0 if kind == "fp8" else experts), gpu)
    assert tile.stages >= 2
    assert (tile.stages - 1) * (tile.rows + tile.cols) * tile.depth_bytes <= gpu.shared_bytes
    assert gpu != H100 or tile in (*plans.TILES[kind], *plans.GROUPED_TILES[kind])
    assert kind != "fp8" or depth_bytes / splits <= LONGEST_FAST_SUM
    assert len(plans.TILES[kind]) <= MOST_TILES


def test_plans_keep_the_gpu_busy():
    square, deep = (
        plans.choose(ProductShape("half", *sizes, 0), H100) for sizes in [(8192, 8192, 16384), (1, 256, 65536)]
    )
    assert (square.tile[:2], square.splits) == ((128, 256), 1)
    assert (deep.tile.rows, deep.splits > 4) == (16, True)


@pytest.mark.parametrize(
    ("op", "params", "arch", "limit"),
    [
        ("matmul", {"quant_algo": "W8A8_FP8"}, 80, "sm_89"),
        ("matmul", {}, 75, "sm_80"),
        ("matmul", {"dtype": "tf32"}, 90, "tf32"),
        ("matmul", {"K": 2**30 + 1}, 90, "1,073,741,824"),
        ("grouped_matmul", {"experts": 4097}, 90, "4,096"),
    ],
)
def test_limits_are_named(op, params, arch, limit):
    with pytest.raises(Unsupported, match=limit):
        product.build_for(case_of(op, **params), H100._replace(arch=arch))


@pytest.mark.gpu
@pytest.mark.parametrize("op", TIERS)
@pytest.mark.parametrize("preset", ["odd", "standard"])
@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
def test_presets_pass(op, preset, dtype):
    keys = {"quant": TIERS[op] if dtype == "bf16" else "NO_QUANT", "dtype": dtype, **CHECK_ONLY}
    assert_correct(opbench.run(op, backend="triton", preset=preset, keys=keys | {"hazards": preset != "odd"}))


@pytest.mark.gpu
@pytest.mark.parametrize("op", TIERS)
def test_every_plan_passes(op):
    backends = [f"sm90-tile{index}{split}" for index in range(MOST_TILES) for split in ("", "-split")] + ["sm89-tile0"]
    shape = {"M.K.N": [100, 1040, 528]} if op == "matmul" else {GROUPED_SHAPE: [150, 208, 272, 7, 3]}
    rows = run_plans({op: {**shape, "backends": backends}}, "cuda", quant=TIERS[op])
    assert_correct([row for row in rows if row.reason != "no such plan"])


@pytest.mark.gpu
@needs_gluon
@each_hopper_plan
@pytest.mark.parametrize("layout", ["KN", "NK"])
def test_each_hopper_plan_passes(plan, layout):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    for rows, depth, cols in [(plan.tile.rows - 3, 1001, 523), (5 * plan.tile.rows + 9, 840, 60 * plan.tile.cols + 8)]:
        case = case_of("matmul", "cuda", M=rows, K=depth, N=cols, bias=True, weight_layout=layout)
        inputs = registry().op("matmul").inputs(case)
        out = product.product(H100_WITH_GROUPS, **inputs, choose=lambda *_: plan)
        check = check_close(out, inputs["x"].double() @ inputs["weight"].double() + inputs["bias"].double())
        assert check.passed, check.reason


@pytest.mark.gpu
def test_a_long_fp8_sum_stays_accurate():
    keys = {"M": 256, "K": 131072, "N": 256, "quant": "W8A8_FP8", **CHECK_ONLY}
    assert_correct(opbench.run("matmul", backend="torch,triton", keys=keys))


@pytest.mark.gpu
def test_formats_agree_with_the_core_to_the_bit():
    x = case_of("matmul", "cuda").randn(300, 1001) * torch.logspace(-30, 30, 300, device="cuda")[:, None].bfloat16()
    x[7] = 0
    assert all(map(torch.equal, formats.quantize_rows(x), opbench.quantize(x, "int8")))
    for format in ("mxfp8", "mxfp4"):
        values, scales = opbench.quantize(x, format)
        truth = opbench.dequantize(values, scales, format, length=1001, dtype=torch.bfloat16)
        assert torch.equal(formats.expand_mx(values, scales)[:, :1001], truth)


@pytest.mark.gpu
@pytest.mark.parametrize("op", TIERS)
@pytest.mark.parametrize("large", ["x", "weight", "out"])
def test_past_two_billion_elements(op, large):
    assert_product_past_two_billion(op, "triton", large)
