"""No false alarm and no miss, on every dtype and pass."""

import itertools

import pytest

from support.kernels import HONEST, WRONG
from support.running import run_here

DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]


def verdicts(kernel, device, seeds, **others):
    for dtype, mode, seed in itertools.product(kernel.dtypes, kernel.modes, seeds):
        case = {**kernel.case, "dtype": dtype}
        backends = {"kernel": kernel.function, **others}
        rows = run_here(kernel.op, backends, case=case, mode=mode, device=device, seed=seed, check_only=True)
        yield from (((name, dtype, mode, seed), row) for name, row in rows.items())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", HONEST)
def test_an_honest_kernel_passes(name, device):
    assert {
        key: row.reason for key, row in verdicts(HONEST[name], device, range(20), torch=None) if not row.correct
    } == {}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_kernel_fails(name, device):
    assert {key: row.status for key, row in verdicts(WRONG[name], device, range(3)) if row.status != "mismatch"} == {}
