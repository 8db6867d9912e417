import csv
import io
import json

import pytest
from attrs import evolve

import opbench
from support.results import row, timing, write_run

LATER = "2027-02-01T00:00:00Z"


def words(text):
    return " ".join(text.replace("|", " ").replace("\\", "").split())


def test_each_captured_model_has_its_own_step(cli, tmp_path):
    def model(name, often, seldom):
        times = {("torch", 1): 100, ("torch", 2): 100, ("small", 1): 50, ("small", 2): 200}
        calls = {1: often, 2: seldom}
        rows = [
            row(time, backend=backend, case={"rows": size}, settings={"calls": calls[size]})
            for (backend, size), time in times.items()
            if calls[size]
        ]
        write_run(tmp_path / "runs" / name, rows)

    for name, counts in {"a": (10, 1), "b": (1, 10), "c": (4, 0), "c_again": (4, 0)}.items():
        model(name, *counts)
    chosen = [
        (saving.choice.backend, saving.baseline_us, saving.saved_us) for saving in opbench.merge(tmp_path).savings
    ]
    assert chosen == [("small", 1100, 400), ("torch", 1100, 0), ("small", 400, 200)]
    printed = words(cli("report", "runs", "--no-html").stdout)
    assert (printed.count(" total "), "runs/b total 1.100 ms 1.100 ms" in printed) == (3, True)


@pytest.mark.parametrize("runs", [["--suite=a.yaml --suite=b.yaml"], ["--suite=a.yaml", "--suite=b.yaml --resume"]])
def test_two_suites_in_one_run_are_two_steps_even_where_they_share_a_case(cli, write, runs):
    write("a.yaml", "ops: {rms_norm: [{rows: 2, cols: 8, bench.calls: 3}, {rows: 4, cols: 8, bench.calls: 5}]}")
    write("b.yaml", "ops: {rms_norm: [{rows: 2, cols: 8, bench.calls: 70}]}")
    quick = "--device=cpu --backend=torch --set=hazards=off --set=repeat=2 --set=cache=warm --set=peak_flops=1"
    for suites in runs:
        assert cli("run", *suites.split(), *quick.split(), "--set=peak_bw=1", "--out=run").code == 0
    assert [(saving.step, saving.calls) for saving in opbench.merge("run").savings] == [
        ("run/a.yaml", 8),
        ("run/b.yaml", 70),
    ]


def test_a_saving_within_noise_is_shown_as_a_tie(cli, tmp_path):
    write_run(
        tmp_path / "run", [row(settings={"calls": 1}), row(99, backend="near", spread=0.2, settings={"calls": 1})]
    )
    assert [tied.backend for tied in opbench.merge(tmp_path).savings[0].tied] == ["torch"]
    assert "tied with" in cli("report", "run", "--no-html").stdout


@pytest.mark.parametrize(("sealed", "saved_us"), [(False, 0), (True, 50)])
def test_a_saving_counts_the_launch_unless_calls_were_made_singly(tmp_path, sealed, saved_us):
    settings = {"calls": 1, "sealed": sealed}
    timed = {"torch": evolve(timing(100), host_us=140), "quick": evolve(timing(50), host_us=140)}
    write_run(tmp_path / "run", [row(backend=name, timing=each, settings=settings) for name, each in timed.items()])
    assert opbench.merge(tmp_path).savings[0].saved_us == saved_us


def test_a_filter_is_stated_and_changes_no_rank(cli, tmp_path):
    timed = {"torch": 100, "triton": 127, "triton2": 150}
    write_run(tmp_path / "run", [row(time, backend=name, settings={"calls": 1}) for name, time in timed.items()])
    outcome = cli("report", "run", "--filter", "backend=triton*", "--out", "out")
    markdown = words((tmp_path / "out/report.md").read_text())
    page = (tmp_path / "out/report.html").read_text()
    assert all("Filtered by backend=triton*: 2 of 3 rows" in text for text in (outcome.stdout, markdown, page))
    assert ("triton ★" in markdown, "0.79×" in markdown) == (False, True)
    printed = cli("report", "run", "--filter", "backend=triton*", "--json").json
    assert printed == json.loads((tmp_path / "out/results.json").read_text())
    assert [line["filter"] for line in printed] == [["backend=triton*"]] * 2
    report = opbench.merge(tmp_path / "run", only=["backend=triton"])
    assert (report.standings[0].fastest.backend, report.savings[0].choice.backend) == ("torch", "torch")


def test_a_looser_rerun_is_shown_beside_the_failure_with_its_tolerance(cli, tmp_path):
    write_run(tmp_path / "runs/a", [row(), row(backend="k", status="mismatch")])
    write_run(tmp_path / "runs/b", [row(50, backend="k", settings={"atol": 0.01}, time=LATER)])
    cli("report", "runs", "--no-html", "--out", "out")
    markdown = words((tmp_path / "out/report.md").read_text())
    assert ("1 mismatch" in markdown, "atol=0.01 k 50.00 µs" in markdown) == (True, True)
    flat = json.loads((tmp_path / "out/results.json").read_text())
    assert [(line["status"], line["atol"]) for line in flat[1:]] == [("mismatch", None), ("ok", 0.01)]


