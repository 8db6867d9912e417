"""`opbench.check` in this process: its verdicts, its inputs, its counts and its errors."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional

import opbench
from opbench import BadInput, CheckFailed, Work
from opbench.functions.results import require_correct
from opbench.testing import check_kernel
from support.results import row as made_up_row

pytestmark = pytest.mark.usefixtures("here")

X = torch.randn(6, 32, generator=torch.Generator().manual_seed(0))
untimed = functools.partial(opbench.check, device="cpu", check_only=True, hazards=False)
timed = functools.partial(opbench.check, device="cpu", repeat=2, warmup=0, cache="warm", hazards=False)


def silu(x):
    return x * x.sigmoid()


def rows_of(n):
    return torch.randn(n, 32)


def test_a_sweep_gives_a_table_in_which_a_wrong_rival_is_only_a_row():
    def make(n, dtype):
        return rows_of(n).to(dtype)

    sweep = {"n": [2, 5], "dtype": torch.bfloat16}
    rows = timed(functional.silu, silu, inputs=make, sweep=sweep, mode="fwd,bwd", rivals={"relu": torch.relu})
    assert [(row.case["n"], row.mode, row.backend, row.status) for row in rows] == [
        (n, mode, backend, status)
        for n in (2, 5)
        for mode in ("fwd", "bwd")
        for backend, status in (("torch", "ok"), ("kernel", "ok"), ("relu", "mismatch"))
    ]
    assert (rows[1].op, rows[1].case["dtype"], rows[1].axis) == ("silu", "bf16", "n")
    assert rows[1].metrics["speedup"] == pytest.approx(rows[0].time_us / rows[1].time_us)
    assert "8 ok, 4 mismatch" in repr(rows)
    assert "2 ok" in rows[:2]._repr_html_()
    assert "Sizes varied: n." in repr(rows)
    assert "Sizes varied: none." in repr(
        opbench.check(torch.neg, torch.neg, torch.randn(4), hazards=False, check_only=True)
    )


def test_the_table_is_plain_text_where_a_notebook_asks_for_colour(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert "\x1b" not in repr(untimed(silu, silu, X))


class WrongGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return silu(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@pytest.mark.parametrize(
    ("kernel", "keys", "said"),
    [
        (lambda x: silu(x) * 1.001, {}, "values are wrong"),
        (lambda x: silu(X), {}, "scaled down"),
        (lambda x: silu(x.clamp(max=5)), {}, "large last row"),
        (WrongGradient.apply, {"mode": "bwd"}, "the gradient of x"),
        (lambda x: (silu(x), x), {}, r"output is missing; the call gave output\[0\], output\[1\]"),
        (lambda x: functional.silu(x, inplace=True), {}, "changed its argument x"),
        (lambda x: x.nothing(), {}, "AttributeError.*\n.*test_check.py"),
        (lambda x: silu(x.as_strided(x.shape, (32, 1))), {"hazards": True}, "on transposed inputs"),
    ],
)
def test_a_wrong_kernel_raises_and_leaves_the_arguments_alone(kernel, keys, said):
    given = X.clone()
    with pytest.raises(AssertionError, match=said) as raised:
        untimed(kernel, silu, given, **keys)
    assert [row.correct for row in raised.value.results] == [True, False]
    assert torch.equal(given, X)


def test_a_kernel_that_refuses_a_case_has_not_passed():
    def refusing(x):
        raise opbench.Unsupported("never")

    with pytest.raises(CheckFailed, match="unsupported"):
        untimed(refusing, silu, X)


def test_hazards_change_the_sizes_of_a_sweep_unless_they_are_declared_limits():
    def whole_tiles(x):
        return torch.cat([silu(x[: len(x) // 8 * 8]), x[len(x) // 8 * 8 :]])

    with pytest.raises(CheckFailed, match="n=1"):
        untimed(whole_tiles, silu, inputs=rows_of, sweep={"n": 8}, hazards=True)
    [_, row] = untimed(whole_tiles, silu, X[:0].new_ones(8, 4), hazards=True, limits={"size": "tiles of 8"})
    assert row.limits == {"size": "declared: tiles of 8"}


@pytest.mark.parametrize(
    ("hazard", "advised"), [("ragged", "raise for them"), ("held_result", "no caller uses it"), ("repeated", "wrong$")]
)
def test_a_limit_is_advised_only_as_far_as_the_kernel_could_keep_to_it(hazard, advised):
    with pytest.raises(CheckFailed, match=advised):
        require_correct([made_up_row(backend="kernel", status="mismatch", reason="wrong", hazard=hazard)])


def structured(n):
    angles = torch.arange(n * 4.0).view(n, 4).repeat(1, 2)
    mask = torch.full((n, 8), -torch.inf).triu(1)
    index = (torch.randn(n) * 2 + 8).long().clamp(min=0)
    return torch.randn(n, 8), angles.cos(), mask, torch.randn(n, 8).softmax(-1), index


@pytest.mark.parametrize("given", [False, True])
def test_floats_vary_while_tables_masks_probabilities_and_indices_stay_valid(given):
    seen = []

    def reference(x, cos, mask, odds, index):
        return x * cos + mask.exp() + odds + torch.arange(20)[index, None]

    def kernel(*arguments):
        seen.append([each.clone() for each in arguments])
        return reference(*arguments)

    torch.manual_seed(0)
    arguments = structured(16)
    untimed(kernel, reference, *arguments) if given else untimed(kernel, reference, inputs=structured, sweep={"n": 16})
    assert min(x.abs().max() for x, *_ in seen) < 0.1 < 10 < max(x.abs().max() for x, *_ in seen)
    for _, cos, mask, odds, index in seen:
        assert torch.equal(cos, arguments[1])
        assert torch.equal(mask, arguments[2])
        assert torch.allclose(odds.sum(-1), torch.ones(16))
        assert 1 < index.float().std() < 4


def test_what_runs_in_the_caller_leaves_its_generator_as_it_was():
    state = torch.get_rng_state()
    with pytest.raises(BadInput):
        untimed(silu, lambda x: None, inputs=rows_of, sweep={"n": 2})
    assert torch.equal(torch.get_rng_state(), state)


def test_only_the_arguments_with_requires_grad_get_gradients():
    def kernel(x, table):
        return x * table.detach()

    untimed(kernel, torch.mul, X.clone().requires_grad_(), X, mode="bwd")
    with pytest.raises(CheckFailed, match="the gradient of table"):
        untimed(kernel, torch.mul, X, X.clone(), mode="bwd")


def test_nested_and_keyword_arguments_arrive_as_they_were_made():
    def join(parts, *, scale):
        return torch.cat([parts["a"], *parts["rest"]]) * scale

    def make(shape):
        return {"parts": {"a": torch.randn(shape), "rest": [torch.randn(shape)]}, "scale": len(shape)}

    rows = untimed(join, join, inputs=make, sweep=[{"shape": (2, 3)}, {"shape": (4,)}], mode="bwd")
    assert [row.case["shape"] for row in rows[::2]] == [[2, 3], [4]]


def test_what_the_reference_changes_in_place_is_a_result():
    def reference(total, x):
        total += x

    untimed(lambda total, x: total.add_(x), reference, X, X + 1)
    with pytest.raises(CheckFailed, match="total: "):
        untimed(lambda total, x: total + x, reference, X, X + 1)


class Norm(nn.Module):
    def __init__(self, use=lambda weight: weight):
        super().__init__()
        self.weight, self.use = nn.Parameter(torch.ones(32)), use

    def forward(self, x):
        return functional.rms_norm(x, (32,), self.use(self.weight), 1e-6)


def test_modules_share_parameters_which_vary_and_get_gradients():
    reference = nn.RMSNorm(32, 1e-6)
    assert "low_precision_truth" not in untimed(Norm(), reference, X, mode="bwd")[1].flags
    with pytest.raises(CheckFailed, match="values are wrong"):
        untimed(Norm(lambda _: None), reference, X)
    with pytest.raises(CheckFailed, match=r"the gradient of self\.weight"):
        untimed(Norm(torch.Tensor.detach), reference, X, mode="bwd")
    assert reference.weight.requires_grad
    assert torch.equal(reference.weight, torch.ones(32))


class Tracking(nn.BatchNorm1d):
    """It assigns new buffers, where torch's changes its own."""

    def __init__(self, correction):
        super().__init__(32)
        self.correction = correction

    def forward(self, x):
        self.running_mean = self.running_mean.lerp(x.mean(0), 0.1)
        self.running_var = self.running_var.lerp(x.var(0, correction=self.correction), 0.1)
        self.num_batches_tracked += 1
        return functional.batch_norm(x, None, None, self.weight, self.bias, training=True)


