import pytest

import opbench_triton.liger
from opbench import Case, Unsupported, registry
from support.memory_bound import assert_passes_on_gpu

OPS = ["rms_norm", "layer_norm", "swiglu", "softmax"]


@pytest.mark.parametrize(("found", "ops"), [(object(), OPS), (None, [])])
def test_it_is_a_backend_only_when_installed(monkeypatch, found, ops):
    monkeypatch.setattr(opbench_triton.liger, "find_spec", lambda _: found)
    assert [each.op for each in opbench_triton.liger.opbench_implementations()] == ops


def test_its_ops_say_how_to_install_it():
    assert all("liger-kernel" in registry().op(op).install_hints["liger"] for op in OPS)


@pytest.mark.gpu
@pytest.mark.parametrize("op", OPS)
def test_the_standard_preset_passes(op):
    pytest.importorskip("liger_kernel")
    # Its softmax sums the gradient in bf16, which the check rejects on some inputs.
    assert_passes_on_gpu(op, "liger", "standard", "bf16", modes="fwd" if op == "softmax" else "fwd,bwd")
    with pytest.raises(Unsupported, match="65,536 columns"):
        registry().implementation(op, "liger").build(Case({"rows": 1, "cols": 65537}))
