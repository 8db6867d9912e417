"""The time of each command and Python entry point, on a small input and on one a hundred times larger.

PYTHONPATH=tests python -m bench.commands [--scales 1,1,100] [--limit SECONDS] [--site FOLDER] [NAME...]

Each runs in a new process, on the best device present, once for each scale. The first pass also fills the caches.
`--site` times another release, which `pip install --target FOLDER` has put there.
"""

import argparse
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet
from bench.report import made_up

import opbench
from support.manual import ROOT
from support.results import write_run
from support.user_files import XPU_PERF_ROW

EXAMPLES = ROOT / "docs/examples"
FUNCTIONS = """
import torch

device = torch.accelerator.current_accelerator(check_available=True) or "cpu"

def reference(x):
    return x * x.sigmoid()

def kernel(x, PARTS=1):
    return torch.cat([torch.nn.functional.silu(part) for part in x.chunk(PARTS)])

def make(n):
    return torch.randn(n, 200, device=device)
"""
MODEL = """
import torch

device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
for width in range(8, 8 + {scale}):
    torch.nn.functional.rms_norm(torch.randn(4, width, device=device), [width], torch.ones(width, device=device))
"""
BLOCKS = """
import torch

def build():
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    blocks = ([torch.nn.Linear(48, 48), torch.nn.GELU(), torch.nn.LayerNorm(48)] for _ in range({scale}))
    model = torch.nn.Sequential(*(layer for block in blocks for layer in block)).to(device)
    x = torch.randn(24, 48, device=device)
    return model, lambda: model(x).square().mean().backward()
"""
AGENT = """
name=${OPBENCH_OP#aten::}
printf 'import torch\\ndef %s(*a, **k):\\n    return torch.ops.aten.%s(*a, **k)\\n' $name $name > kernel.py
"""
SOURCES = "sources = [f'def cos(x): return x.cos()  # {{n}}' for n in range({scale})]"
JUDGE = """
from opbench_evaluation import Judge
with Judge(allow_torch=True) as judge:
    assert all(future.result().passed for future in [judge.submit("aten::cos", source) for source in sources])
"""
SERVE = """
import sys; sys.path.append({bench!r})
from concurrent.futures import ThreadPoolExecutor
from judge import serving
with serving("served", ["--allow-torch"]) as service, ThreadPoolExecutor(64) as clients:
    assert all(verdict["status"] == "passed" for verdict, _ in clients.map(service.grade, ["aten::cos"] * 100, sources))
"""
PYTHON = "import opbench, torch; from functions import *; "
ENTRIES = {
    "list": "opbench list",
    "doctor": "opbench doctor",
    "calibrate": "opbench calibrate",
    "new op": "opbench new op softcap",
    "new vendor": "opbench new vendor mychip",
    "new spec": "opbench new spec layer_norm",
    "run": "opbench run layer_norm --backend torch --cols 200 --rows {sizes}",
    "run, one large case": "opbench run layer_norm --backend torch --cols 2000 --rows {scale}00",
    "run --dry-run": "opbench run layer_norm --dry-run --cols {hundred} --rows {sizes}",
    "kernel": "opbench kernel functions.py:kernel --ref functions.py:reference --inputs functions.py:make --n={sizes}",
    "kernel, a Triton file": "opbench kernel softmax/softmax.py --N=1000 --M={sizes}",
    "accept": "opbench accept softsign/spec.json --backend softsign/kernel.py --out verdict",
    "accept --verify": "opbench accept --verify verdict",
    "eval": "opbench eval candidates --out graded",
    "score": "opbench score graded",
    "generate": "opbench generate --agent 'sh {folder}/agent.sh' --model m --op {ops} --allow-torch --out written",
    "serve": SOURCES + SERVE,
    "capture": "opbench capture model.py --out model.yaml",
    "optimize": "opbench optimize blocks.py:build --out tuned",
    "pipeline cache": "opbench pipeline cache clicks.parquet",
    "pipeline diagnostics": "opbench pipeline diagnostics --run a=seed_1 --run b=seed_2 --out figures",
    "report": "opbench report first",
    "explain": "opbench explain first",
    "baseline": "opbench baseline first --out baseline.json",
    "compare": "opbench compare first second",
    "import": "opbench import theirs --out imported",
    "check()": PYTHON + "opbench.check(kernel, reference, inputs=make, sweep=dict(n=[{sizes}]))",
    "tune()": PYTHON + "opbench.tune(kernel, reference, make(200), space=dict(PARTS=[{sizes}]), reuse=False)",
    "bench()": PYTHON + "x = make({scale}00); opbench.bench(lambda: kernel(x), device=str(device))",
    "catalogue()": "import opbench; opbench.catalogue()",
    "plan()": "import opbench; opbench.plan('layer_norm', keys=dict(cols=[{hundred}], rows=[{sizes}]))",
    "run()": "import opbench; opbench.run('softmax', keys=dict(cols=200, rows=[{sizes}]), backend='torch')",
    "capture()": "import opbench, blocks; step = blocks.build()[1]\nwith opbench.capture('step.yaml'): step()",
    "optimize()": "import opbench_models, blocks; opbench_models.optimize(*blocks.build(), out='choices.json')",
    "apply()": "import opbench_models, blocks; opbench_models.apply(blocks.build()[0], 'choices.json')",
    "Judge": SOURCES + JUDGE,
    "load()": "import opbench; opbench.load('first')",
    "print_table()": "import opbench; opbench.print_table(opbench.load('first'))",
    "explain()": "import opbench; list(map(opbench.explain, opbench.load('first')))",
    "merge()": "import opbench; opbench.merge(['first', 'second'])",
    "report()": "import opbench; opbench.report(['first'], 'reported')",
    "write_baseline()": "import opbench; opbench.write_baseline('first', 'stored.json')",
    "compare()": "import opbench; opbench.compare('first', 'second')",
    "check_close()": PYTHON + "x = make({scale}000); assert opbench.check_close(x, x.double()).passed",
    "quantize()": PYTHON + "opbench.quantize(torch.randn({scale}00, 2048, device=device), 'mxfp4')",
}