def test_running_statistics_are_results():
    reference = nn.BatchNorm1d(32)
    assert all(row.correct for row in untimed(Tracking(correction=1), reference, X, mode="fwd,bwd"))
    with pytest.raises(CheckFailed, match=r"self\.running_var"):
        untimed(Tracking(correction=0), reference, X)
    with pytest.raises(BadInput, match="buffer running_mean"):
        untimed(nn.BatchNorm1d(32, track_running_stats=False), reference, X)
    assert reference.num_batches_tracked == 0


def test_a_module_is_the_reference_of_a_function_in_float64():
    layer = nn.Linear(32, 4)
    [_, row] = untimed(lambda x: x @ layer.weight.T + layer.bias, layer, X)
    assert (row.op, "low_precision_truth" in row.flags) == ("Linear", False)


def test_a_module_among_the_arguments_may_change_as_it_does_in_the_reference():
    norm = nn.BatchNorm1d(32)
    untimed(lambda norm, x: norm(x), lambda norm, x: norm(x), norm, X)
    with pytest.raises(CheckFailed, match=r"norm\.(running_mean|running_var|num_batches_tracked)"):
        untimed(lambda norm, x: (norm(x), norm(x))[0], lambda norm, x: norm(x), norm, X)
    assert norm.num_batches_tracked == 0


