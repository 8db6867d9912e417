import math

import pytest
import torch

import opbench
from support.datasets import inputs_of, op_named, verdict, work_of


def test_signatures_are_the_schemas():
    assert op_named("aten::add").signatures == {
        "Tensor": "add_Tensor(self: Tensor, other: Tensor, *, alpha: Scalar = 1) -> Tensor",
        "Scalar": "add_Scalar(self: Tensor, other: Scalar, alpha: Scalar = 1) -> Tensor",
    }
    assert op_named("aten::sort").signatures["default"] == (
        "sort(self: Tensor, dim: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]"
    )


def test_mutations_are_declared():
    assert (op_named("aten::add_").mutates, op_named("aten::rrelu_with_noise").mutates) == (("self",), ("noise",))
    assert (op_named("aten::copy_").mutates, op_named("aten::copy_").outputs) == ((), ("self",))
    assert op_named("aten::add").mutates == ()


@pytest.mark.parametrize(("layout", "strides"), [("contiguous", (5, 1)), ("transposed", (1, 3)), ("sliced", (11, 2))])
def test_layouts_change_strides_and_not_values(layout, strides):
    x = inputs_of("aten::cos", shape=[3, 5], layout=layout)["self"]
    assert x.stride() == strides
    assert torch.equal(x, inputs_of("aten::cos", shape=[3, 5])["self"])


@pytest.mark.parametrize(
    ("name", "params", "counts"),
    [
        ("add", {"shape": [4, 8], "broadcast": "row"}, (64, 160, 128)),
        ("eq", {"shape": [4, 8], "overload": "Scalar", "dtype": "fp16"}, (32, 64, 32)),
        ("mm", {"m": 2, "n": 3, "k": 5}, (60, 100, 24)),
        ("sum", {"shape": [4, 8]}, (32, 128, 4)),
        ("t", {}, (0, 0, 0)),
        ("contiguous", {"shape": [4, 8]}, (0, 128, 128)),
        ("contiguous", {"shape": [4, 8], "layout": "contiguous"}, (0, 0, 0)),
        ("zeros_like", {"shape": [4, 8]}, (0, 0, 128)),
        ("empty_strided", {}, (0, 0, 0)),
        ("copy_", {"shape": [4, 8]}, (0, 128, 128)),
    ],
)
def test_work_counts(name, params, counts):
    work = work_of(f"aten::{name}", **params)
    assert (work.flops, work.read_bytes, work.write_bytes) == counts


def test_a_row_that_is_picked_twice_is_read_once():
    inputs = inputs_of("aten::embedding")
    rows = len(inputs["indices"].unique())
    assert rows < inputs["indices"].numel()
    assert work_of("aten::embedding").read_bytes == inputs["indices"].nbytes + rows * inputs["weight"][0].nbytes


def ties_reversed(self, dim, descending, stable=None):
    values, indices = self.flip(dim).sort(dim=dim, stable=True)
    return values, self.shape[dim] - 1 - indices


def first_of_each_tie(self, dim, descending):
    values = self.sort(dim).values
    return values, (self[:, None] == values[..., None]).byte().argmax(-1)


def test_only_a_stable_sort_keeps_the_order_of_ties():
    assert verdict("aten::sort", ties_reversed, input_set="ties").passed
    assert not verdict("aten::sort", ties_reversed, input_set="ties", overload="stable").passed
    assert "permutation" in verdict("aten::sort", first_of_each_tie, input_set="ties").reason


def test_argmax_gives_the_first_of_a_tie():
    def last(self, dim, keepdim):
        return self.shape[dim] - 1 - self.flip(dim).argmax(dim)

    assert verdict("aten::argmax", last).passed
    assert not verdict("aten::argmax", last, input_set="ties").passed


@pytest.mark.parametrize(
    ("name", "function", "reason"),
    [
        ("t", lambda self: self.clone().t(), "must be a view"),
        ("t", lambda self: self.t().contiguous(), "has strides"),
        ("clone", lambda self, **_: self, "shares memory"),
        ("contiguous", lambda self, **_: self.clone(), "has strides"),
        ("empty_strided", lambda size, stride, **more: torch.empty(size, **more), "has strides"),
        ("empty_strided", lambda size, stride, **_: torch.empty_strided(size, stride, dtype=torch.half), "has dtype"),
        ("resolve_conj", lambda self: self.conj().clone().conj(), "lazily"),
        ("cat", lambda tensors, dim: torch.cat(tensors, dim) * (1 + 2**-23), "values are wrong"),
    ],
)
def test_views_allocators_and_copies_are_more_than_close_values(name, function, reason):
    assert reason in verdict(f"aten::{name}", function).reason


