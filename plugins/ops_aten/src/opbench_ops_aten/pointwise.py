"""Ops that work element by element, and their gradients."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from opbench import Case, Check, Op, Trial
from opbench.sdk import exactly, rotate
from opbench_ops_aten import work_counts
from opbench_ops_aten.op_builder import NUMBERS, aten, shapes
from opbench_ops_aten.values import (
    BROADCASTS,
    Draw,
    between,
    divisors,
    given,
    near_zero,
    nonzero_steps,
    normal,
    partner,
    scalar,
    signs,
    sprinkled,
    steps,
    tensor,
    wide,
)

ELEMENTWISE = shapes(
    [37, 129],
    [[4096, 4096], [16, 128, 64, 250], [20, 3200, 515]],
    [[1025], [33, 7, 65], [19, 301], [], [4, 7, 5, 3, 29], [1, 4099], [0, 5]],
)

_SCALARS = (-0.999, 100.001, 0.001, -111.999)
_TWO_FORMS = "Tensor Scalar"


def _unary(name: str, formula: str, draw: Draw = normal, params: dict[str, Any] | None = None, **more: Any) -> Op:
    def arguments(case: Case) -> dict[str, object]:
        return {"self": tensor(case, draw), **given(case, *params or ())}

    return aten(name, formula, ELEMENTWISE, arguments, params=params, **more)


def _binary(
    name: str,
    formula: str,
    draws: tuple[Draw, Draw] = (normal, normal),
    *,
    second: str = "other",
    scalars: tuple[float, ...] = (),
    alpha: bool = False,
    **more: Any,
) -> Op:
    """`scalars` are the second operands of the `Scalar` overloads."""

    def arguments(case: Case) -> dict[str, object]:
        other = scalar(case, "value") if "Scalar" in case.get("overload", "") else partner(case, draws[1])
        return {"self": tensor(case, draws[0]), second: other} | ({"alpha": scalar(case, "alpha")} if alpha else {})

    options = {"broadcast": BROADCASTS, "value": scalars, "alpha": (-1.5, 1.0, 100.001, 0.001) if alpha else ()}
    return aten(name, formula, ELEMENTWISE, arguments, **_in_turn(options), **more)


def _in_turn(options: dict[str, tuple[Any, ...]]) -> dict[str, Any]:
    """`params` and `variants` from each parameter's values, of which the first is the default."""
    variants = rotate(options, count=4)
    return {"params": variants[0], "variants": variants}


def _division(name: str, formula: str) -> Op:
    def arguments(case: Case) -> dict[str, object]:
        # A rounded quotient jumps at whole numbers, so its operands are such that no dtype blurs the jump.
        draws = (steps, nonzero_steps) if case["overload"].endswith("mode") else (normal, divisors)
        other = case["value"] if "Scalar" in case["overload"] else partner(case, draws[1])
        return {"self": tensor(case, draws[0]), "other": other, **given(case, "rounding_mode")}

    def check(trial: Trial) -> Check:
        return exactly(trial) if "rounding_mode" in trial.inputs else trial.default_check()

    options = {"broadcast": BROADCASTS, "value": (-2.0, 0.5, 1.37, -0.37), "rounding_mode": ("floor", "trunc")}
    fields: dict[str, Any] = _in_turn(options) | {"check": check, "hazards": near_zero("other")}
    return aten(name, formula, ELEMENTWISE, arguments, overloads="Tensor Scalar Tensor_mode Scalar_mode", **fields)


def _power(case: Case) -> dict[str, object]:
    bases, exponents = between(0.25, 3), between(-2, 2)
    if case["overload"] == "Scalar":
        return {"self": abs(case["value"]), "exponent": tensor(case, exponents)}
    if case["overload"] == "Tensor_Scalar":
        return {"self": tensor(case, divisors if case["value"].is_integer() else bases), "exponent": case["value"]}
    return {"self": tensor(case, bases), "exponent": partner(case, exponents)}