def test_the_callers_modes_are_set_aside_or_refused_and_its_generator_is_kept():
    state = torch.get_rng_state()
    with torch.inference_mode():
        assert untimed(silu, silu, X + 1, mode="bwd")[1].correct
    assert torch.equal(torch.get_rng_state(), state)
    with torch.autocast("cpu"), pytest.raises(BadInput, match="autocast"):
        untimed(silu, silu, X)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with pytest.raises(BadInput, match="default dtype"):
            untimed(silu, silu, inputs=rows_of, sweep={"n": 2})
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("function", "arguments", "counted"),
    [
        (torch.add, (X, X[0].clone().expand(6, 32)), {"read_bytes": X.nbytes + 128}),
        (torch.mul, (X, X), {"read_bytes": X.nbytes}),
        (lambda x, out: out.copy_(x.sin()), (X, X + 1), {"read_bytes": X.nbytes, "write_bytes": X.nbytes}),
        (lambda x, out: torch.sin(x, out=out), (X, X + 1), {"read_bytes": X.nbytes, "write_bytes": X.nbytes}),
        (lambda x, out: out.add_(x), (X, X + 1), {"read_bytes": 2 * X.nbytes, "write_bytes": X.nbytes}),
        (
            lambda cache, at, new: cache.index_put_((at,), new),
            (X, torch.tensor([3]), X[:1] + 1),
            {"read_bytes": 8 + 128, "write_bytes": 128},
        ),
        (lambda scale, x: x @ x.T * scale, (torch.tensor(2.0), X.bfloat16()), {"dtype": "bf16"}),
        (functional.scaled_dot_product_attention, (X[None, None],) * 3, {"flops": 4 * 6 * 6 * 32}),
        (
            functools.partial(functional.scaled_dot_product_attention, is_causal=True),
            (X[None, None], X[None, None, :4], X[None, None, :4]),
            {"flops": 4 * (1 + 2 + 3 + 4 + 4 + 4) * 32},
        ),
    ],
)
def test_work_counts_only_what_must_move(function, arguments, counted):
    work = timed(function, function, *arguments)[1].work
    assert {name: getattr(work, name) for name in counted} == counted


