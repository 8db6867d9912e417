"""Each outside library through opbench, beside a direct call of it: python tests/bench/direct_calls.py

The direct calls are timed with Triton's `do_bench`. Its events take a few microseconds, so the cases are long. By
default it loads the card for 125 ms on end, and the power limit can lower the clock after 50 ms. opbench rests the
card, so it is held against short bursts of `do_bench` with rests between them. Exits 1 if a pair is more than 5% apart.
"""

import functools
import statistics
import sys
import time

import flashinfer
import quack
import torch
from flash_attn.cute import flash_attn_func
from liger_kernel.transformers.functional import liger_rms_norm
from triton.testing import do_bench

import opbench

MOST_APART = 0.05
BURSTS, BURST_MS, REST_SECONDS = 5, 4, 0.1
HEADS = {"num_heads": 32, "num_kv_heads": 8, "head_dim": 128}


def randn(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def starts(count, step):
    return torch.arange(count + 1, dtype=torch.int32, device="cuda") * step


def workspace():
    return torch.zeros(128 * 2**20, dtype=torch.uint8, device="cuda")


def dense():
    q, k, v = (randn(2, 8192, heads, 128) for heads in (32, 8, 8))
    return lambda: flash_attn_func(q, k, v, causal=True)


def prefill():
    q, k, v = (randn(8 * 2048, heads, 128) for heads in (32, 8, 8))
    wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace())
    wrapper.plan(starts(8, 2048), starts(8, 2048), 32, 8, 128, causal=True, q_data_type=q.dtype)
    return lambda: wrapper.run(q, k, v)


def decode():
    q, cache = randn(128, 32, 128), (randn(128 * 256, 16, 8, 128), randn(128 * 256, 16, 8, 128))
    pages, full = torch.randperm(128 * 256, device="cuda").int(), torch.full((128,), 16, device="cuda").int()
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace(), use_tensor_cores=True)
    wrapper.plan(starts(128, 256), pages, full, 32, 8, 128, 16, q_data_type=q.dtype)
    return lambda: wrapper.run(q, cache)


def norm(function):
    return functools.partial(function, randn(65536, 8192), randn(8192), eps=1e-6)


NORMS = {
    "flashinfer": flashinfer.rmsnorm,
    "quack": quack.rmsnorm,
    "liger": lambda x, weight, eps: liger_rms_norm(x, weight, eps, casting_mode="gemma"),
}
CALLS = [
    ("flash_attention", "flash4", {**HEADS, "batch_size": 2, "q_len": 8192, "causal": True}, dense),
    ("varlen_attention", "flashinfer", {**HEADS, "batch_size": 8, "q_len": 2048, "lengths": "equal"}, prefill),
    ("paged_attention", "flashinfer", {**HEADS, "batch_size": 128, "kv_len": 4096, "lengths": "equal"}, decode),
    *(("rms_norm", name, {"rows": 65536, "cols": 8192}, functools.partial(norm, each)) for name, each in NORMS.items()),
]


def in_bursts(call):
    times = []
    for _ in range(BURSTS):
        time.sleep(REST_SECONDS)
        times += do_bench(call, warmup=0, rep=BURST_MS, return_mode="all")
    return statistics.median(times)


def main():
    misses = 0
    for op, backend, case, direct in CALLS:
        (row,) = opbench.run({op: case}, backend=backend, keys={"hazards": False})
        if not row.correct:
            sys.exit(f"{op} on {backend}: {row.status}: {row.reason}")
        call = direct()
        direct_us, on_end_us = 1000 * in_bursts(call), 1000 * do_bench(call, return_mode="median")
        print(f"{op:18} {backend:11} opbench {row.time_us:7.1f} µs   direct {direct_us:7.1f}   on end {on_end_us:7.1f}")
        misses += abs(row.time_us / direct_us - 1) > MOST_APART
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main())
