import torch
import triton
import triton.language as tl


@triton.jit
def softmax_rows(x, out, N, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    offsets = tl.program_id(0) * N + columns
    row = tl.load(x + offsets, mask=columns < N, other=-float("inf"))
    powers = tl.exp(row - tl.max(row))
    tl.store(out + offsets, powers / tl.sum(powers), mask=columns < N)


def setup(M=4096, N=4000, seed=0):
    torch.manual_seed(seed)
    x = torch.randn(M, N, device="cuda")
    return {"inputs": {"x": x, "out": torch.empty_like(x), "M": M, "N": N}, "outputs": ["out"]}


def run_kernel(x, out, M, N):
    softmax_rows[(M,)](x, out, N, BLOCK=triton.next_power_of_2(N))
