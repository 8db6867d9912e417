"""Mutation, state, backward passes and failures, within one group of backends."""

import hashlib

import pytest
import torch
from attrs import evolve

from opbench import Check, Expected, Implementation, Op, Unsupported, check_close
from support.running import run_here


def relu_into(x, out):
    out.copy_(x.relu())


DOUBLE = Op(name="double", inputs=lambda case: {"x": case.randn(8, 33)}, reference=lambda x: 2 * x, differentiable="x")
IN_PLACE = evolve(DOUBLE, reference=lambda x: x.mul_(2), mutates="x", differentiable=())
INTO = Op(
    name="into",
    inputs=lambda case: {"x": case.randn(8, 33), "out": case.zeros(8, 40)[:, :33]},
    reference=relu_into,
    outputs="out",
)


def row(op, function, **options):
    return run_here(op, {"kernel": function}, **options)["kernel"]


def test_a_declared_input_is_restored_before_every_call():
    seen = set()

    def kernel(x):
        seen.add(x.sum().item())
        return x.mul_(2)

    assert row(IN_PLACE, kernel, repeat=50).correct
    assert len(seen) == len(IN_PLACE.input_sets)


def test_a_declared_input_is_checked():
    assert row(IN_PLACE, lambda x: 2 * x).check.output == "x"


def test_an_undeclared_write_is_rejected_by_name_and_harms_no_rival():
    rows = run_here(DOUBLE, {"writer": lambda x: x.mul_(2), "torch": None})
    assert (rows["writer"].status, rows["writer"].timing) == ("rejected", None)
    assert "argument x" in rows["writer"].reason
    assert rows["torch"].correct


def test_an_output_buffer_is_poisoned_and_its_surroundings_are_watched():
    def skips_zeros(x, out):
        out[x > 0] = x[x > 0]

    def overruns(x, out):
        out.as_strided((8, 34), out.stride()).fill_(1)
        out.copy_(x.relu())

    rows = run_here(INTO, {"honest": lambda x, out: out.copy_(x.relu()), "lazy": skips_zeros, "wide": overruns})
    assert [each.status for each in rows.values()] == ["ok", "mismatch", "rejected"]
    assert "outside its argument out" in rows["wide"].reason


@pytest.mark.parametrize("size", [100, 2**20])
def test_fresh_memory_does_not_pass_for_zeros(size):
    op = Op(name="zeros", inputs=lambda _: {}, reference=lambda: torch.zeros(size), input_sets="plain")
    assert row(op, lambda: torch.empty(size), check_only=True).status == "mismatch"


def test_a_remembered_result_fails():
    remembered = {}

    def kernel(x):
        if x.data_ptr() not in remembered:
            remembered[x.data_ptr()] = 2 * x
        return remembered[x.data_ptr()]

    assert row(DOUBLE, kernel).status == "mismatch"


def test_a_kernel_that_goes_wrong_while_it_is_timed_gets_no_time():
    calls = iter(range(1000))
    result = row(DOUBLE, lambda x: 2 * x + (next(calls) > 10), repeat=20)
    assert (result.status, result.timing) == ("mismatch", None)
    assert "in a timed call" in result.reason


@pytest.mark.parametrize("mode", ["fwd", "bwd", "fwd_bwd"])
def test_no_result_fails_in_every_mode(mode):
    assert row(DOUBLE, lambda x: None, mode=mode).status == "mismatch"


def test_a_reference_that_gives_nothing_proves_nothing():
    result = row(evolve(DOUBLE, reference=lambda x: None), lambda x: None)
    assert (result.status, result.flags) == ("error", ("reference_failed",))


def test_gradients_do_not_accumulate_and_scratch_use_of_the_incoming_one_is_harmless():
    leaves = []

    class Scribbling(torch.autograd.Function):
        forward = staticmethod(lambda _, x: 2 * x)
        backward = staticmethod(lambda _, gradient: gradient.mul_(2))

    def kernel(x):
        leaves.append(x)
        return Scribbling.apply(x)

    assert row(DOUBLE, kernel, mode="bwd", repeat=50).correct
    assert {leaf.grad for leaf in leaves} == {None}


