"""How many Triton candidates `opbench eval` grades in an hour, with the command's start and all compilation.

    python tests/bench/eval_throughput.py [--ops 24] [--rounds 2] [--timeout 5] [FLAGS OF opbench eval...]

Every candidate is a different kernel, and Triton's cache starts empty. Of every 16, one crashes, one hangs and one is
wrong. The run fails unless each gets the verdict that it was written for, and each right one a speedup.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

TARGET_AN_HOUR = 1000

TEMPLATE = """\
@triton.jit
def kernel_{number}(x_ptr, y_ptr, out, flag, alpha, n, block: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    x, y = tl.load(x_ptr + at, at < n), tl.load(y_ptr + at, at < n)
    if x.dtype.is_floating():
        x, y = x.to(tl.float32), y.to(tl.float32)
    {fault}
    tl.store(out + at, {formula}, at < n)


def {function}(x, y=None, buffer=None, alpha=1):
    x, y = [each.contiguous() for each in torch.broadcast_tensors(x, y)] if y is not None else [x.contiguous()] * 2
    out = torch.empty_like(x)
    # The interpreter takes as long for a large block as for a small one.
    block = triton.next_power_of_2(min(x.numel() or 1, 2**16)) if x.is_cpu else 1024
    kernel_{number}[(triton.cdiv(x.numel(), block),)](x, y, out, {flag}, alpha, x.numel(), block)
    return out
"""
FORMULAS = {
    "cos": "tl.cos(x)",
    "mul_Tensor": "x * y",
    "silu": "x * tl.sigmoid(x)",
    "neg": "-x",
    "add_Tensor": "x + alpha * y",
    "rsqrt": "tl.rsqrt(x)",
    "floor": "tl.floor(x)",
    "fmax": "tl.where((x > y) | (y != y), x, y)",
    "hardsigmoid": "tl.where(x < -3, 0.0, tl.where(x > 3, 1.0, x / 6 + 0.5))",  # On a GPU, `tl.maximum` drops a NaN.
    "log10": "tl.log(x) * 0.4342944819032518",
    "div_Tensor": "x / y",
    "square": "x * x",
    "sin": "tl.sin(x)",
    "log_sigmoid_backward": "x * tl.sigmoid(-y)",
    "cosh": "(tl.exp(x) + tl.exp(-x)) / 2",
    "sub_Tensor": "x - alpha * y",
    "sgn": "tl.where(x > 0, 1.0, tl.where(x < 0, -1.0, 0.0))",
    "acosh": "tl.log(x + tl.sqrt((x - 1) * (x + 1)))",
    "heaviside": "tl.where(x == 0, y, tl.where(x > 0, 1.0, 0.0))",
    "erfc": "1 - tl.erf(x)",
    "rsub_Tensor": "y - alpha * x",
    "logaddexp2": "tl.maximum(x, y) + tl.log2(1 + tl.exp2(-tl.abs(x - y)))",
    "special_entr": "tl.where(x > 0, -x * tl.log(x), tl.where(x == 0, 0.0, -float('inf')))",
    "pow_Tensor_Tensor": "tl.exp2(y * tl.log2(x))",
}
FAULTS = {
    "passed": "",
    "mismatch": "x += 1",
    "crash": "tl.store(out + 2**40 + at, x)",
    "timeout": "while tl.atomic_add(flag, 0) == 0:\n        pass",
}
MIX = [status for fault in ("timeout", "crash", "mismatch") for status in (*["passed"] * 3, fault)] + ["passed"] * 4


def write_candidates(folder, functions, rounds):
    """Gives the verdict that each file should get."""
    expected = {}
    for number, (function, index) in enumerate(itertools.product(functions, range(rounds))):
        status = MIX[number % len(MIX)]
        flag = "torch.zeros(1, dtype=torch.int32, device=x.device)" if status == "timeout" else "None"
        fields = {"formula": FORMULAS[function], "fault": FAULTS[status], "flag": flag}
        file = f"round_{index}/aten::{function.partition('_Tensor')[0]}.py"
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text(TEMPLATE.format(function=function, number=number, **fields))
        expected[file] = status
    return expected


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--ops", type=int, default=len(FORMULAS))
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--timeout", default="5")
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        expected = write_candidates(Path(scratch, "candidates"), list(FORMULAS)[: options.ops], options.rounds)
        command = ["eval", f"{scratch}/candidates", "--out", f"{scratch}/run", f"--set=timeout={options.timeout}"]
        started = time.perf_counter()
        ran = subprocess.run(
            [sys.executable, "-m", "opbench", *command, "--json", *flags],
            stdout=subprocess.PIPE,
            env={**os.environ, "TRITON_CACHE_DIR": f"{scratch}/triton"},
            check=True,
        )
        seconds = time.perf_counter() - started
    (run,) = json.loads(ran.stdout)["runs"]
    verdicts = {each["file"]: each for op in run["operators"] for each in op["candidates"]}
    rate = 3600 * len(verdicts) / seconds
    print(f"{run['device']}: {dict(Counter(each['status'] for each in verdicts.values()))}")
    cases = sum(each["cases"] for each in verdicts.values())
    print(f"{len(verdicts)} candidates for {len(run['operators'])} ops, {cases} cases in all, in {seconds:.1f} s")
    print(f"{rate:,.0f} an hour; the target is {TARGET_AN_HOUR:,}")
    found = {file: (each["status"], bool(each["speedup"])) for file, each in verdicts.items()}
    surprises = [file for file, status in expected.items() if found[file] != (status, status == "passed")]
    for file in surprises:
        print(f"expected {expected[file]}: {verdicts[file]}")
    return bool(surprises) or rate < TARGET_AN_HOUR


if __name__ == "__main__":
    sys.exit(main())
