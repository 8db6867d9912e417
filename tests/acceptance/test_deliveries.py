"""Where truths, implementations and baselines come from."""

import json
import shutil

import pytest

import opbench
from opbench_acceptance.verify import conclude
from support.acceptance import (
    EXAMPLES,
    GOLDEN,
    QUICK,
    attr,
    outcomes,
    plan_of,
    save,
    spec,
    tensor,
    timed_folder,
    verdict_in,
)

OUT = tensor("out", "out", ["<from_input>"])
ANY_RATIO = {"target_ratio": 1e-12, "case_selection": {"include_precision_tags": ["bndhi"]}}
MEDIAN = [
    tensor("self"),
    attr("dim", None),
    attr("keepdim", False, "bool"),
    tensor("values", "out"),
    tensor("indices", "out", ["int64"], out_role="index", index_of="values", gather_from="self"),
]


def test_the_truth_is_the_torch_function_of_the_op_s_name(accept):
    floats = ["float32", "bfloat16"]
    params = [tensor("self", dtype=floats, noncontiguous=True), tensor("other", dtype=floats)]
    params += [attr("rtol", 0.1, "double"), attr("equal_nan", False, "bool"), tensor("out", "out", ["bool"])]
    body = "torch.isclose(self, other, rtol=rtol, equal_nan=equal_nan)"
    verdict = accept(spec("IsClose", params=params), body, arguments="self, other, rtol, equal_nan")
    assert (verdict["state"], verdict["golden"]["tier"]) == ("PASSED", 2)
    assert {row.op for row in opbench.load("out")} == {"is_close"}


def test_kernels_that_ignore_strides_or_broadcasting_fail_just_there(accept):
    params = [tensor("a", noncontiguous=True), tensor("b"), OUT]
    verdict = accept(
        spec("Maximum", params=params), "torch.maximum(a.as_strided(b.shape, b.stride()), b)", arguments="a, b"
    )
    assert {kind for kind, outcome in outcomes(verdict).items() if outcome != "pass"} == {"bcast", "noncontig"}


def test_the_spec_decides_and_the_report_warns_where_opbench_would_fail(accept, tmp_path):
    body = "(-self).clamp(-65504, 65504).masked_fill(torch.arange(self.numel()).view(self.shape) == 999, 99)"
    verdict = accept(spec(dtypes=["float16"], precision={"oracle": "ascendoptest"}), body)
    assert verdict["state"] == "PASSED"
    assert {kind for kind, reason in outcomes(verdict, key="own_check").items() if reason} == {
        "inf",
        "ninf",
        "bndhi",
        "wl0",
    }
    assert "own check would fail" in (tmp_path / "out" / "acceptance.md").read_text()


def test_a_wrong_dtype_an_unwritten_output_and_an_array_fail(accept):
    body = "-self.double() if self.ndim == 3 else torch.empty_like(self) if self.ndim == 2 else -self"
    verdict = accept(spec(), f"(-self).numpy() if self.shape == (1,) else {body}")
    assert {kind for kind, outcome in outcomes(verdict).items() if outcome == "fail"} == {
        "scalar",
        "bndlo",
        "bndhi",
        "wl0",
    }
    assert verdict["state"] == "FAILED_PRECISION"


def test_every_kind_of_dtype_and_several_outputs(accept):
    dtypes = ["float64", "hfloat32", "fp8", "float8_e5m2", "complex64", "uint8", "uint32", "int64", "bool"]
    params = [tensor("x", dtype=dtypes, noncontiguous=True), OUT, tensor("size", "out", ["int64"])]
    golden = "def golden_fn(inputs, attrs):\n    return inputs[0], inputs[0].size\n"
    document = spec("Copy", params=params, verify_mode="exact", precision={"golden_cost_budget": 64})
    verdict = accept(document, "(x.clone(), torch.tensor(x.numel()))", arguments="x", golden=golden)
    assert (verdict["state"], set(outcomes(verdict).values()), list(verdict["coverage"])[2]) == (
        "PASSED",
        {"pass"},
        "float8_e4m3fn",
    )
    assert not any(row["precision"]["own_check"] for row in verdict["cases"])


