"""Inputs that no hazard holds attention to, with values that our own kernels must get right.

The check allows each score its fp32 rounding, so past 2^21 it takes any weights. Here no rounding changes a weight.
"""

import torch

from opbench.sdk import registry, relative_distance
from support.attention import FA, call, case_of, sized

_LARGE = 2.0**13


def one_key_wins(q, k, **rest):
    return {"q": q * _LARGE, "k": k * _LARGE, **rest}


def keys_tie_far_above_zero(q, k, **rest):
    q, k = torch.zeros_like(q), k.clone()
    q[..., 0] = k[..., 0] = 2 * _LARGE
    return {"q": q, "k": k, **rest}


def keys_tie_far_below_zero(**inputs):
    inputs = keys_tie_far_above_zero(**inputs)
    return inputs | {"q": -inputs["q"]}


def keys_tie_at_millions(**inputs):
    inputs = keys_tie_far_above_zero(**inputs)
    return inputs | {"q": inputs["q"] / 16}


def lengths_out_of_range(**inputs):
    lengths = torch.tensor([2**31 - 1, -(2**31)], dtype=torch.int32, device=inputs["q"].device)
    return inputs | {"mask": "key_prefix", "lengths": lengths}


EXTREMES = [one_key_wins, keys_tie_far_above_zero, keys_tie_far_below_zero, keys_tie_at_millions, lengths_out_of_range]


def assert_right(extreme, backend, device, **params):
    """Holds a batch of two against the reference in float64."""
    op, case = registry().op(FA), case_of(FA, params, device=device, mode="fwd_bwd")
    inputs = extreme(**op.inputs(case))
    incoming = case.randn(inputs["q"].shape) / 16  # dK must fit fp16.

    def passes(attend, dtype):
        leaves = {name: inputs[name].detach().to(dtype).requires_grad_() for name in "qkv"}
        output = attend(**inputs | leaves)
        gradients = torch.autograd.grad(output, [*leaves.values()], incoming.to(dtype))
        return {"output": output.detach(), **dict(zip("qkv", gradients, strict=True))}

    got, true = passes(lambda **given: call(FA, backend, case, given), case.dtype), passes(op.reference, torch.float64)
    assert all(each.isfinite().all() for each in got.values())
    # These are zero, as sums of huge terms that cancel.
    if extreme is one_key_wins:
        del got["q"], got["k"]
    elif extreme is not lengths_out_of_range:
        got["q"], true["q"] = got["q"][..., 1:], true["q"][..., 1:]
    errors = {name: relative_distance(got[name].double(), true[name]) for name in got}
    assert max(errors.values()) < max(torch.finfo(case.dtype).eps, 1e-5), errors


def assert_takes_projected_heads(backend, device, dtype):
    """Parts of one projection give what packed copies give, and results that lie token by token as they do."""
    case = case_of(FA, sized(2, 4, 2, 70, 70, 16, causal=True, dtype=dtype), device=device, mode="fwd_bwd")
    *projected, incoming = case.randn(2, 70, 12, 16).transpose(1, 2).split([4, 2, 2, 4], 1)

    def passes(lay_out):
        leaves = [lay_out(each).requires_grad_() for each in projected]
        output = call(FA, backend, case, {**dict(zip("qkv", leaves, strict=True)), "causal": True})
        return output, *torch.autograd.grad(output, leaves, lay_out(incoming))

    for strided, packed in zip(passes(torch.detach), passes(torch.Tensor.contiguous), strict=True):
        assert torch.equal(strided, packed)
        assert strided.transpose(1, 2).is_contiguous()


if __name__ == "__main__":
    assert_takes_projected_heads("triton", "cpu", "fp16")
    # For Triton's interpreter. Its products round by their shape, so the two passes would not agree on `one_key_wins`.
    for each in EXTREMES[1:]:
        assert_right(each, "triton", "cpu", dtype="fp16", **sized(2, 2, 1, 3, 1030, 16))