def test_work_is_counted_for_each_pass():
    a, b, out = 4 * 6 * 32, 4 * 32 * 5, 4 * 6 * 5
    flops = 2 * 6 * 32 * 5
    assert [row.work for row in timed(torch.mm, torch.mm, X, X[:5].T.clone(), mode="fwd,bwd,fwd_bwd")[1::2]] == [
        Work(flops=flops, read_bytes=a + b, write_bytes=out, dtype="fp32"),
        Work(flops=2 * flops, read_bytes=a + b + out, write_bytes=a + b, dtype="fp32"),
        Work(flops=3 * flops, read_bytes=a + b + out, write_bytes=a + b + out, dtype="fp32"),
    ]
    [_, gather] = timed(functional.embedding, functional.embedding, torch.tensor([1, 3]), X)
    assert gather.work == Work(read_bytes=2 * 8 + 2 * 4 * 32, write_bytes=2 * 4 * 32, dtype="fp32")


def test_an_op_that_declares_no_work_gets_it_counted():
    op = opbench.Op(name="twice", params={"n": 8}, inputs=lambda case: {"x": case.randn(8)}, reference=lambda x: x + x)
    row = check_kernel(lambda x: 2 * x, op, device="cpu", repeat=2, cache="warm", hazards=False)
    assert row.work == Work(read_bytes=32, write_bytes=32, dtype="fp32")


def test_the_gate_takes_the_run_and_the_hash_follows_the_code(tmp_path):
    def code(scale, sizes=2, **keys):
        return timed(lambda x: silu(x * scale), silu, inputs=rows_of, sweep={"n": sizes}, **keys)[1].code

    assert code(1, out=tmp_path / "before") == code(1, [2, 3]) != code(1.0)
    opbench.write_baseline([tmp_path / "before"], tmp_path / "baseline.json")
    with pytest.raises(CheckFailed) as raised:
        code(2, out=tmp_path / "after")
    assert "To repeat" not in str(raised.value)
    code(1.0, out=tmp_path / "same")
    assert len(opbench.compare(tmp_path / "baseline.json", tmp_path / "same").findings) == 2
    assert opbench.compare(tmp_path / "baseline.json", tmp_path / "after").exit_code == 1
    code(1, 3, out=tmp_path / "other")
    assert "your program again" in opbench.compare(tmp_path / "baseline.json", tmp_path / "other").advice
    with pytest.raises(BadInput, match="already holds a run"):
        code(1, out=tmp_path / "before")


def test_like_refuses_to_repeat_a_programs_functions(cli):
    untimed(silu, silu, X, out="run")
    outcome = cli("run", "--like", "run")
    assert (outcome.code, "run that program again" in outcome.stderr) == (2, True)


def test_the_fixture_takes_a_reference(opbench_kernel, request):
    rows = opbench_kernel(functional.silu, silu, X, repeat=2, cache="warm", hazards=False)
    assert [row.correct for row in rows] == [True, True]
    assert request.node.user_properties[0][1].startswith("silu fwd x=6x32 dtype=fp32: ")


