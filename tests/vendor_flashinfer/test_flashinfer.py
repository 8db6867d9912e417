import pytest

from opbench_flashinfer import FLASHINFER
from support import flashinfer, stand_ins
from support.running import run_here
from support.stand_ins import ATTENTION_CASES, run_on_cpu

ROWS = {"rows": 5, "cols": 72}
ROPE = {"batch": 2, "tokens": 5, "heads": 3, "kv_heads": 1, "head_dim": 64}
BLOCKED = {"M": 5, "K": 384, "N": 192, "quant_algo": "W8A8_FP8_BLOCK"}
MOE = ("moe", {"num_tokens": 9, "hidden_size": 32, "moe_inter": 16, "experts": 4, "top_k": 2})
CASES = [
    *ATTENTION_CASES,
    ("matmul", BLOCKED),
    *((op, ROWS) for op in ("rms_norm", "layer_norm", "fused_add_rms_norm", "swiglu", "geglu")),
    ("geglu", {**ROWS, "approximate": "none"}),
    ("rope", ROPE),
    ("rope", {**ROPE, "interleaved": True, "partial": 0.5, "shared_angles": False}),
]


@pytest.fixture
def library(monkeypatch):
    yield from stand_ins.install(monkeypatch, "opbench_flashinfer", {"flashinfer": flashinfer})


@pytest.mark.parametrize(("op", "case"), [*CASES, MOE])
def test_the_calls_compute_the_op(library, op, case):
    row = run_on_cpu(op, "flashinfer", case)
    assert row.correct, row.reason


@pytest.mark.parametrize(("op", "case"), [("fused_add_rms_norm", ROWS), ATTENTION_CASES[-1], ("matmul", BLOCKED)])
def test_they_stay_right_when_timed_and_in_any_layout(library, op, case):
    row = run_on_cpu(op, "flashinfer", case, check_only=False, hazards=True, repeat=3)
    assert (row.status, row.reason) == ("ok", None)
    assert row.limits.keys().isdisjoint({"transposed", "gapped", "misaligned"})


@pytest.mark.parametrize(
    ("op", "case", "mode"),
    [
        ("rms_norm", ROWS, "bwd"),
        ("rms_norm", {**ROWS, "affine": False}, "fwd"),
        ("swiglu", {**ROWS, "cols": 12}, "fwd"),
        ("matmul", {**BLOCKED, "bias": True}, "fwd"),
        ("matmul", {**BLOCKED, "quant_algo": "W8A8_FP8"}, "fwd"),
        ("flash_attention", {**ATTENTION_CASES[0][1], "causal": True}, "fwd"),
    ],
)
def test_what_it_would_get_wrong_is_unsupported(library, op, case, mode):
    assert run_on_cpu(op, "flashinfer", case, mode).status == "unsupported"


def test_experts_that_are_not_built_say_how_to_build_them(library, monkeypatch):
    monkeypatch.setattr(flashinfer.MissingJITCacheError.spec, "is_compiled", False)
    row = run_on_cpu("moe", "flashinfer", MOE[1])
    assert row.status == "unsupported"
    assert "get_cutlass_fused_moe_module('90')" in row.reason


@pytest.mark.gpu
@pytest.mark.skipif(FLASHINFER.version is None, reason="needs flashinfer-python")
@pytest.mark.parametrize(("op", "case"), dict(CASES).items())
def test_the_library_itself_is_right(op, case):
    row = run_here(op, {"flashinfer": None}, case=case, device="cuda:0")["flashinfer"]
    assert row.correct, row.reason
