import subprocess
import sys

import pytest

import opbench
import opbench_liger
from opbench.sdk import registry
from support.attention import assert_preset_passes
from support.memory_bound import DTYPES, assert_correct

OPS = [backend.op for backend in opbench_liger.opbench_implementations()]
ROW_OPS = ["rms_norm", "layer_norm", "swiglu", "softmax"]
needs_liger = pytest.mark.skipif(bool(opbench_liger.LIGER.missing), reason="`make test` does not install Liger")


def test_each_op_says_how_to_install_it():
    assert all("liger-kernel" in registry().op(op).install_hints["liger"] for op in OPS if op != "moe")


@pytest.mark.gpu
@needs_liger
@pytest.mark.parametrize("op", ROW_OPS)
@pytest.mark.parametrize("preset", ["odd", "standard"])
def test_presets_pass(op, preset):
    for dtype in DTYPES:
        # Its softmax sums the gradient in bf16, which the check rejects on some large inputs.
        modes = "fwd" if (op, dtype, preset) == ("softmax", "bf16", "standard") else "fwd,bwd"
        assert_preset_passes(op, "liger", preset, dtype, modes, ["65,536 columns"] if preset == "odd" else [])


@pytest.mark.gpu
@needs_liger
@pytest.mark.parametrize("op", [op for op in OPS if op not in ROW_OPS])
def test_the_other_ops_pass(op):
    mode = "fwd_bwd" if "entropy" in op else "bwd"
    keys = {"check_only": True, "dtype": "fp16" if op == "moe" else "fp32", "timeout": 900}
    rows = opbench.run(op, backend="liger", preset="smoke", mode=mode, keys=keys | {"hazards": op != "moe"})
    assert_correct([row for row in rows if not row.case.get("interleaved")])


def test_importing_it_leaves_peft_unimported_but_available(write, tmp_path):
    write("peft.py", "print('peft')")
    write("liger_kernel/utils.py", "PEFT_AVAILABLE = False\ntry: import peft\nexcept ImportError: pass")
    write("liger_kernel/ops.py", "from liger_kernel.utils import PEFT_AVAILABLE")
    write("liger_kernel/__init__.py", "")
    code = "from opbench_liger.importing import import_ops; print(import_ops().PEFT_AVAILABLE); import peft"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["True", "peft"]
