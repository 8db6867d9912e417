"""The time of each command and Python entry point, on a small input and on one a hundred times larger.

PYTHONPATH=tests python -m bench.commands [NAME...]

Each runs in a new process, on the best device present. The small input runs twice, and its second time counts.
"""

import json
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench.report import made_up

from support.manual import ROOT
from support.results import write_run
from support.user_files import XPU_PERF_ROW

EXAMPLES = ROOT / "docs/examples"
FUNCTIONS = """
import torch

def reference(x):
    return x * x.sigmoid()

def kernel(x, PARTS=1):
    return torch.cat([torch.nn.functional.silu(part) for part in x.chunk(PARTS)])

def make(n):
    return torch.randn(n, 200)
"""
MODEL = """
import torch

device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
for width in range(8, 8 + {scale}):
    torch.nn.functional.rms_norm(torch.randn(4, width, device=device), [width], torch.ones(width, device=device))
"""
PYTHON = "import opbench, torch; from functions import *; "
ENTRIES = {
    "list": "opbench list",
    "doctor": "opbench doctor",
    "run": "opbench run layer_norm --backend torch --cols 200 --rows {sizes}",
    "run, one large case": "opbench run layer_norm --backend torch --cols 2000 --rows {scale}00",
    "run --dry-run": "opbench run layer_norm --dry-run --cols {hundred} --rows {sizes}",
    "kernel": "opbench kernel functions.py:kernel --ref functions.py:reference --inputs functions.py:make --n={sizes}",
    "accept": "opbench accept softsign/spec.json --backend softsign/kernel.py --out verdict",
    "accept --verify": "opbench accept --verify verdict",
    "eval": "opbench eval candidates --out graded",
    "score": "opbench score graded",
    "capture": "opbench capture model.py --out model.yaml",
    "report": "opbench report first",
    "explain": "opbench explain first",
    "baseline": "opbench baseline first --out baseline.json",
    "compare": "opbench compare first second",
    "import": "opbench import theirs --out imported",
    "check()": PYTHON + "opbench.check(kernel, reference, inputs=make, sweep=dict(n=[{sizes}]))",
    "tune()": PYTHON + "opbench.tune(kernel, reference, make(200), space=dict(PARTS=[{sizes}]), reuse=False)",
    "bench()": PYTHON + "x = make({scale}00); opbench.bench(lambda: kernel(x), device='cpu')",
    "load()": "import opbench; opbench.load('first')",
}


def bring_files(folder, scale):
    rows = list(made_up(100 * scale))
    write_run(folder / "first", rows)
    write_run(folder / "second", rows)
    (folder / "functions.py").write_text(FUNCTIONS)
    (folder / "model.py").write_text(MODEL.format(scale=scale))
    (folder / "theirs").mkdir()
    theirs = (XPU_PERF_ROW | {"arguments": {"M": size}} for size in range(1, 100 * scale + 1))
    (folder / "theirs/gemm-torch.jsonl").write_text("\n".join(map(json.dumps, theirs)))
    spec = shutil.copytree(EXAMPLES / "acceptance/softsign", folder / "softsign") / "spec.json"
    perf = {"baseline": "torch", "target_ratio": 0.2, "case_selection": {"include_precision_tags": ["wl"]}}
    sized = json.loads(spec.read_text().replace('"case_target": 24', f'"case_target": {20 * scale}'))
    spec.write_text(json.dumps(sized | {"perf": perf}))
    for sample in range(scale):
        candidate = folder / f"candidates/round_{sample}/aten::silu.py"
        candidate.parent.mkdir(parents=True)
        candidate.write_text(f"{(EXAMPLES / 'candidates/aten__silu.py').read_text()}\nSAMPLE = {sample}\n")


def seconds_of(names, scale):
    """The time and exit code of each entry."""
    sizes, hundred = (",".join(map(str, range(3, 3 + count))) for count in (scale, 100))
    with tempfile.TemporaryDirectory() as scratch:
        bring_files(Path(scratch), scale)
        for name in names:
            text = ENTRIES[name].format(sizes=sizes, scale=scale, hundred=hundred)
            words = ["-m", *shlex.split(text)] if text.startswith("opbench") else ["-c", text]
            started = time.perf_counter()
            done = subprocess.run([sys.executable, *words], cwd=scratch, capture_output=True)
            yield f"{time.perf_counter() - started:.1f} s" + (f" (exit {done.returncode})" if done.returncode else "")


def main():
    names = sys.argv[1:] or list(ENTRIES)
    list(seconds_of(names, 1))  # Fills the caches.
    small = list(seconds_of(names, 1))
    print("| what | small | 100 times larger |\n|---|---:|---:|")
    for name, first, second in zip(names, small, seconds_of(names, 100), strict=True):
        print(f"| {name} | {first} | {second} |", flush=True)


if __name__ == "__main__":
    main()
