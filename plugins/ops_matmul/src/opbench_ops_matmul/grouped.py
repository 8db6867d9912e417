"""The op `grouped_matmul`: each expert's rows of x times that expert's weight."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from opbench import Case, Expected, Op, Work
from opbench_ops_matmul import backward, options, products, routing
from opbench_ops_matmul.dense import TRITON_HINT
from opbench_ops_matmul.routing import SHAPE
from opbench_ops_matmul.tiers import BLOCK, TIERS, Operand, Tier, arguments, operand_bytes, tier_of, weight_bytes

_OPTIONAL_TIERS = ("W8A8_FP8", "W4A8", "W4A4_MXFP4")
"""Each is a feature, since a backend that does not know one would take it for another."""
FEATURES = options.FEATURES | {name: functools.partial(options.has_tier, name) for name in _OPTIONAL_TIERS}
_ROWS_AT_ONCE = 2**13
_PRESETS: dict[str, list[dict[str, Any]]] = {
    "smoke": [{SHAPE: [19, 72, 40, 5, 2]}, {SHAPE: [3, 33, 17, 9, 1], "routing": "skewed"}],
    "standard": [
        {SHAPE: [2048, 4096, 4096, 8, 8]},
        {SHAPE: [[1024, 1536, 3200, 128, 16], [8192, 2048, 1408, 64, 6]], "routing": ["uniform", "skewed"]},
    ],
    "odd": [
        {SHAPE: [[0, 64, 48, 4, 2], [5, 0, 48, 3, 1], [5, 64, 0, 3, 1], [1, 1, 1, 1, 1], [70, 129, 67, 3, 2]]},
        {SHAPE: [[2, 48, 80, 37, 3], [150, 208, 272, 7, 3]], "routing": "skewed"},
    ],
    "options": [
        {SHAPE: [[0, 64, 48, 4, 2], [9, 136, 144, 11, 2]], "routing": "skewed", "bias": True, "weight_layout": "NK"},
    ],
    **routing.MODEL_PRESETS,
}


def grouped_matmul(
    x: torch.Tensor,
    weight: torch.Tensor,
    offsets: torch.Tensor,
    x_scale: torch.Tensor | None = None,
    weight_scale: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """Each expert's rows of x times that expert's weight, plus its bias."""
    return by_expert(products.plain_product, *operands(x, weight, x_scale, weight_scale), offsets, bias)


def operands(
    x: torch.Tensor, weight: torch.Tensor, x_scale: torch.Tensor | None, weight_scale: torch.Tensor | None
) -> tuple[Operand, Operand]:
    """The activations and the weight of a grouped product, as operands.

    A weight with scales beside an `x` without them is the dynamic tier.
    """
    dynamic = x_scale is None and weight_scale is not None
    rows = Operand.quantized(x, TIERS["W8A8"]) if dynamic else Operand(x, x_scale)
    return rows, Operand.of_weight(weight, weight_scale)


def by_expert(
    product: Callable[[Operand, Operand, torch.Tensor | None], torch.Tensor],
    x: Operand,
    weight: Operand,
    offsets: torch.Tensor,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """Applies `product` to each expert's rows, weight and bias, and joins the results."""
    sizes = [rows.stop - rows.start for _, rows in _groups(offsets)]
    # Indexed one at a time, each expert's gradient would be as large as all of them.
    parts, weights = x.values.split(sizes), weight.values.unbind()
    results = [
        product(
            x.take(rows)._replace(values=parts[expert]),
            weight.take(expert)._replace(values=weights[expert]),
            None if bias is None else bias[expert],
        )
        for expert, rows in _groups(offsets)
        if sizes[expert] or not (expert or len(x.values))
    ]
    return torch.cat(results)


def expert_of_each_row(offsets: torch.Tensor, row_count: int) -> torch.Tensor:
    """Which expert each row belongs to, found without waiting for the device."""
    rows = torch.arange(row_count, dtype=offsets.dtype, device=offsets.device)
    return torch.searchsorted(offsets.contiguous(), rows, right=True)


def _groups(offsets: torch.Tensor) -> Iterator[tuple[int, slice]]:
    return enumerate(itertools.starmap(slice, itertools.pairwise([0, *offsets.tolist()])))


def _inputs(case: Case) -> dict[str, torch.Tensor]:
    options.require_pass(case)
    offsets = routing.chosen_experts(case).flatten().bincount(minlength=case["experts"]).cumsum(0).int()
    x = case.randn(case["num_tokens"] * case["top_k"], case["hidden_size"])
    # An expert at a time, since values are drawn and quantised in fp32.
    drawn = (case.randn(case["hidden_size"], case["moe_inter"], vary=False) for _ in range(case["experts"]))
    if tier_of(case).format:
        both = _quantized(case, x, drawn, offsets)
    else:
        both = {"x": x, "weight": options.laid_out(case, torch.stack(list(drawn)))}
    bias = options.drawn_bias(case, case["hidden_size"], case["experts"], case["moe_inter"])
    return {**both, "offsets": offsets, **bias}


