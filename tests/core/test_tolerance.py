import math

import pytest
import torch
from hypothesis import given, strategies as st

from opbench import Expected, check_close
from opbench.worker.compare import tolerance
from opbench.worker.compare.tolerance import Tolerance, compare

DTYPES = st.sampled_from([torch.float64, torch.float32, torch.float16, torch.bfloat16])
SHAPES = st.lists(st.integers(1, 9), min_size=1, max_size=3)
SCALES = st.integers(-3, 3).map(lambda power: 10.0**power)


def truth(shape, scale=1.0, seed=0):
    return scale * torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


@given(SHAPES, DTYPES, SCALES, st.integers(0, 99))
def test_the_rounded_truth_passes_and_zeros_fail(shape, dtype, scale, seed):
    values = truth(shape, scale, seed)
    assert check_close(values.to(dtype), values).passed
    assert not check_close(torch.zeros(shape, dtype=dtype), values).passed


@given(SHAPES, DTYPES, SCALES, st.data(), st.sampled_from([math.nan, math.inf, None]))
def test_one_wrong_element_is_found_and_named(shape, dtype, scale, data, wrong):
    values = truth(shape, scale)
    index = tuple(data.draw(st.integers(0, size - 1)) for size in shape)
    result = values.to(dtype, copy=True)
    result[index] = values[index] + values.abs().max() if wrong is None else wrong
    check = check_close(result, values, name="y")
    assert (check.passed, check.output, check.first_bad_index, check.bad_count) == (False, "y", index, 1)
    assert str(list(index)) in check.reason


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_extreme_float64_values_keep_the_rule_tight(scale):
    values = truth([100], scale)
    assert check_close(values * (1 + 1e-15), values).passed
    assert not check_close(values * (1 + 1e-7), values).passed


@pytest.mark.parametrize("given", [{}, {"least_eps": 0.01}, {"atol": 1e-3, "rtol": 1e-2}, {"only_finite": True}])
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(torch.bfloat16, 1), (torch.float16, 1e-6), (torch.float32, 1e3), (torch.float64, 1e-200), (torch.cfloat, 1)],
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_bare_verdict_is_the_full_one(dtype, scale, given, device):
    """Errors grow in small steps across each limit: everywhere, at the largest value, and at the smallest."""
    values = (truth([3000], scale) * truth([3000], seed=1)).to(device)
    places = [values.sign(), *((values.abs() == edge).double() for edge in values.abs().aminmax())]
    expected, verdicts = Expected(values, dtype), set()
    for place in places:
        for step in (*(2 ** (power / 2) for power in range(-90, 30)), math.inf):
            result = (values + torch.where(place != 0, place * scale * step, 0)).to(dtype)
            full, bare = (compare("y", result, expected, Tolerance(**given, with_errors=on)) for on in (True, False))
            assert bare.passed == full.passed
            assert bare.passed or bare == full
            verdicts.add(full.passed)
    assert verdicts == {True, False}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_a_rounded_truth_with_long_tails_needs_no_full_comparison(dtype, monkeypatch):
    monkeypatch.delattr(tolerance._Comparison, "verdict")
    values = truth([100_000]) * truth([100_000], seed=1) ** 3
    assert compare("y", values.to(dtype), Expected(values, dtype), Tolerance(with_errors=False)).passed


def test_zeros_fail_a_softmax_whose_values_are_all_tiny():
    values = truth([2, 393216]).softmax(-1)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        assert check_close(values.to(dtype), values).passed
        assert not check_close(torch.zeros_like(values, dtype=dtype), values).passed


def test_values_that_are_not_finite_must_match():
    values = torch.tensor([math.inf, -math.inf, math.nan, 1e6, 1.0], dtype=torch.float64)
    assert check_close(values.half(), values).passed
    for index, wrong in enumerate([65504, math.inf, 0, 65504, math.inf]):
        result = values.half()
        result[index] = wrong
        assert check_close(result, values).first_bad_index == (index,)


def test_whole_numbers_are_exact_however_large():
    values = torch.tensor([2**62, 5])
    assert check_close(values.clone(), values).passed
    assert f"{2**62 + 1} for {2**62}" in check_close(values + torch.tensor([1, 0]), values).reason
    assert check_close(values[1:] + 1, Expected(values[1:], atol=1)).passed


def test_both_parts_of_complex_values_count():
    values = torch.complex(truth([4, 5]), truth([4, 5], seed=1))
    assert check_close(values.to(torch.complex64), values).passed
    assert not check_close(values.conj().to(torch.complex64), values).passed


def test_a_fault_is_found_in_any_chunk(monkeypatch):
    monkeypatch.setattr("opbench.worker.compare.tolerance._CHUNK", 7)
    values = truth([10, 10])
    result = values.float()
    result[6, 3] = result[9, 9] = 50
    check = check_close(result, values)
    assert (check.first_bad_index, check.bad_count) == ((6, 3), 2)
    assert check.max_abs_error == pytest.approx((result - values).abs().max().item())


@pytest.mark.parametrize(
    ("result", "complaint"),
    [
        (None, "is missing"),
        ((torch.ones(2),), "output[1] is missing"),
        ((torch.ones(2), 4), "output[1] is 4, not 3"),
        ((torch.ones(2), 3, torch.ones(1)), "gave output[2]"),
        (([1.0, 1.0], 3), "output[0] is missing"),
        ((torch.ones(1, 2), 3), "has shape [1, 2], not [2]"),
    ],
)
def test_the_structure_must_match(result, complaint):
    assert complaint in check_close(result, (torch.ones(2), 3)).reason


def test_given_tolerances_replace_the_rule():
    values = truth([50])
    assert check_close(values + 0.01, values, atol=0.02).passed
    assert not check_close(values.float(), values, atol=0, rtol=1e-12).passed


def test_a_case_that_zeros_would_pass_is_flagged():
    assert check_close(torch.zeros(4), torch.zeros(4)).flags == ("weak_check",)
    assert check_close(torch.ones(4), torch.ones(4), atol=2).flags == ("weak_check",)
    assert check_close(*[torch.full([4], math.nan)] * 2).flags == ("weak_check",)
    assert check_close(torch.ones(4), torch.ones(4)).flags == ()


def test_asserting_a_check_asserts_its_verdict():
    assert check_close(torch.ones(4), torch.ones(4))
    assert not check_close(torch.zeros(4), torch.ones(4))


def test_zeros_pass_for_truths_that_underflow_at_any_scale():
    for power in range(-600, -100):
        values = truth([4096], 10.0 ** (power / 2))
        assert check_close(values.float(), values).passed, power


@given(
    st.lists(st.sampled_from([0.0, -0.0, 1.0, 0.1, 2.0**53, 1e-320, math.inf, math.nan]), min_size=1, max_size=3),
    DTYPES | st.sampled_from([torch.int64, torch.bool, torch.complex64, torch.float8_e4m3fn]),
    st.booleans(),
)
def test_an_exact_comparisons_short_cut_changes_no_verdict(values, dtype, is_truth_wide):
    wide = torch.tensor(values, dtype=torch.float64)
    result = wide.to(dtype)
    expected, exact = Expected(wide if is_truth_wide else result, dtype=dtype, note="a note"), Tolerance(atol=0, rtol=0)
    assert compare("y", result, expected, exact) == tolerance._Comparison("y", result, expected, exact).verdict()