def uniform(like):
    return torch.rand_like(like)


def repeating(like):
    return torch.rand(4096).repeat(like.numel())[: like.numel()].view_as(like)


def poisson_by_inversion(self, generator):
    below = torch.special.gammaincc(torch.arange(1.0, 40)[:, None, None], self)
    return (uniform(self) > below).sum(0).to(self.dtype)


def rrelu(self, noise, lower, upper, training, generator, draw=uniform):
    return self * noise.copy_(torch.where(self > 0, 1, lower + (upper - lower) * draw(self)))


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("bernoulli", lambda self: (uniform(self) < self).float()),
        ("exponential_", lambda self, lambd: self.copy_(-torch.log1p(-uniform(self)) / lambd)),
        ("poisson", poisson_by_inversion),
        ("rrelu_with_noise", rrelu),
    ],
)
def test_any_generator_may_draw_a_distribution(name, function):
    assert all(verdict(f"aten::{name}", function, seed=seed).passed for seed in range(3))


@pytest.mark.parametrize(
    ("name", "function", "reason"),
    [
        ("bernoulli", lambda self: self.round(), "wrong distribution"),
        ("bernoulli", lambda self: (uniform(self) < self**1.3).float(), "wrong distribution"),
        ("bernoulli", lambda self: self, "other than 0 and 1"),
        ("exponential_", lambda self, lambd: self.exponential_(1.1 * lambd), "wrong distribution"),
        ("exponential_", lambda self, lambd: self.copy_(-repeating(self).log() / lambd), "4096 apart"),
        ("exponential_", lambda self, lambd: self.copy_(self.exponential_(lambd).sort().values), "not independent"),
        ("poisson", lambda self, generator: self.round(), "wrong distribution"),
        ("poisson", lambda self, generator: torch.poisson(self) + 0.5, "not counts"),
        ("rrelu_with_noise", lambda **given: rrelu(**given, draw=lambda _: 0.5), "wrong distribution"),
    ],
)
def test_a_wrong_distribution_fails(name, function, reason):
    assert reason in verdict(f"aten::{name}", function).reason


@pytest.mark.parametrize("name", ["add", "bitwise_not", "masked_fill_", "t", "zeros"])
def test_no_dtype_is_checked_on_one_element_alone(name):
    op = op_named(f"aten::{name}")
    cases = [case for preset in op.presets.values() for case in preset]
    assert {case["dtype"][0] for case in cases if math.prod(case["shape"][0]) > 1} == set(op.dtypes)


GUARDED = """
    import math

    from opbench import Implementation, hookimpl

    KERNELS = {
        "rsqrt": (lambda self: 1 / self.sqrt(), lambda self: (self + 1e-9).rsqrt()),
        "log10": (lambda self: self.log2() * math.log10(2), lambda self: self.clamp(min=1e-9).log10()),
        "div": (lambda self, other: self * (1 / other), lambda self, other: self / (other + 1e-9)),
    }

    @hookimpl
    def opbench_implementations():
        floored = lambda self, other, rounding_mode: (self / other).floor()
        yield Implementation(op="aten::div", backend="floored", build=lambda _: floored)
        for op, kernels in KERNELS.items():
            for backend, kernel in zip(("right", "guarded"), kernels):
                yield Implementation(op=f"aten::{op}", backend=backend, build=lambda _, kernel=kernel: kernel)
"""


def test_an_epsilon_that_ordinary_inputs_hide_is_found(write):
    keys = {"shape": [[37, 129]], "dtype": "fp32", "check_only": True}
    ops, plugin = ["aten::rsqrt", "aten::log10", "aten::div"], write("guarded.py", GUARDED)
    rows = opbench.run(ops, backend="right,guarded", keys=keys, plugin=plugin, device="cpu")
    assert {(row.backend, row.status, row.hazard) for row in rows} == {
        ("right", "ok", None),
        ("guarded", "mismatch", "near_zero"),
    }


def test_an_exact_op_may_give_anything_where_a_hazard_makes_its_truth_nan(write):
    keys = {"shape": [[37, 129]], "dtype": "fp32", "overload": "Scalar_mode", "value": -2.0, "rounding_mode": "floor"}
    (row,) = opbench.run("aten::div", backend="floored", keys=keys, plugin=write("guarded.py", GUARDED), device="cpu")
    assert (row.status, row.limits) == ("ok", {})