def _quantized(
    case: Case, x: torch.Tensor, drawn: Iterator[torch.Tensor], offsets: torch.Tensor
) -> dict[str, torch.Tensor]:
    tier, sample = tier_of(case), products.rows_for_error(len(x) if case.input_set == "plain" else 0, x.device)
    weights, compared = [], []
    for weight, (_, rows) in zip(drawn, _groups(torch.searchsorted(sample, offsets)), strict=True):
        weights.append(Operand.in_int4(weight.mT) if tier.int4_weight else Operand.quantized(weight.mT, tier, BLOCK))
        some = x[sample[rows]]
        compared.append(products.both_products(some, weight.mT, (Operand.quantized(some, tier), weights[-1])))
    products.record_quant_error(case, compared)
    stacked = Operand(*map(torch.stack, zip(*weights, strict=True)))
    if tier.dynamic:
        return arguments(Operand(x), stacked, tier)
    pieces = (Operand.quantized(piece, tier) for piece in x.split(_ROWS_AT_ONCE))
    return arguments(Operand(*map(torch.cat, zip(*pieces, strict=True))), stacked, tier)


def _truth(case: Case, given: dict[str, Any]) -> Expected:
    inputs = backward.detached(given)
    offsets = inputs["offsets"].contiguous()
    x, weight = operands(inputs["x"], inputs["weight"], inputs.get("x_scale"), inputs.get("weight_scale"))
    rows, values = _sampled_products(case, x, weight, offsets)
    slack = products.row_slack(case, values)
    if "bias" in inputs:
        values += inputs["bias"][expert_of_each_row(offsets, len(x.values))[rows]]

    def gradients(incoming: torch.Tensor) -> dict[str, Expected]:
        groups = [part for _, part in _groups(offsets)]
        checked, d_x = _sampled_products(case, Operand(incoming), Operand(inputs["weight"]), offsets)
        parts = [groups[expert] for expert in backward.experts_to_check(inputs["weight"])]
        d_weight = torch.stack([inputs["x"][part].mT @ incoming[part].double() for part in parts])
        return {
            "x": products.expected(d_x, checked, len(incoming)),
            "weight": backward.of_experts(d_weight, inputs["weight"]),
            "bias": Expected(torch.stack([incoming[part].sum(0, dtype=torch.float64) for part in groups])),
        }

    return backward.with_gradients(case, products.expected(values, rows, len(x.values), slack), gradients)


def _sampled_products(
    case: Case, x: Operand, weight: Operand, offsets: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The rows that are worth checking, and their products in float64."""
    rows = products.rows_to_check(case, x.values, x.values.shape[1], weight.values.shape[1])
    values = torch.empty(len(rows), weight.values.shape[1], dtype=torch.float64, device=rows.device)
    for expert, part in _groups(torch.searchsorted(rows, offsets)):
        if part.stop > part.start:
            values[part] = products.wide_product(x.take(rows[part]), weight.take(expert))
    return rows, values


def _work(case: Case, inputs: dict[str, Any]) -> Work:
    tier, rows, depth, columns = tier_of(case), len(inputs["x"]), case["hidden_size"], case["moe_inter"]
    used = routing.record_groups(case, [part.stop - part.start for _, part in _groups(inputs["offsets"])])
    x_bytes = operand_bytes(case, Tier(None) if tier.dynamic else tier, rows, depth)
    forward = Work(
        flops=2 * rows * depth * columns,
        read_bytes=x_bytes + used * weight_bytes(case, tier, columns, depth) + inputs["offsets"].nbytes,
        write_bytes=rows * columns * case.itemsize,
        dtype=tier.format,
    )
    gradients = sum(inputs[name].nbytes for name in options.DIFFERENTIABLE if name in inputs)
    bias = case["bias"] * used * columns * case.itemsize
    return backward.product_work(case, forward, bias_bytes=bias, gradient_bytes=gradients)


OP = Op(
    name="grouped_matmul",
    description="Multiplies each expert's rows of x by that expert's weight, as a mixture-of-experts layer does.",
    aliases=("gmm",),
    params={
        "num_tokens": 1024,
        "hidden_size": 1536,
        "moe_inter": 3200,
        "experts": 128,
        "top_k": 16,
        "routing": "uniform",
        "quant_algo": "NO_QUANT",
        **options.PARAMS,
    },
    added_params=options.PARAMS,
    features=FEATURES,
    choices={
        "routing": routing.ROUTINGS,
        "quant_algo": ("NO_QUANT", "W8A8_DYNAMIC", "W8A8_MXFP8", "W8A8_FP8_BLOCK", *_OPTIONAL_TIERS),
        **options.CHOICES,
    },
    dtypes=("bf16", "fp16", "fp32"),
    inputs=_inputs,
    reference=grouped_matmul,
    truth=_truth,
    differentiable=options.DIFFERENTIABLE,
    work=_work,
    resolve=lambda params: options.resolved(routing.checked(params)),
    presets=_PRESETS,
    axis="num_tokens",
    key_aliases={"quant": "quant_algo"},
    ignored_keys=("group_list",),
    install_hints={"triton": TRITON_HINT},
)
