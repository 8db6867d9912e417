"""Whether the largest KernelBench level 1 problems are checked and timed on a GPU, and in how much memory.

    python tests/bench/large_problems.py KERNELBENCH [--memory-gb 80] [--count 25] [--only 19,45] [--by kernel,eval]

KERNELBENCH is the folder that holds `level1`. Each problem runs at its published size against its own code, while
this process holds all of the card's memory beyond the cap. The peak is what the driver reports for all of the command's
processes, so it includes contexts and cached blocks. The run fails unless every row is `ok` and has a full truth, and
both backends have a time.
"""

import argparse
import os
import re
import runpy
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import psutil
import pynvml
import torch

import opbench
from opbench.cli.main import main as opbench_command

TARGET_MULTIPLE = 3
POLL_SECONDS = 0.02
DEVICE = "cuda:0"


def size_of(problem):
    """The bytes of its inputs and outputs, found without making them."""
    with torch.device("meta"):
        names = runpy.run_path(str(problem))
        inputs = names["get_inputs"]()
        output = names["Model"](*names["get_init_inputs"]())(*inputs)
    return sum(tensor.nbytes for tensor in (*inputs, output) if torch.is_tensor(tensor))


def number_of(problem):
    return problem.name.partition("_")[0]


def used_bytes():
    """Other programs may share the card."""
    ours = {process.pid for process in psutil.Process().children(recursive=True)}
    running = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
    return sum(process.usedGpuMemory or 0 for process in running if process.pid in ours)


def all_memory_but(gigabytes):
    free, _ = torch.cuda.mem_get_info(DEVICE)
    held = torch.empty(max(free - int(gigabytes * 1e9), 0), dtype=torch.uint8, device=DEVICE)
    print(f"{torch.cuda.mem_get_info(DEVICE)[0] / 1e9:.1f} GB of the device's memory are free")
    return held


def most_used_bytes(ended):
    most = 0
    while not ended.wait(POLL_SECONDS):
        most = max(most, used_bytes())
    return most


def measure(problem, command):
    """The rows, seconds, peak bytes and output of one command. It runs in this process, which spares its start."""
    with tempfile.TemporaryDirectory() as scratch:
        solution = Path(scratch, "solutions", f"level_1_problem_{number_of(problem)}_sample_0_kernel.py")
        solution.parent.mkdir()
        solution.write_text(re.sub(r"\bModel\b", "ModelNew", problem.read_text()))
        words = {
            "kernel": [solution, "--ref", problem],
            "eval": [solution.parent, "--problems", problem.parent.parent, "--allow-torch"],
        }[command]
        out, log = Path(scratch, "run"), Path(scratch, "log")
        started = time.perf_counter()
        with ThreadPoolExecutor(1) as thread, log.open("w") as said, redirect_stdout(said), redirect_stderr(said):
            ended = threading.Event()
            most = thread.submit(most_used_bytes, ended)
            try:
                opbench_command([command, *map(str, words), "--device", DEVICE, "--out", str(out)])
            except SystemExit:
                pass
            finally:
                ended.set()
        seconds = time.perf_counter() - started
        rows = [row for results in out.rglob("results.jsonl") for row in opbench.load(results.parent)]
        return rows, seconds, most.result(), log.read_text()


def fault_of(rows, said, share_of_cap):
    """Why the rows fall short, if they do."""
    if bad := [row for row in rows if not row.correct]:
        return f"{bad[0].backend} is {bad[0].status}: {bad[0].reason}"
    if any("low_precision_truth" in row.flags for row in rows):
        return "the truth was weakened"
    if len({row.backend for row in rows if row.timing}) != 2:
        return f"not both timed: {said[-500:]}"
    return None if 0 < share_of_cap <= 1 else f"the driver reported a peak of {share_of_cap:.0%} of the cap"


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("kernelbench", type=Path)
    parser.add_argument("--memory-gb", type=float, default=80)
    parser.add_argument("--count", type=int, default=25)
    parser.add_argument("--only", help="problem numbers, in place of the largest")
    parser.add_argument("--by", default="kernel,eval")
    options = parser.parse_args()
    sizes = {problem: size_of(problem) for problem in sorted(options.kernelbench.resolve().glob("level1/*.py"))}
    problems = sorted(sizes, key=sizes.get, reverse=True)
    only = options.only and options.only.split(",")
    problems = [each for each in problems if number_of(each) in only] if only else problems[: options.count]
    if not problems:
        parser.error(f"there is no such problem in {options.kernelbench / 'level1'}")
    os.environ["OPBENCH_MEMORY_GB"] = str(options.memory_gb)
    pynvml.nvmlInit()
    _beyond_the_cap = all_memory_but(options.memory_gb)
    print(f"{'problem':<32}{'GiB':>6}  {'by':<8}{'status':<8}{'seconds':>8}{'peak GiB':>10}{'multiple':>10}  truth")
    faults, multiples = 0, []
    for problem in problems:
        for command in options.by.split(","):
            rows, seconds, peak, said = measure(problem, command)
            fault, size = fault_of(rows, said, peak / 1e9 / options.memory_gb), sizes[problem]
            faults += fault is not None
            multiples.append(peak / size)
            truths = sorted({row.extra.get("truth", "whole") for row in rows})
            untried = sorted({name for row in rows for name, why in row.limits.items() if why.startswith("not tried")})
            print(
                f"{problem.stem[:31]:<32}{size / 2**30:>6.1f}  {command:<8}{'FAILED' if fault else 'ok':<8}"
                f"{seconds:>8.0f}{peak / 2**30:>10.1f}{peak / size:>10.1f}  {', '.join(truths)}",
                *([f"\n    {fault}"] if fault else []),
                *([f"\n    hazards not tried: {', '.join(untried)}"] if untried else []),
                flush=True,
            )
    within = sum(multiple <= TARGET_MULTIPLE for multiple in multiples)
    print(f"{len(multiples) - faults} of {len(multiples)} checked and timed; {within} within {TARGET_MULTIPLE} times")
    return faults > 0


if __name__ == "__main__":
    sys.exit(main())
