"""opbench beside its peers on an NVIDIA GPU: error, repeatability and wall time, as Markdown."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import click
import torch
import triton
import triton.testing
from sweeps import compare_sweeps, time_recovery
from torch.utils import benchmark
from workloads import workloads

import opbench


class Reading(NamedTuple):
    microseconds: list[float]
    seconds: float

    @property
    def centre(self):
        return median(self.microseconds)

    @property
    def spread(self):
        return max(abs(each - self.centre) for each in self.microseconds)


TIMERS = {
    "opbench": (9, lambda call: opbench.bench(call).median_us),
    "do_bench": (3, lambda call: 1e3 * triton.testing.do_bench(call, return_mode="median")),
    "do_bench_cudagraph": (2, lambda call: 1e3 * triton.testing.do_bench_cudagraph(call, return_mode="median")),
    "torch.utils.benchmark": (
        1,
        lambda call: 1e6 * benchmark.Timer("call()", globals={"call": call}).blocked_autorange().median,
    ),
}


def read(timer, repeats, call):
    values, seconds = [], []
    for _ in range(repeats):
        torch.cuda.synchronize()
        started = time.perf_counter()
        values.append(timer(call))
        seconds.append(time.perf_counter() - started)
    return Reading(values, median(seconds))


def read_nvbench(timeout):
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "nvbench.json"
        script = Path(__file__).with_name("nvbench_peer.py")
        done = subprocess.run([sys.executable, script, "--timeout", str(timeout), "--json", out], capture_output=True)
        if not out.exists() or not out.stat().st_size:
            print(f"nvbench did not run: {done.stderr.decode()[-500:]}", file=sys.stderr)
            return {}
        benchmarks = json.loads(out.read_text())["benchmarks"]
    readings = {}
    for each in benchmarks:
        summaries = {summary["tag"]: summary.get("data") for summary in each["states"][0]["summaries"] or ()}
        if "nv/cold/time/gpu/mean" in summaries:
            mean, wall = (float(summaries[f"nv/cold/{tag}"][0]["value"]) for tag in ("time/gpu/mean", "walltime"))
            readings[each["name"]] = Reading([1e6 * mean], wall)
    return readings


def cell(reading):
    if reading is None:
        return "–"
    spread = f" ±{reading.spread:.2f}" if len(reading.microseconds) > 1 else ""
    return f"{reading.centre:.2f}{spread} ({1e3 * reading.seconds:.0f} ms)"


def print_targets(loads, readings):
    ours = readings["opbench"]
    errors = {load.name: ours[load.name].centre - load.nominal_us for load in loads if load.nominal_us}
    short = [name for name, reading in ours.items() if reading.centre < 200]
    shares = {name: ours[name].seconds / readings["do_bench"][name].seconds for name in short}
    spreads = {name: ours[name].spread / ours[name].centre for name in short if ours[name].centre >= 5}
    tiny = {name: ours[name].spread for name in short if ours[name].centre < 5}
    for title, figures, shown in (
        ("error on a spin kernel (target 1.2 µs)", errors, "{:.2f} µs"),
        ("wall time over do_bench's, under 200 µs (target 0.2)", shares, "{:.3f}"),
        ("distance between repeats, 5 to 200 µs (target 1%)", spreads, "{:.2%}"),
        ("distance between repeats, under 5 µs (target 0.05 µs)", tiny, "{:.3f} µs"),
    ):
        worst, typical = max(figures, key=lambda name: abs(figures[name])), median(figures.values())
        print(f"- {title}: worst {shown.format(figures[worst])} ({worst}), median {shown.format(typical)}")


def print_strays(load, repeats):
    """Nine repeats say little of how often a scattered call's median strays."""
    timings = [opbench.bench(load.call) for _ in range(repeats)]
    centre, samples = median(each.median_us for each in timings), median(len(each.samples_us) for each in timings)
    distances = [abs(each.median_us - centre) for each in timings]
    print(
        f"- {repeats} more repeats of {load.name}, of {samples:.0f} samples each: "
        f"{sum(each > 0.05 for each in distances)} past 0.05 µs, and {max(distances):.3f} µs at worst"
    )


@click.command(help=__doc__)
@click.option("--peers", default="do_bench,do_bench_cudagraph,torch.utils.benchmark,nvbench", show_default=True)
@click.option("--cases", default=200, show_default=True, help="Cases in the sweep.")
@click.option("--nvbench-timeout", default=0.5, show_default=True, help="Seconds for each workload.")
def main(peers, cases, nvbench_timeout):
    if not torch.cuda.is_available():
        print("this needs an NVIDIA GPU", file=sys.stderr)
        sys.exit(3)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}\n")
    loads, readings = workloads(), {}
    for name, (repeats, timer) in TIMERS.items():
        if name in ("opbench", "do_bench", *peers.split(",")):
            timer(loads[0].call)
            # Work on an unjoined stream cannot be captured in a graph.
            usable = [load for load in loads if not ("graph" in name and "side stream" in load.name)]
            readings[name] = {load.name: read(timer, repeats, load.call) for load in usable}
    if "nvbench" in peers:
        readings["nvbench"] = read_nvbench(nvbench_timeout)
    print(f"| µs ±largest distance of a repeat (wall time) | {' | '.join(readings)} |\n|---|{'---:|' * len(readings)}")
    for load in loads:
        print(f"| {load.name} | {' | '.join(cell(each.get(load.name)) for each in readings.values())} |")
    print()
    print_targets(loads, readings)
    print_strays(next(load for load in loads if load.name.startswith("add")), repeats=200)
    ours, theirs = compare_sweeps(cases)
    print(f"- a sweep of {cases} cases: {ours:.2f} s to do_bench's {theirs:.2f} s, so {ours / theirs:.2f} (target 0.5)")
    print(f"- from an illegal access to the next job (target 1 s): {max(time_recovery()):.2f} s at worst")


if __name__ == "__main__":
    main()