def test_all_backends_get_the_same_seeded_inputs():
    def first_input(seed):
        seen = {"a": [], "b": []}
        run_here(
            DOUBLE,
            {name: lambda x, log=log: (log.append(x.clone()), 2 * x)[1] for name, log in seen.items()},
            seed=seed,
        )
        assert torch.equal(seen["a"][0], seen["b"][0])
        return seen["a"][0]

    assert torch.equal(first_input(1), first_input(1))
    assert not torch.equal(first_input(1), first_input(2))


def test_a_backends_global_switches_reach_neither_the_truth_nor_a_rival():
    seen = set()

    def watch(x):
        seen.add((torch.get_float32_matmul_precision(), torch.get_default_dtype()))
        return 2 * x

    def meddle(x):
        torch.set_float32_matmul_precision("medium")
        torch.set_default_dtype(torch.float64)
        return 2 * x

    run_here(evolve(DOUBLE, reference=watch), {"meddler": meddle, "rival": watch})
    assert seen == {("highest", torch.float32)}


def test_a_wrong_torch_backend_fails_and_is_no_yardstick():
    rows = run_here(DOUBLE, {"torch": lambda x: 2.01 * x, "same": lambda x: 2.01 * x})
    assert [each.status for each in rows.values()] == ["mismatch", "mismatch"]


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (Unsupported("too wide"), "unsupported"),
        (NotImplementedError("too wide"), "error"),
        (MemoryError("too wide"), "oom"),
        (SystemExit("too wide"), "error"),
    ],
)
def test_only_unsupported_means_unsupported(error, status):
    def failing(x):
        raise error

    rows = run_here(DOUBLE, {"failing": failing, "torch": None})
    assert (rows["failing"].status, rows["torch"].status) == (status, "ok")
    assert "too wide" in rows["failing"].reason


def test_the_references_shortage_is_not_charged_to_the_backend():
    result = row(evolve(DOUBLE, reference=lambda x: torch.empty(2**50)), lambda x: 2 * x)
    assert (result.status, result.flags) == ("oom", ("reference_failed",))


def test_a_reference_without_float64_says_so():
    op = evolve(DOUBLE, reference=lambda x: x @ (2 * torch.eye(33)))
    rows = run_here(op, {"right": lambda x: 2 * x, "wrong": lambda x: 2.001 * x})
    assert (rows["right"].correct, rows["wrong"].status) == (True, "mismatch")
    assert "low_precision_truth" in rows["right"].flags


def test_an_op_without_a_reference_is_timed_and_never_called_correct():
    result = row(evolve(DOUBLE, reference=None), lambda x: x + 1)
    assert (result.status, result.check, result.correct, "unchecked" in result.flags) == ("ok", None, False, True)
    assert len(result.timing.samples_us) == 2


def test_a_truth_may_cover_a_sample_of_rows():
    def truth(case, inputs):
        return Expected(2 * inputs["x"][::4].double(), shape=(8, 33), select=lambda y: y[::4], note="every fourth row")

    rows = run_here(
        evolve(DOUBLE, truth=truth), {"right": lambda x: 2 * x, "short": lambda x: 2 * x[:5], "wrong": lambda x: x}
    )
    assert [each.status for each in rows.values()] == ["ok", "mismatch", "mismatch"]
    assert rows["right"].check.note == "every fourth row"


def test_an_ops_own_check_decides():
    op = evolve(DOUBLE, check=lambda trial: Check(passed=not trial.default_check().passed, reason="too right"))
    rows = run_here(op, {"right": lambda x: 2 * x, "wrong": lambda x: 3 * x})
    assert [(each.status, each.reason) for each in rows.values()] == [("mismatch", "too right"), ("ok", None)]


def test_an_ops_own_check_gets_the_errors_of_trivial_outputs_too():
    def check(trial):
        return Check(passed=(default := trial.default_check()).passed and default.max_abs_error < 1)

    op = evolve(DOUBLE, reference=lambda x: 0 * x, check=check)
    assert "bad_case" in row(op, lambda x: 0 * x).flags


