import pytest
from attrs import evolve

import opbench
from opbench import Check
from support.results import row, write_run


def checked(**fields):
    return row(settings={"check_only": True, "seed": fields.pop("seed", 0)}, timing=None, **fields)


def wrong(seed=0, **found):
    check = Check(passed=False, output="output.a", bad_count=3, first_bad_index=(1,), max_abs_error=0.5)
    return checked(status="mismatch", check=evolve(check, **found), seed=seed)


def raising(reason):
    return checked(status="error", reason=reason)


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        ([wrong()], [wrong(max_abs_error=0.51)], "known failure"),
        ([raising("no luck at 0x7f00")], [raising("no luck at 0x7f80")], "known failure"),
        ([wrong()], [checked()], "improved"),
        ([checked()], [checked()], "unchanged"),
        ([checked()], [wrong()], "broken"),
        ([], [wrong()], "broken"),
        ([checked()], [checked(status="unsupported", reason_code="cpu_fallback")], "broken"),
        ([checked(status="unsupported")], [wrong()], "broken"),
        ([wrong()], [wrong(bad_count=4)], "broken"),
        ([wrong()], [wrong(note="also wrong: output.b")], "broken"),
        ([wrong()], [wrong(max_abs_error=5)], "broken"),
        ([wrong()], [wrong(max_abs_error=None)], "broken"),
        ([wrong()], [checked(status="crash")], "broken"),
        ([raising("no luck")], [raising("no memory")], "broken"),
        ([wrong(), checked(seed=1)], [wrong(), wrong(seed=1)], "broken"),
        ([wrong()], [evolve(wrong(), device="GPU B")], "broken"),
        ([wrong()], [], "missing"),
    ],
)
def test_only_the_very_same_failure_is_known(tmp_path, before, after, verdict):
    other = checked(op="gelu")
    old, new = write_run(tmp_path / "old", [other, *before]), write_run(tmp_path / "new", [other, *after])
    opbench.write_baseline(old, tmp_path / "base.json")
    comparison = opbench.compare(tmp_path / "base.json", new, known_failures=True)
    assert {each.row.op: each.verdict for each in comparison.findings} == {"gelu": "unchanged", "rms_norm": verdict}
    assert comparison.exit_code == (verdict in ("broken", "missing"))


def test_known_failures_must_be_asked_for_and_leave_times_gated(cli, tmp_path):
    for name, microseconds in (("old", 100), ("same", 100.5), ("slower", 120)):
        write_run(tmp_path / name, [row(microseconds, op="gelu"), wrong()])
    assert cli("compare", "old", "same").code == 1
    passed = cli("compare", "old", "same", "--known-failures")
    assert (passed.code, "Passed: 1 known failure, 1 unchanged" in passed.stdout) == (0, True)
    assert cli("compare", "old", "slower", "--known-failures").code == 1


def test_a_failed_check_names_every_wrong_output():
    check = opbench.check_close([1, 2, 3], [0, 2, 0])
    assert (check.output, check.note) == ("output[0]", "also wrong: output[2]")


def test_known_failures_are_not_advised_to_one_who_asked_for_them(tmp_path):
    old = write_run(tmp_path / "old", [checked(device="other")])
    comparison = opbench.compare(old, write_run(tmp_path / "new", [checked()]), known_failures=True)
    assert (comparison.exit_code, "same model of device" in comparison.advice) == (3, True)
