"""The parent's CPU time and memory against the job count."""

import resource
import subprocess
import sys
import tempfile
import time

import opbench


def usage():
    own = resource.getrusage(resource.RUSAGE_SELF)
    return own.ru_utime + own.ru_stime, own.ru_maxrss / 1024


def measure(count):
    keys = {"cols": 8, "cache": "warm", "warmup": 0, "repeat": 20, "peak_flops": 1, "peak_bw": 1}
    opbench.run("rms_norm", keys={**keys, "rows": 1}, backend="torch", device="cpu")
    (seconds, mebibytes), started = usage(), time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        sweep = {**keys, "rows": list(range(1, 11)), "seed": list(range(count // 10))}
        rows = opbench.run("rms_norm", keys=sweep, backend="torch", device="cpu", out=folder)
    assert sum(row.correct for row in rows) == count
    after, wall = usage(), time.perf_counter() - started
    print(f"| {count:,} | {after[0] - seconds:.1f} s | {after[1] - mebibytes:.0f} MiB | {wall:.0f} s |")


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(int(sys.argv[1]))
    else:
        print("| jobs | parent's CPU time | parent's added memory | wall time |\n|---:|---:|---:|---:|", flush=True)
        for jobs in (1000, 10000):
            subprocess.run([sys.executable, __file__, str(jobs)], check=True)