@pytest.mark.parametrize(("shift", "state"), [(0, "PASSED"), (99, "FAILED_PRECISION")])
def test_tied_indices_may_differ_and_must_be_in_range(accept, shift, state):
    last_tie = (
        f"self.shape[dim] - 1 - (self == self.median(dim, True).values).flip(dim).int().argmax(dim, keepdim) + {shift}"
    )
    body = f"self.median() if dim is None else (self.median(dim, keepdim).values, {last_tie})"
    cases = {"value_profiles": ["tie"]}
    matrix = [{"dim": 0}, {"dim": None, "keepdim": True}]
    document = spec("Median", params=MEDIAN, precision=cases, attr_matrix=matrix, operator_class="structural")
    document["call_variants"] = [
        {"when": {"attr": "dim", "is_null": True}, "active_attrs": [], "active_outputs": ["values"]}
    ]
    verdict = accept(document, body, arguments="self, dim, keepdim")
    assert (verdict["state"], outcomes(verdict)["empty"]) == (state, "undefined")
    assert not any(outcomes(verdict, key="own_check").values())


def test_tied_indices_do_not_hide_the_values_from_the_own_check(accept):
    params = [tensor("self"), attr("dim", 0), MEDIAN[4], MEDIAN[3]]
    golden = (
        "import torch\ndef golden_fn(x, _):\n    return tuple(t.numpy() for t in torch.tensor(x[0]).median(0))[::-1]"
    )
    last_tie = "self.shape[dim] - 1 - (self == self.median(dim, True).values).flip(dim).int().argmax(dim)"
    precision = {"value_profiles": ["tie"], "oracle": "ascendoptest"}
    document = spec("Middle", params=params, precision=precision, operator_class="structural")
    verdict = accept(
        document, f"({last_tie}, self.median(dim).values * (1 + 6e-5))", arguments="self, dim", golden=golden
    )
    tied = [row["precision"]["own_check"] for row in verdict["cases"] if "vptie" in row["case_id"]]
    assert {str(reason).partition(":")[0] for reason in tied} == {"output[1]"}


def test_a_behavioral_spec_compares_nothing_and_says_so(accept):
    verdict = accept(spec("Unheard", verify_mode="behavioral"), "torch.rand_like(self)")
    assert (verdict["state"], verdict["precision_verdict"]) == ("PASSED", "not_compared")
    assert not any(row.correct for row in opbench.load("out"))


def test_an_installed_op_is_the_truth_under_other_parameter_names(accept):
    params = [tensor("self", rank=2), tensor("gamma", rank=1), attr("epsilon", 0.5, "double"), OUT]
    verdict = accept(spec("RmsNorm", params=params), backend="torch")
    assert (verdict["state"], verdict["golden"]["origin"]) == ("PASSED", "the reference of the op rms_norm")


def test_a_kernel_file_that_writes_into_a_buffer(accept, write):
    kernel = write("neg.py", "def solve(self, out, n):\n    out.view(-1)[:n] = -self.reshape(-1)\n")
    assert accept(spec(), backend=kernel, golden=GOLDEN)["state"] == "PASSED"


def test_a_kernel_that_does_not_fit_the_spec_is_bad_input(cli, write, tmp_path):
    kernel = write("neg.py", "def solve(self, out, rows, cols):\n    out.copy_(-self)\n")
    outcome = cli("accept", save(tmp_path / "spec.json", spec()), "--backend", kernel, "--out", "out", *QUICK)
    assert (outcome.code, (tmp_path / "out").exists()) == (2, False)
    assert "give --bind rows=" in outcome.stderr


@pytest.mark.parametrize(
    ("setting", "risks"), [("repeat=1", ["repeat was 1, and perf.repeat is 20"] * 2), ("repeat=21", [])]
)
def test_fewer_calls_than_the_spec_prescribes_are_a_risk(accept, tmp_path, setting, risks):
    verdict = accept(spec(perf=ANY_RATIO, operator_class="structural"), "-self", "--set", setting)
    assert verdict["state"] == ("PASSED_WITH_RISK" if risks else "PASSED")
    assert [risk["message"].partition(": ")[2] for risk in verdict["risks"]] == risks
    assert f"cache=warm sustain=0 warmup=5 {setting}" in (tmp_path / "out" / "acceptance.md").read_text()


def test_a_verdict_from_before_counts_were_binding_still_verifies(accept, cli, tmp_path):
    accept(spec(perf=ANY_RATIO, operator_class="structural"), "-self", "--set", "repeat=6")
    manifest = json.loads((path := tmp_path / "out" / "evidence.json").read_text())
    del manifest["counts_bind"]
    save(path, manifest)
    assert conclude(path.parent).state == "PASSED"
    assert cli("accept", "--verify", path.parent).code == 0