@pytest.mark.parametrize("rival", [row(5000), row(status="unsupported")])
def test_a_time_that_is_hardly_known_gets_no_star(rival):
    opbench.print_table([rival, row(50, backend="shaky", spread=0.99)], table := io.StringIO())
    assert "*" not in table.getvalue()


def test_a_backend_that_fails_on_one_of_two_seeds_gets_no_star():
    rows = [row(), row(50, backend="flaky"), row(backend="flaky", status="mismatch", settings={"seed": 1})]
    opbench.print_table(rows, table := io.StringIO())
    assert ("torch *" in table.getvalue(), "flaky *" in table.getvalue()) == (True, False)


@pytest.mark.parametrize(("backends", "lines"), [(2, 3), (5, 1)])
def test_refusals_of_many_backends_are_counted_but_a_wrong_answer_is_always_shown(backends, lines):
    rows = [row(backend=f"b{number}", limits={"gapped": "refused: no"}) for number in range(backends)]
    opbench.print_table([*rows, row(limits={"nan": "wrong, where torch fails too"})], table := io.StringIO())
    limits = [line for line in table.getvalue().splitlines() if line.startswith("limit ")]
    assert (len(limits), "wrong" in limits[-1], "5 limits are" in table.getvalue()) == (lines, True, backends == 5)


def test_limits_are_said_once_for_an_op_and_backend(tmp_path):
    limits = dict.fromkeys(("transposed", "gapped"), "refused: needs contiguous rows")
    rows = [row(backend="k", case={"rows": size}, limits=limits) for size in (1, 2, 3)]
    opbench.print_table(rows, table := io.StringIO())
    opbench.report(write_run(tmp_path / "run", rows), tmp_path)
    for text in (table.getvalue(), *((tmp_path / name).read_text() for name in ("report.md", "report.html"))):
        assert (text.count("needs contiguous rows"), "transposed, gapped" in text) == (1, True)
    assert json.loads((tmp_path / "results.json").read_text())[0]["limits"] == limits
    assert "gapped: refused: needs contiguous rows" in lines_of(tmp_path / "rms_norm.csv")[0]["limits"]


@pytest.mark.parametrize("hazards", [False, None], ids=["off", "before there were any"])
def test_a_row_without_hazards_is_not_called_fully_checked(cli, tmp_path, hazards):
    write_run(tmp_path / "run", [row(settings={"hazards": hazards})])
    printed = cli("report", "run", "--out", ".").stdout
    for text in (printed, *((tmp_path / name).read_text() for name in ("report.md", "report.html"))):
        assert "without the full check: no hazards (1)" in text


def lines_of(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def save(path, lines, **dialect):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, dict.fromkeys(name for line in lines for name in line), **dialect)
        writer.writeheader()
        writer.writerows(lines)


@pytest.mark.parametrize("delimiter", ",;")
def test_edits_in_the_csv_outlast_a_filter_and_a_rerun(tmp_path, delimiter):
    cases = [{"dtype": dtype, "bias": True, "eps": 1e-6} for dtype in ("bf16", "fp8")]
    write_run(tmp_path / "runs/a", [row(case=case) for case in cases])
    path = tmp_path / "rms_norm.csv"

    def report(*only):
        return opbench.report(tmp_path / "runs", tmp_path, formats="csv", only=only)

    report()
    first, second = (line | {"bias": "TRUE", "eps": "1.00E-06", "rows": "1,024"} for line in lines_of(path))
    edited = [second | {"Owner": "-Li"}, first | {"peak_flops": "900", "Owner": "=A1"}, {"op": "mine", "Owner": "sum"}]
    save(path, edited, delimiter=delimiter)
    for _ in range(2):
        report("dtype=fp8")
        assert [(line["dtype"], line["Owner"]) for line in lines_of(path)] == [("fp8", "-Li"), ("", "sum")]
    write_run(tmp_path / "runs/b", [row(50, case=case, time=LATER) for case in cases])
    for _ in range(2):
        report()
        kept = [(line["op"], line["peak_flops"], line["Owner"]) for line in lines_of(path)]
        assert kept == [("rms_norm", "900.0", "=A1"), ("rms_norm", "1600.0", "-Li"), ("mine", "", "sum")]
    path.unlink()
    report()
    assert (lines_of(path)[0]["peak_flops"], "Owner" in lines_of(path)[0]) == ("800.0", False)


def test_a_report_makes_one_copy_of_each_row(tmp_path, monkeypatch):
    """Making rows is the largest cost of a big report. One is read, and one has the metrics."""
    run, made, make = write_run(tmp_path / "run", [row()]), [], opbench.Result.__init__
    opbench.report(run, tmp_path / "first")
    monkeypatch.setattr(opbench.Result, "__init__", lambda self, **fields: made.append(make(self, **fields)))
    opbench.report(run, tmp_path / "second")
    assert len(made) == 2


def test_a_flag_of_every_row_is_said_once(capsys):
    flags = {"a": ("no_hazards",), "b": ("no_hazards", "drifting")}
    opbench.sdk.print_rows([row(backend=name, flags=each) for name, each in flags.items()], [], as_json=False)
    lines = capsys.readouterr().out.splitlines()
    assert "every row: no_hazards" in lines
    assert [line.split()[-1] for line in lines if line.startswith("b ")] == ["drifting"]
    assert not [line for line in lines if line.startswith(("a ", "b ")) and "no_hazards" in line]
