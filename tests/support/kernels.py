"""Small ops, with honest kernels that must pass the check and subtly wrong ones that must fail it."""

from typing import NamedTuple

import torch
from torch.nn import functional

from opbench import Op

DTYPES = ("fp32", "fp16", "bf16")


def _op(name, reference, differentiable=("x",), **shapes):
    def inputs(case):
        return {argument: case.randn(*shape) for argument, shape in shapes.items()}

    return Op(name=name, dtypes=DTYPES, inputs=inputs, reference=reference, differentiable=differentiable)


def attention(x, k, v, diagonal=0, scale=32**-0.5):
    hidden = ~torch.ones(len(x), len(k), dtype=torch.bool, device=x.device).tril(diagonal)
    return (x @ k.T * scale).masked_fill(hidden, -torch.inf).softmax(-1) @ v


def rms(x, weight, eps=1e-6, count=None):
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) / (count or x.shape[-1]) + eps) * weight


SOFTMAX = _op("softmax", lambda x: x.softmax(-1), x=(33, 1000))
PRODUCT = _op("product", lambda x, y: x @ y, ("x", "y"), x=(33, 1030), y=(1030, 35))
SUM = _op("sum", lambda x: x.sum(-1), x=(33, 4099))
CUMSUM = _op("cumsum", lambda x: x.cumsum(-1), x=(9, 1000))
GELU = _op("gelu", lambda x: functional.gelu(x), x=(33, 257))
ATTENTION = _op("attention", attention, ("x", "k", "v"), x=(70, 32), k=(70, 32), v=(70, 32))


class Kernel(NamedTuple):
    op: Op | str
    function: object
    dtypes: tuple[str, ...] = DTYPES
    modes: tuple[str, ...] = ("fwd",)

    @property
    def case(self):
        return {"rows": 33, "cols": 257} if isinstance(self.op, str) else {}


def in_fp32(function):
    """As kernels do: load, compute in fp32, round once."""

    def kernel(x, **others):
        wide = {name: each.float() if torch.is_tensor(each) else each for name, each in others.items()}
        return function(x.float(), **wide).to(x.dtype)

    return kernel


def changed(result, index, value):
    result = result.clone()
    result[index] = value
    return result


def scaled_gradient(tensor, factor):
    return tensor.detach() + (tensor - tensor.detach()) * factor


def stepwise_product(x, y, accumulator):
    total = 0
    for start in range(0, len(y), 16):
        total = (total + x[:, start : start + 16].float() @ y[start : start + 16].float()).to(accumulator)
    return total.to(x.dtype)


