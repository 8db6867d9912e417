"""The attention kernels: compiled without a device, and run on a GPU."""

import importlib
import re

import pytest
import torch

import opbench
from opbench import Unsupported
from opbench.sdk import registry
from support import extreme_attention
from support.attention import FA, assert_passes, assert_preset_passes, assert_right_past_two_billion, case_of, sized


@pytest.fixture(scope="module")
def launch():
    """Imported late, so that collecting the tests does not wait for TileLang."""
    return importlib.import_module("opbench_tilelang.attention.launch")


def assert_warps_keep_apart(source):
    assert source.count("__syncthreads") == 1, "a barrier for the whole block, after the warps part, never opens"
    elections = set(re.findall(r"shuffle_elect<(\d+)>", source))
    assert elections <= {"0", "32", "256"}, "a thread elected from the whole block is in no warp that loads"


def test_the_forward_kernel_compiles(launch):
    source = launch.compiled(
        launch.forward.attend, 128, torch.float16, launch.forward.tiles_for(128, 10_000)
    ).get_kernel_source()
    assert all(word in source for word in ("tma_load", "wgmma_rs", "warpgroup_reg_alloc"))
    assert "kBFloat16" not in source
    assert_warps_keep_apart(source)


def test_the_backward_kernels_compile(launch):
    source = launch.compiled(launch.backward.differentiate, 128, torch.bfloat16).get_kernel_source()
    assert all(word in source for word in ("tma_store_add", "int64_t"))
    assert_warps_keep_apart(source)


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        pytest.param((64, 7, 100, 64, True, 132), (64, 7, 132), id="heads share tiles"),
        pytest.param((2, 1, 129, 2, True, 132), (2, 2, 4), id="no block is without a tile"),
        pytest.param((100, 8, 1024, 90, True, 132), (50, 64, 132), id="bands are equal"),
        pytest.param((20, 1, 132 * 128, 1, True, 132), (4, 132, 132), id="a band lasts several rounds"),
        pytest.param((200, 1, 600, 1, False, 132), (1, 5, 132), id="equal tiles go head by head"),
        pytest.param((200, 1, 600, 50, True, None), (50, 5, 1000), id="a block for each tile"),
    ],
)
def test_tiles_are_shared_out(launch, sizes, expected):
    assert launch.share_out(*sizes) == expected


@pytest.mark.parametrize(
    ("params", "mode", "limit"),
    [
        ({"dtype": "fp32"}, "fwd", "bf16 and fp16"),
        ({"head_dim": 257}, "fwd", "at most 256"),
        ({"head_dim": 129}, "bwd", "at most 128"),
        ({"kv_len": 2**30}, "fwd", "536,870,912"),
        ({}, "fwd", "Hopper"),
    ],
)
@pytest.mark.usefixtures("launch")
def test_limits_are_stated(monkeypatch, params, mode, limit):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    with pytest.raises(Unsupported, match=limit):
        registry().implementation(FA, "tilelang").build(case_of(FA, params, mode=mode))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("preset", ["odd", "standard"])
def test_the_presets_pass_on_a_gpu(preset, dtype):
    assert_preset_passes(FA, "tilelang", preset, dtype, "fwd,bwd", ["at most 128"])


@pytest.mark.gpu
@pytest.mark.parametrize("mask", [{}, {"causal": True}, {"mask": "key_prefix"}, {"mask": "causal_valid"}])
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_blocks_that_take_many_tiles(head_dim, mask):
    """With seven heads to a group and a ragged length, tiles cut across both."""
    keys = sized(16, 28, 4, 333, 333, head_dim, dtype="bf16", check_only=True, hazards=False, **mask)
    assert_passes(opbench.run(FA, backend="tilelang", mode="fwd,bwd", keys=keys), ["at most 128", "no backward"])


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, "bottom_right"])
def test_the_wider_steps_of_long_sequences(causal):
    keys = sized(8, 21, 3, 333, 8200, 128, dtype="fp16", causal=causal, check_only=True, hazards=False)
    assert_passes(opbench.run(FA, backend="tilelang", keys=keys))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("extreme", extreme_attention.EXTREMES)
def test_extreme_inputs(extreme, dtype):
    extreme_attention.assert_right(extreme, "tilelang", "cuda", dtype=dtype, **sized(2, 8, 2, 333, 333, 128))


@pytest.mark.gpu
def test_offsets_past_two_billion():
    assert_right_past_two_billion("tilelang")
