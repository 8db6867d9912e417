"""Times one kernel under five backend names, and prints how far apart their medians lie. They should tie."""

from pathlib import Path

import opbench

TWINS = [f"twin{number}" for number in range(5)]
SHAPES = [[16384, 128], [65536, 128], [4096, 4096], [16384, 4096]]


@opbench.hookimpl
def opbench_implementations():
    from opbench_triton.norm.function import build

    for name in TWINS:
        yield opbench.Implementation(op="rms_norm", backend=name, build=build)


if __name__ == "__main__":
    rows = opbench.run(
        "rms_norm", plugin=Path(__file__), backend=TWINS, mode=["fwd", "bwd"], keys={"rows.cols": SHAPES}
    )
    contests = {}
    for row in rows:
        contests.setdefault((row.case["rows"], row.case["cols"], row.mode), []).append(row.time_us)
    for (height, width, mode), times in contests.items():
        low, high = min(times), max(times)
        print(f"{height} × {width}, {mode}: {low:.2f} to {high:.2f} µs, {high / low - 1:.1%} apart")
