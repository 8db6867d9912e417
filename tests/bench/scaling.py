"""The parent's CPU time and memory against the job count.

Memory is the most that Python has allocated at once during the run. The resident size would flatter a small run, which
fits in what start-up has freed. Tracing slows the parent, so time and memory come from a run each.
"""

import tempfile
import time
import tracemalloc

import click

import opbench

KEYS = {"rows": list(range(1, 11)), "cols": 8, "cache": "warm", "warmup": 0, "repeat": 20}
PEAKS = {"peak_flops": 1, "peak_bw": 1}


def run(count):
    with tempfile.TemporaryDirectory() as folder:
        keys = {**KEYS, **PEAKS, "seed": list(range(count // 10))}
        rows = opbench.run("rms_norm", keys=keys, backend="torch", device="cpu", out=folder)
    assert sum(row.correct for row in rows) == count


def seconds(count):
    """Of this process's threads, and of the wall clock."""
    cpu, wall = time.process_time(), time.perf_counter()
    run(count)
    return time.process_time() - cpu, time.perf_counter() - wall


def peak_bytes(count):
    tracemalloc.start()
    run(count)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


@click.command(help=__doc__)
@click.argument("counts", nargs=-1, type=int)
def main(counts):
    run(10)  # Imports are no job's cost.
    print("| jobs | parent's CPU time | a job | parent's added memory | a job | wall time |\n" + "|---:" * 6 + "|")
    for count in counts or (1000, 10000):
        (cpu, wall), peak = seconds(count), peak_bytes(count)
        time_cells = f"{cpu:.1f} s | {1e3 * cpu / count:.2f} ms"
        memory_cells = f"{peak / 2**20:.1f} MiB | {peak / 2**10 / count:.1f} KiB"
        print(f"| {count:,} | {time_cells} | {memory_cells} | {wall:.0f} s |", flush=True)


if __name__ == "__main__":
    main()
