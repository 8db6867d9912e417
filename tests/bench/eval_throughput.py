"""How many Triton candidates `opbench eval` grades in an hour, compilation included.

    python tests/bench/eval_throughput.py [--ops cos,sin] [--rounds 6] [--timeout 3] [FLAGS OF opbench eval...]

Every candidate is a different kernel, so none comes from Triton's cache. Some crash, hang, or are wrong, and the
run fails unless each gets the verdict that it was written for.
"""

import argparse
import json
import secrets
import subprocess
import sys
import tempfile
import time
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path

import opbench

TEMPLATE = """\
import torch
import triton
import triton.language as tl


@triton.jit
def kernel_{salt}(x, out, n, flag, block: tl.constexpr):
    at = tl.program_id(0) * block + tl.arange(0, block)
    value = tl.load(x + at, at < n).to(tl.float32)
    {fault}
    tl.store(out + at, {formula}, at < n)


def {op}(x):
    x = x.contiguous()
    out = torch.empty_like(x)
    flag = {flag}
    kernel_{salt}[(triton.cdiv(x.numel(), 1024),)](x, out, x.numel(), flag, 1024)
    return out
"""
FORMULAS = {"cos": "tl.cos(value)", "sin": "tl.sin(value)", "neg": "-value", "sigmoid": "tl.sigmoid(value)"}
FAULTS = {
    "passed": "",
    "mismatch": "value += 0.5",
    "crash": "tl.store(out + 2**40 + at, value)",
    "timeout": "while tl.atomic_add(flag, 0) == 0:\n        pass",
}
MIX = ("passed", "timeout", "passed", "crash", "passed", "mismatch", *["passed"] * 6)


def write_candidates(folder, ops, rounds):
    expected = {}
    for number, (op, index) in enumerate((op, index) for op in ops for index in range(rounds)):
        status = MIX[number % len(MIX)]
        file = f"round_{index}/aten::{op}.py"
        flag = "torch.zeros(1, dtype=torch.int32, device=x.device)" if status == "timeout" else "None"
        code = TEMPLATE.format(op=op, salt=secrets.token_hex(6), formula=FORMULAS[op], fault=FAULTS[status], flag=flag)
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text(code)
        expected[file] = status
    return expected


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--ops", default="cos,sin")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--timeout", default="3")
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        expected = write_candidates(Path(scratch, "candidates"), options.ops.split(","), options.rounds)
        command = ["eval", f"{scratch}/candidates", "--out", f"{scratch}/run", f"--set=timeout={options.timeout}"]
        started = time.perf_counter()
        ran = subprocess.run([sys.executable, "-m", "opbench", *command, "--json", *flags], stdout=subprocess.PIPE)
        seconds, ended = time.perf_counter() - started, datetime.now(UTC)
        (run,) = json.loads(ran.stdout)["runs"]
        first_row = min(datetime.fromisoformat(row.time) for row in opbench.load(run["run"]))
        grading = (ended - first_row).total_seconds()
    verdicts = [each for op in run["operators"] for each in op["candidates"]]
    surprises = [each for each in verdicts if each["status"] != expected[each["file"]]]
    print(f"{run['device']}: {dict(Counter(each['status'] for each in verdicts))}")
    print(f"{len(verdicts)} candidates and {sum(each['cases'] for each in verdicts)} cases in {seconds:.1f} s")
    print(
        f"{3600 * len(verdicts) / seconds:,.0f} an hour with the command's start, which took {seconds - grading:.1f} s"
    )
    print(f"{3600 * len(verdicts) / grading:,.0f} an hour from the first row on")
    for each in surprises:
        print(f"expected {expected[each['file']]}: {each}")
    return bool(surprises)


if __name__ == "__main__":
    sys.exit(main())