def bring_data(folder, count):
    random = np.random.default_rng(0)
    columns = {f"feature_{number}": random.integers(10**6, size=count) for number in range(8)}
    pyarrow.parquet.write_table(pyarrow.table(columns), folder / "clicks.parquet", row_group_size=1000)
    for run in (folder / "seed_1", folder / "seed_2"):
        run.mkdir()
        (run / "evaluation.json").write_text('{"auc": 0.7, "logloss": 0.4}')
        scores = ({"score": score, "target": int(score > random.random())} for score in random.random(count).tolist())
        (run / "validation_predictions.jsonl").write_text("\n".join(map(json.dumps, scores)))


def bring_files(folder, scale):
    rows = list(made_up(100 * scale))
    write_run(folder / "first", rows)
    write_run(folder / "second", rows)
    (folder / "functions.py").write_text(FUNCTIONS)
    (folder / "model.py").write_text(MODEL.format(scale=scale))
    (folder / "blocks.py").write_text(BLOCKS.format(scale=scale))
    (folder / "agent.sh").write_text(AGENT)
    bring_data(folder, 2000 * scale)
    (folder / "theirs").mkdir()
    theirs = (XPU_PERF_ROW | {"arguments": {"M": size}} for size in range(1, 100 * scale + 1))
    (folder / "theirs/gemm-torch.jsonl").write_text("\n".join(map(json.dumps, theirs)))
    shutil.copytree(EXAMPLES / "kernels/softmax", folder / "softmax")
    spec = shutil.copytree(EXAMPLES / "acceptance/softsign", folder / "softsign") / "spec.json"
    perf = {"baseline": "torch", "target_ratio": 0.2, "case_selection": {"include_precision_tags": ["wl"]}}
    sized = json.loads(spec.read_text().replace('"case_target": 24', f'"case_target": {20 * scale}'))
    spec.write_text(json.dumps(sized | {"perf": perf}))
    for sample in range(scale):
        candidate = folder / f"candidates/round_{sample}/aten::silu.py"
        candidate.parent.mkdir(parents=True)
        candidate.write_text(f"{(EXAMPLES / 'candidates/aten__silu.py').read_text()}\nSAMPLE = {sample}\n")


def timed(words, folder, options):
    """The time of one process, with its error if it fails."""
    variables = os.environ | ({"PYTHONPATH": options.site} if options.site else {})
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, *words], cwd=folder, env=variables, **pipes) as process:
        try:
            errors = process.communicate(timeout=options.limit)[1]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            return f"over {options.limit:g} s"
    failure = f" (exit {process.returncode}: {' '.join(errors.split())[-120:]})" if process.returncode else ""
    return f"{time.perf_counter() - started:.1f} s{failure}"


def time_entries(scale, options):
    sizes, hundred = (",".join(map(str, range(3, 3 + count))) for count in (scale, 100))
    ops = ",".join([op.name for op in opbench.catalogue().ops if "aten" in op.datasets][:scale])
    given = {"sizes": sizes, "scale": scale, "hundred": hundred, "ops": ops, "bench": str(Path(__file__).parent)}
    with tempfile.TemporaryDirectory() as scratch:
        bring_files(Path(scratch), scale)
        for name in options.names or ENTRIES:
            text = ENTRIES[name].format(**given, folder=scratch)
            words = ["-m", *shlex.split(text)] if text.startswith("opbench") else ["-c", text]
            print(f"| {name} | {scale} | {timed(words, scratch, options)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--scales", default="1,1,100")
    parser.add_argument("--limit", type=float)
    parser.add_argument("--site")
    options = parser.parse_args()
    print("| what | scale | time |\n|---|---:|---:|")
    for scale in options.scales.split(","):
        time_entries(int(scale), options)


if __name__ == "__main__":
    main()