def _gradient(name: str, formula: str, params: dict[str, Any] | None = None, **more: Any) -> Op:
    def arguments(case: Case) -> dict[str, object]:
        x = tensor(case, wide)
        offered = {"grad_output": tensor(case), "self": x, **given(case, *params or ())}
        if name == "log_sigmoid_backward":
            # The forward pass leaves exp(-|x|) here on a CPU, and nothing on a GPU.
            offered["buffer"] = torch.ops.aten.log_sigmoid_forward(x)[1]
        if name == "rrelu_with_noise_backward":
            slopes = case.rand(x.shape, low=case["lower"], high=case["upper"])
            offered |= {"noise": torch.where(x > 0, 1, slopes), "self_is_result": False}
        return offered

    return aten(name, formula, ELEMENTWISE, arguments, params=params, **more)


def _log_sigmoid_backward(grad_output: torch.Tensor, self: torch.Tensor, buffer: torch.Tensor) -> torch.Tensor:
    """From `self` alone: `buffer` is rounded to the case's dtype, and a kernel need not use it."""
    return grad_output * torch.sigmoid(-self)


def _prelu(case: Case) -> dict[str, object]:
    channels = case["shape"][1] if len(case["shape"]) > 1 and not case["shared"] else 1
    return {"self": tensor(case), "weight": case.randn(channels, vary=False)}


def _masked_fill(case: Case) -> dict[str, object]:
    number = scalar(case, "value")
    value = number if case["overload"] == "Scalar" else case.zeros().fill_(number)
    return {"self": tensor(case), "mask": partner(case, signs) > 0, "value": value}


def _masked_bytes(call: work_counts.Call) -> int:
    target = call.inputs["self"]
    return int(call.inputs["mask"].expand_as(target).sum()) * int(target.element_size())