def test_prepare_reset_and_record():
    state = []

    def build(case):
        case.record("resolved_backend", "packed")
        case.record("share", torch.tensor(0.5))
        return lambda packed: (state.append(1), len(state) * 2 * packed.T)[1]

    packing = Implementation(
        op="double", backend="kernel", build=build, prepare=lambda x: {"packed": x.T.contiguous()}, reset=state.clear
    )
    for mode in ("fwd", "bwd"):
        result = row(DOUBLE, packing, mode=mode)
        assert (result.correct, result.resolved_backend, result.extra) == (True, "packed", {"share": 0.5})


def test_an_interpreted_kernel_is_checked_and_not_timed():
    result = row(
        DOUBLE,
        Implementation(op="double", backend="kernel", build=lambda _: lambda x: 2 * x, interpreted=True),
        hazards=True,
    )
    assert (result.correct, result.timing, result.flags) == (True, None, ("interpreted",))


def test_real_inputs_are_replayed_and_results_are_saved_under_their_hash(tmp_path):
    torch.save({"x": torch.full((8, 33), 3.0)}, tmp_path / "real.pt")
    saved = row(DOUBLE, lambda x: 2 * x, inputs=str(tmp_path / "real.pt"), save=True, folder=tmp_path).extra["saved"]
    for part in saved.values():
        assert hashlib.sha256((tmp_path / part["path"]).read_bytes()).hexdigest() == part["sha256"]
        assert torch.load(tmp_path / part["path"])["output"].unique().tolist() == [6]
    torch.save({"x": torch.ones(2)}, tmp_path / "real.pt")
    assert "this case needs torch.float32 [8, 33]" in row(DOUBLE, lambda x: x, inputs=str(tmp_path / "real.pt")).reason


def total(dtype, reference=lambda x: x.sum().item()):
    return Op(name="total", dtypes=dtype, inputs=lambda case: {"x": case.randn(4096)}, reference=reference)


@pytest.mark.parametrize("dtype", ["fp64", "fp32", "fp16", "bf16"])
def test_an_honest_python_float_passes_at_any_dtype(dtype):
    backends = {"torch": None, "reversed": lambda x: x.flip(0).cumsum(0)[-1].item()}
    for seed in range(10):
        assert [each.reason for each in run_here(total(dtype), backends, seed=seed).values()] == [None, None]


@pytest.mark.parametrize(("dtype", "error"), [("fp64", 1e-8), ("fp32", 2e-3), ("fp16", 0.03), ("bf16", 0.2)])
def test_a_python_float_is_held_to_the_cases_dtype(dtype, error):
    def kernel(x):
        return x.double().sum().item() * (1 + error)

    assert row(total(dtype), kernel).status == "mismatch"
    assert row(total(dtype), kernel, rtol=2 * error).correct


@pytest.mark.parametrize("reference", [lambda x: x.float().sum().item(), lambda x: float(len(x))])
def test_a_python_float_that_the_reference_does_not_round_keeps_its_precision(reference):
    assert row(total("bf16", reference), lambda x: 1.002 * reference(x)).status == "mismatch"


@pytest.mark.parametrize("wrong", [float("nan"), float("inf"), None, "1.0", 1j, torch.ones(())])
def test_only_a_near_number_passes_for_a_python_float(wrong):
    assert row(total("fp32"), lambda x: wrong).status == "mismatch"


def test_a_python_complex_number_may_be_rounded():
    assert row(total("complex64"), lambda x: x.flip(0).sum().item()).correct
    assert row(total("complex64"), lambda x: x.sum().conj().item()).status == "mismatch"


def test_check_close_holds_a_python_float_to_a_given_tolerance():
    assert [check_close(1.01, 1.0, rtol=rtol).passed for rtol in (None, 0.005, 0.02)] == [False, False, True]
    assert not check_close(1 + 1e-9, 1.0, atol=0).passed