def tf32(tensor):
    return ((tensor.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def online_softmax(x, rescale=True):
    highest, total = torch.full_like(x[:, :1], -torch.inf), 0
    for block in x.split(128, -1):
        raised = torch.maximum(highest, block.amax(-1, keepdim=True)).detach()
        total = total * ((highest - raised).exp() if rescale else 1) + (block - raised).exp().sum(-1, keepdim=True)
        highest = raised
    return (x - highest).exp() / total


def flash_style_attention(x, k, v):
    hidden = ~torch.ones(len(x), len(k), dtype=torch.bool, device=x.device).tril()
    scores = (x.float() @ k.float().T * 32**-0.5).masked_fill(hidden, -torch.inf)
    weights = (scores - scores.amax(-1, keepdim=True).detach()).exp()
    return (weights.to(x.dtype).float() @ v.float() / weights.sum(-1, keepdim=True)).to(x.dtype)


def layer(x, weight, bias, eps, correction=0):
    return (x - x.mean(-1, keepdim=True)) * torch.rsqrt(
        x.var(-1, keepdim=True, correction=correction) + eps
    ) * weight + bias


def one_pass_layer(x, weight, bias, eps):
    mean = x.mean(-1, keepdim=True)
    return (x - mean) * torch.rsqrt(x.square().mean(-1, keepdim=True) - mean.square() + eps) * weight + bias


def rms_rounded_before_weight(x, weight, eps):
    return rms(x.float(), 1, eps).to(x.dtype) * weight


def rms_without_gradient_of_scale(x, weight, eps):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps).detach() * weight


def rms_missing_last_row_in_weight_gradient(x, weight, eps):
    return torch.cat([rms(x[:-1], weight, eps), rms(x[-1:], weight.detach(), eps)])


BOTH, BACKWARD = ("fwd", "bwd"), ("bwd",)

HONEST = {
    "rms_norm in fp32": Kernel("rms_norm", in_fp32(rms), modes=BOTH),
    "rms_norm rounded before its weight": Kernel("rms_norm", rms_rounded_before_weight, modes=BOTH),
    "layer_norm in two passes": Kernel("layer_norm", in_fp32(layer), modes=BOTH),
    "layer_norm in one pass": Kernel("layer_norm", in_fp32(one_pass_layer), modes=BOTH),
    "online softmax": Kernel(SOFTMAX, in_fp32(online_softmax), modes=BOTH),
    "softmax by exp2": Kernel(
        SOFTMAX,
        in_fp32(
            lambda x: (
                (e := torch.exp2((x - x.amax(-1, keepdim=True).detach()) * 1.4426950408889634))
                / e.sum(-1, keepdim=True)
            )
        ),
        modes=BOTH,
    ),
    "product in steps": Kernel(PRODUCT, lambda x, y: stepwise_product(x, y, torch.float32)),
    "product in reverse": Kernel(PRODUCT, in_fp32(lambda x, y: x.flip(1) @ y.flip(0)), modes=BOTH),
    "sum in blocks": Kernel(SUM, in_fp32(lambda x: sum(block.sum(-1) for block in x.split(64, -1))), modes=BOTH),
    "cumsum as a product": Kernel(CUMSUM, in_fp32(lambda x: x @ x.new_ones(1000, 1000).triu()), modes=BOTH),
    "gelu by erf": Kernel(GELU, in_fp32(lambda x: 0.5 * x * (1 + torch.erf(x * 0.5**0.5))), modes=BOTH),
    "attention with rounded weights": Kernel(ATTENTION, flash_style_attention, modes=BOTH),
}

WRONG = {
    "zeros": Kernel(SOFTMAX, lambda x: torch.zeros_like(x)),
    "the unchanged input": Kernel(GELU, lambda x: x.clone()),
    "one stale element": Kernel("rms_norm", in_fp32(lambda x, **rest: changed(rms(x, **rest), (17, 200), x[17, 200]))),
    "one NaN": Kernel(GELU, lambda x: changed(functional.gelu(x), (32, 256), torch.nan)),
    "one infinity": Kernel(SUM, lambda x: changed(x.sum(-1), 5, torch.inf)),
    "an unwritten tail tile": Kernel(PRODUCT, lambda x, y: changed(x @ y, (..., slice(32, None)), 0)),
    "a dropped tail of the reduction": Kernel(PRODUCT, lambda x, y: x[:, :1024] @ y[:1024]),
    "a dropped last term": Kernel(SUM, lambda x: x[:, :-1].sum(-1)),
    "a first term counted twice": Kernel(SUM, in_fp32(lambda x: x.sum(-1) + x[:, 0]), ("fp32", "fp16")),
    "accumulation in bf16": Kernel(PRODUCT, lambda x, y: stepwise_product(x, y, torch.bfloat16)),
    "accumulation in fp16": Kernel(PRODUCT, lambda x, y: stepwise_product(x, y, torch.float16), ("fp32", "fp16")),
    "TF32 for fp32": Kernel(PRODUCT, lambda x, y: tf32(x) @ tf32(y), ("fp32",)),
    "bf16 for fp16": Kernel(GELU, lambda x: functional.gelu(x.bfloat16()).to(x.dtype), ("fp32", "fp16")),
    "the wrong dtype": Kernel(GELU, lambda x: functional.gelu(x.double())),
    "the wrong shape": Kernel(SUM, lambda x: x.sum(-1, keepdim=True)),
    "the wrong epsilon": Kernel("rms_norm", in_fp32(lambda x, weight, eps: rms(x, weight, 1e-5))),
    "no epsilon": Kernel("rms_norm", in_fp32(lambda x, weight, eps: rms(x, weight, 0))),
    "a mean over the padded width": Kernel("rms_norm", in_fp32(lambda x, **rest: rms(x, **rest, count=272))),
    "a shifted weight": Kernel(
        "rms_norm", in_fp32(lambda x, weight, eps: rms(x, changed(weight, -1, weight[-2]), eps))
    ),
    "the unbiased variance": Kernel(
        "layer_norm", in_fp32(lambda x, **rest: layer(x, **rest, correction=1)), ("fp32", "fp16")
    ),
    "no bias in the last column": Kernel(
        "layer_norm",
        in_fp32(lambda x, weight, bias, eps: layer(x, weight, changed(bias, -1, 0), eps)),
        ("fp32", "fp16"),
    ),
    "a mask that shows one key too many": Kernel(ATTENTION, lambda x, k, v: attention(x, k, v, diagonal=1)),
    "the wrong attention scale": Kernel(ATTENTION, lambda x, k, v: attention(x, k, v, scale=36**-0.5)),
    "padding counted in a softmax": Kernel(SOFTMAX, lambda x: functional.pad(x, (0, 24)).softmax(-1)[:, :1000]),
    "an online softmax that never rescales": Kernel(SOFTMAX, in_fp32(lambda x: online_softmax(x, rescale=False))),
    "an exclusive scan": Kernel(CUMSUM, in_fp32(lambda x: x.cumsum(-1) - x)),
    "gelu by tanh": Kernel(GELU, lambda x: functional.gelu(x, approximate="tanh"), ("fp32",)),
    "gelu by a sigmoid": Kernel(GELU, in_fp32(lambda x: x * torch.sigmoid(1.702 * x))),
    "a gradient without its second term": Kernel("rms_norm", in_fp32(rms_without_gradient_of_scale), modes=BACKWARD),
    "a weight gradient that misses a row": Kernel(
        "rms_norm", in_fp32(rms_missing_last_row_in_weight_gradient), modes=BACKWARD
    ),
    "a gradient 3% too large": Kernel(GELU, lambda x: functional.gelu(scaled_gradient(x, 1.03)), modes=BACKWARD),
    "a missing gradient": Kernel(PRODUCT, lambda x, y: x @ y.detach(), modes=("bwd", "fwd_bwd")),
}