def ops() -> Iterator[Op]:
    """The ops of this family."""
    yield _unary("acosh", "The inverse hyperbolic cosine.", between(1, 20))
    yield _unary("asin", "The inverse sine.", between(-1, 1))
    yield _unary("bitwise_not", "~self; for bool, not self.", dtypes=("int32", "int64", "int16", "bool"), exact=True)
    yield _unary("cos", "The cosine.", wide)
    yield _unary("cosh", "The hyperbolic cosine.", between(-4, 4))
    yield _unary("erfc", "1 - erf(self).")
    yield _unary("floor", "Rounds down to a whole number.", wide, exact=True)
    yield _unary("hardsigmoid", "clamp(self / 6 + 1 / 2, 0, 1).", wide, flops=4)
    yield _unary("i0", "The modified Bessel function of the first kind, of order 0.", between(-9, 9))
    yield _unary("log10", "The logarithm to base 10.", between(0.01, 20), hazards=near_zero("self"))
    yield _unary(
        "logit",
        "log(p / (1 - p)), where p is self, clamped to [eps, 1 - eps] if eps is given.",
        between(0.01, 0.99),
        {"eps": None},
        variants=[{}, {"eps": 0.125}],
        hazards=near_zero("self"),
        flops=3,
    )
    yield _unary("mish", "self * tanh(log(1 + exp(self))).", wide, flops=4)
    yield _unary("neg", "-self.", dtypes=NUMBERS, exact=True)
    yield _unary(
        "polygamma",
        "The n-th derivative of digamma.",
        between(0.75, 6),
        {"n": 1},
        variants=[{"n": n} for n in range(4)],
    )
    yield _unary("rsqrt", "1 / sqrt(self).", between(0.05, 20), hazards=near_zero("self"))
    yield _unary("sgn", "-1, 0 or 1 by the sign of self.", sprinkled(normal, 0), dtypes=NUMBERS, exact=True)
    yield _unary("silu", "self * sigmoid(self).", wide, flops=4)
    yield _unary("sin", "The sine.", wide)
    yield _unary("special_entr", "-self * log(self); 0 at 0, and -inf below.", sprinkled(between(0, 3), 0, -1), flops=2)
    yield _unary("square", "self * self.", dtypes=NUMBERS)

    arithmetic: dict[str, Any] = {"overloads": _TWO_FORMS, "scalars": _SCALARS, "dtypes": NUMBERS}
    yield _binary("add", "self + alpha * other.", alpha=True, flops=2, **arithmetic)
    yield _binary("add_", "self += alpha * other; returns self.", alpha=True, flops=2, **arithmetic)
    yield _binary("sub", "self - alpha * other.", alpha=True, flops=2, **arithmetic)
    yield _binary("rsub", "other - alpha * self.", alpha=True, flops=2, **arithmetic)
    yield _binary("mul", "self * other.", **arithmetic)
    yield _division("div", "self / other, rounded by rounding_mode if there is one.")
    yield _division("div_", "self /= other, rounded by rounding_mode if there is one; returns self.")
    yield _binary(
        "floor_divide",
        "floor(self / other).",
        (steps, nonzero_steps),
        overloads="default Scalar",
        scalars=(-2.0, 0.5, 4.0, -3.0),
        dtypes=NUMBERS,
        exact=True,
    )
    yield aten(
        "pow",
        "self to the power of exponent.",
        ELEMENTWISE,
        _power,
        overloads="Tensor_Tensor Tensor_Scalar Scalar",
        **_in_turn({"broadcast": BROADCASTS, "value": (2.5, 3.0, -0.5, -2.0)}),
    )
    comparison: dict[str, Any] = {"overloads": _TWO_FORMS, "scalars": (0.5, -1.25, 0.0, 2.0), "dtypes": NUMBERS}
    for name, sign in {"eq": "==", "gt": ">", "le": "<="}.items():
        yield _binary(name, f"self {sign} other, as bool.", (steps, steps), exact=True, **comparison)
    holed = sprinkled(normal, math.nan)
    yield _binary("fmax", "The larger of self and other; NaN only where both are.", (holed, holed), exact=True)
    yield _binary("heaviside", "0 below zero, 1 above, values at zero.", (steps, normal), second="values", exact=True)
    yield _binary("logaddexp2", "log2(2**self + 2**other).", (wide, wide), flops=5)
    yield aten(
        "prelu",
        "self where it is positive, else weight * self; weight has one value, or one for each index of dimension 1.",
        ELEMENTWISE,
        _prelu,
        params={"shared": False},
        variants=[{}, {}, {"shared": True}, {}],
    )
    yield aten(
        "masked_fill_",
        "Sets self to value where mask is true; returns self.",
        ELEMENTWISE,
        _masked_fill,
        overloads="Scalar Tensor",
        dtypes=NUMBERS,
        exact=True,
        flops=0,
        reads=work_counts.only("mask"),
        writes=_masked_bytes,
        **_in_turn({"broadcast": BROADCASTS, "value": _SCALARS}),
    )

    yield _gradient(
        "log_sigmoid_backward",
        "grad_output * sigmoid(-self). buffer is scratch from the forward pass, and may be empty.",
        reference=_log_sigmoid_backward,
        reads=work_counts.only("grad_output", "self"),
        flops=4,
    )
    yield _gradient("mish_backward", "grad_output times the derivative of mish at self.", flops=10)
    yield _gradient(
        "rrelu_with_noise_backward",
        "grad_output * noise in training; else grad_output, times (lower + upper) / 2 where self <= 0.",
        {"lower": 0.125, "upper": 0.375, "training": True},
        variants=[{}, {"training": False}, {"lower": 0.25, "upper": 0.875}, {"training": False, "upper": 0.5}],
        reads=lambda call: 2 * work_counts.only("self")(call),
    )
    yield _gradient(
        "softplus_backward",
        "grad_output * sigmoid(beta * self), or grad_output where beta * self > threshold.",
        {"beta": 1.0, "threshold": 20.0},
        variants=[{}, {"beta": 2.0, "threshold": 1.0}, {"beta": 0.5}, {"threshold": 2.0}],
        flops=5,
    )