def test_an_op_that_works_in_place_is_bad_input(cli, write, tmp_path):
    text = """
        from opbench import Implementation, Op, hookimpl

        @hookimpl
        def opbench_ops():
            yield Op(name="neg", inputs=lambda case: {"x": case.randn(4)}, reference=lambda x: x.neg_(), mutates="x")

        @hookimpl
        def opbench_implementations():
            yield Implementation(op="neg", backend="mine", build=lambda case: lambda x: x.neg_())
    """
    words = ("--backend", "mine", "--plugin", write("neg.py", text), "--out", "out")
    outcome = cli("accept", save(tmp_path / "spec.json", spec()), *words, *QUICK)
    assert (outcome.code, (tmp_path / "out").exists()) == (2, False)
    assert "the op neg changes its inputs, and in the spec an input that is changed in place needs" in outcome.stderr


def test_a_kernel_slower_than_the_built_in_fails(accept, tmp_path):
    """The built-in is timed here. The kernel's time is supplied, and is more than any job is allowed."""
    document = spec(perf=ANY_RATIO | {"baseline": "tbe", "target_ratio": 0.5})
    hour = timed_folder(tmp_path / "times", plan_of(tmp_path, document), 3.6e9)
    verdict = accept(document, "-self", "--timings", hour)
    assert (verdict["state"], verdict["perf"]["origin"]) == ("FAILED_PERFORMANCE", "torch")
    [built_in] = [row.time_us for row in opbench.load("out") if row.timing]
    assert outcomes(verdict, "performance", "ratio") == {"bndhi": built_in / 3.6e9}


def test_the_baseline_may_be_the_same_op_at_another_dtype(accept):
    perf = ANY_RATIO | {"baseline": "other_dtype", "baseline_dtype": "float16"}
    verdict = accept(spec(dtypes=["int16"], perf=perf), "-self")
    times = {row.case["dtype"]: row.time_us for row in opbench.load("out") if row.timing}
    assert verdict["state"] == "PASSED"
    assert outcomes(verdict, "performance", "ratio") == {"bndhi": times["fp16"] / times["int16"]}


@pytest.mark.parametrize(
    ("perf", "words", "state"),
    [
        (
            {"chain": ["Neg", {"op": "mul", "args": ["_", 2], "out": "t"}, {"op": "add", "args": ["t", "self"]}]},
            [],
            "PASSED",
        ),
        (
            {"chain": ["neg", "torch.clone"]},
            ["--set", "scope=device_e2e_no_h2d_d2h"],
            "BLOCKED_INCOMPARABLE_TIMING_SCOPE",
        ),
        ({"chain": ["neg", "abs"]}, [], "BLOCKED_WAIT_REAL_BASELINE"),
        ({"baseline": "torch_npu", "torch_baseline": {"api": "torch.negative", "positional": ["self"]}}, [], "PASSED"),
        ({"baseline": "torch_npu", "torch_baseline": {"api": "torch_npu.npu_neg"}}, [], "PASSED"),
    ],
)
def test_baselines_that_the_spec_spells_out(accept, perf, words, state):
    document = spec(perf=ANY_RATIO | {"baseline": "op_chain"} | perf, operator_class="structural")
    assert accept(document, "-self", *words)["state"] == state


def test_the_cpu_example(cli, tmp_path):
    folder = EXAMPLES / "softsign"
    example = json.loads((folder / "spec.json").read_text())
    assert "perf" not in example  # With a speed target, the manual's exit code would depend on the machine's load.
    timed = shutil.copytree(folder, tmp_path / "softsign") / "spec.json"
    timed.write_text(json.dumps(example | {"perf": {"baseline": "torch", **ANY_RATIO}}))
    cli("accept", timed, "--backend", folder / "kernel.py", "--device", "cpu", "--out", "out", *QUICK)
    verdict = verdict_in(tmp_path / "out")
    assert (verdict["gate"]["passed"], verdict["precision_verdict"]) == (True, "pass")
    assert all(outcomes(verdict, "performance", "ratio").values())


def test_a_delivery_s_own_reference_does_not_displace_torch_s(accept, write):
    delivery = write(
        "both.py",
        """
        from opbench import Implementation, Op, hookimpl

        @hookimpl
        def opbench_ops():
            yield Op(name="sinc", inputs=lambda case: {"x": case.randn(3)}, reference=lambda x: x.sin())

        @hookimpl
        def opbench_implementations():
            yield Implementation(op="sinc", backend="mine", build=lambda case: lambda x: x.sin())
        """,
    )
    verdict = accept(spec("Sinc"), None, "--plugin", delivery)
    assert (verdict["state"], verdict["golden"]["origin"]) == ("FAILED_PRECISION", "torch.sinc")