@pytest.mark.parametrize(
    ("arguments", "keys", "said"),
    [
        ((torch.mm, torch.mm, X, X), {}, "the reference refuses its arguments: RuntimeError: mat1"),
        ((silu, silu, X, X), {}, "the reference refuses its arguments: TypeError"),
        ((silu, lambda x: None, X), {}, "returns nothing"),
        ((silu, functional.dropout, X), {}, "other results each time"),
        ((silu, lambda x: x.detach(), X), {"mode": "bwd"}, "the reference fails.*no gradient"),
        ((silu, silu, X.long()), {"mode": "bwd"}, "no argument can get a gradient"),
        ((silu, silu), {}, "give either the arguments"),
        ((silu, silu, X), {"inputs": rows_of}, "give either the arguments"),
        ((silu, silu, 3), {}, "refuses|no tensor"),
        ((silu, X, X), {}, "the reference must be a function"),
        ((nn.SiLU, silu, X), {}, "the kernel must be a function or an instance"),
        ((silu, silu), {"inputs": X}, "`inputs` takes a function"),
        ((silu, silu, X), {"sweep": {"n": 1}}, "`sweep` needs `inputs`"),
        ((silu, silu), {"inputs": rows_of, "sweep": {"m": 1}}, "unknown parameter of `inputs` 'm'; the nearest is 'n'"),
        ((silu, silu), {"inputs": rows_of}, "`inputs` takes n, and no value"),
        ((silu, silu), {"inputs": rows_of, "sweep": {"n": [2, -1]}}, "`inputs` fails for n=-1"),
        ((silu, silu), {"inputs": rows_of, "sweep": {"n": []}}, "n in `sweep` has no values"),
        ((silu, silu), {"inputs": rows_of, "sweep": {"n": [silu]}}, "n in `sweep` takes numbers"),
        ((silu, silu), {"inputs": rows_of, "sweep": [{"n": 1}, {"m": 1}]}, "the same keys"),
        ((silu, silu, X), {"eps": 1}, "unknown setting 'eps'"),
        ((silu, silu, X), {"sealed": True}, "do not take the setting sealed"),
        ((silu, silu, X), {"mode": "back"}, "unknown mode"),
        ((silu, silu, X), {"rivals": [silu]}, "`rivals` takes a dict"),
        ((silu, silu, X), {"rivals": {"torch": silu}}, "cannot be called torch"),
    ],
)
def test_bad_input_gets_one_error_that_names_the_cause(arguments, keys, said):
    with pytest.raises(BadInput, match=said):
        untimed(*arguments, **keys)


def norm(x, weight, bias, eps=1e-6):
    return functional.layer_norm(x, weight.shape, weight, bias, eps)


@pytest.mark.parametrize(
    ("faulty", "make"),
    [
        (lambda x, weight, bias: norm(x, torch.ones_like(weight), bias), lambda: (X, torch.ones(32), torch.randn(32))),
        (lambda x, weight, bias: norm(x, weight, 0 * bias), lambda: (rows_of(6), torch.randn(32), torch.zeros(32))),
        (functools.partial(norm, eps=1e-5), lambda: (torch.empty(6, 32).uniform_(-4, 4), *torch.randn(2, 32))),
    ],
    ids=["weight of ones", "bias of zeros", "uniform input"],
)
def test_tame_inputs_hide_no_fault(faulty, make):
    rows = untimed(norm, norm, inputs=make, rivals={"faulty": faulty})
    assert [row.status for row in rows] == ["ok", "ok", "mismatch"]


def test_what_is_derived_from_uniform_values_follows_them():
    def make():
        return rows_of(6), (weight := torch.empty(32).uniform_(-0.1, 0.1)), weight.abs().amax()

    assert untimed(lambda x, w, most: x * w.clamp(-most, most), lambda x, w, most: x * w, inputs=make)[1].correct


def test_ones_that_are_named_a_mask_stay_and_others_are_said_to_vary():
    assert untimed(lambda x, mask: x * mask.bool(), lambda x, mask: x * mask, X, torch.ones(32))[1].correct
    with pytest.raises(CheckFailed, match="Later inputs vary m,"):
        untimed(lambda x, m: x * m.bool(), lambda x, m: x * m, X, torch.ones(1, 32))


def test_a_buffer_of_zeros_stays_one():
    def reference(x, out):
        out.copy_(x.sum(0))

    assert untimed(lambda x, out: [out.add_(row) for row in x] and None, reference, X, torch.zeros(32))[1].correct


@pytest.mark.parametrize("cols", [64, 128, 512])
def test_each_size_grows_long_whatever_other_hazards_have_tried(cols):
    def make(rows, cols):
        return torch.randn(rows, cols)

    with pytest.raises(CheckFailed, match="cols=65"):
        untimed(
            lambda x: x[:, :2048].sum(1), lambda x: x.sum(1), inputs=make, sweep={"rows": 6, "cols": cols}, hazards=True
        )
