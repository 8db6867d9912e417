"""Runs suites of memory-bound ops, and holds our best kernel against its best peer and a copy of as many bytes.

python tests/bench/against_copy.py tests/bench/norm.toml
"""

import functools
import sys
from collections import defaultdict

import torch

import opbench

OURS = ("triton", "tilelang", "cuembed")


@functools.cache
def copy_us(moved_bytes):
    source = torch.randint(256, (moved_bytes // 2,), dtype=torch.uint8, device="cuda")
    target = torch.empty_like(source)
    return opbench.bench(lambda: target.copy_(source)).median_us


def ratios(rows):
    """The speed of our fastest correct kernel over the fastest correct peer's, and over a copy's."""
    timed = [row for row in rows if row.correct and row.time_us]
    ours = min((row.time_us for row in timed if row.backend in OURS), default=None)
    peer = min((row.time_us for row in timed if row.backend not in OURS), default=None)
    if ours is None:
        return ["–", "–"]
    return [f"{peer / ours:.2f}" if peer else "–", f"{copy_us(timed[0].work.moved_bytes) / ours:.2f}"]


def print_table(results):
    """In Markdown, with times in µs."""
    contests = defaultdict(dict)
    for row in results:
        contests[row.op, opbench.format_case(row.case), row.mode][row.backend] = row
    backends = list(dict.fromkeys(row.backend for row in results))
    lines = [["op", "case", "mode", *backends, "× best peer", "× copy"], ["---"] * 3 + ["---:"] * (len(backends) + 2)]
    for contest, rows in contests.items():
        times = [f"{rows[name].time_us:.1f}" if rows[name].time_us else rows[name].status for name in backends]
        lines.append([*contest, *times, *ratios(rows.values())])
    print(*(f"| {' | '.join(cells)} |" for cells in lines), sep="\n")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    results = opbench.run(suite=sys.argv[1:])
    print_table(results)
    sys.exit(opbench.exit_code(results))
