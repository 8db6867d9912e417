"""The delivery: a kernel file for the spec beside it."""


def run_kernel(x):
    denominator = x.abs().add_(1)
    return x / denominator
