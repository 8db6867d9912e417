"""The wall time of `opbench run` on an idle NVIDIA GPU: from empty caches, warm, and warm without hazards.

    python tests/bench/first_run.py [FOLDER]

The runs are kept in FOLDER, if one is given. It exits 1 if a target is missed.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import opbench

OPS = ("gelu", "silu", "softmax", "swiglu", "block_sparse_attention", "flash_attention", "embedding_bag_mean")
OPS += ("grouped_matmul", "matmul", "layer_norm", "rms_norm")
CACHES = ("OPBENCH_CACHE_DIR", "TRITON_CACHE_DIR", "TILELANG_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")
RUNS = {"cold": (), "warm": (), "without_hazards": ("--set", "hazards=off")}
MOST_COLD_SECONDS, MOST_WARM_SECONDS, MOST_FOR_HAZARDS = 60, 30, 1.3


def seconds_of(out, flags, variables):
    started = time.perf_counter()
    command = [sys.executable, "-m", "opbench", "run", *OPS, *flags, "--out", out]
    subprocess.run(command, env=variables, stdout=subprocess.DEVNULL, check=True)
    seconds = time.perf_counter() - started
    print(f"{out.name}: {len(opbench.load(out))} rows in {seconds:.1f} s", flush=True)
    return seconds


def main(folder=None):
    with tempfile.TemporaryDirectory() as scratch:
        variables = os.environ | {name: str(Path(scratch, name)) for name in CACHES}
        cold, warm, plain = (seconds_of(Path(folder or scratch, name), RUNS[name], variables) for name in RUNS)
    print(f"hazards make a warm run {warm / plain:.2f} times as long")
    return cold > MOST_COLD_SECONDS or warm > MOST_WARM_SECONDS or warm / plain > MOST_FOR_HAZARDS


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
