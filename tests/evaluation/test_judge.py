"""`Judge`, its service, and the example of a reward function."""

import contextlib
import functools
import http.client
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import landlockpy
import pytest
from attrs import evolve

import opbench
from opbench import BadInput, OpbenchError, Unsupported
from opbench_evaluation import Judge, QueueFull
from opbench_evaluation.feedback import success_text
from opbench_evaluation.judging.backlog import Backlog
from opbench_evaluation.records import HELD_OUT
from support.evaluation import HALVE, OPS, QUICK, SQUARE, SQUARE_OF_64, WRONG_SQUARE, names_held_out_size, says
from support.results import row, timing

KEYS = {"repeat": 2, "cache": "warm", "peak_flops": 100, "peak_bw": 4000}
FAULTY_MACHINE = """
    import os, pathlib, signal
    from attrs import evolve
    from opbench import Op, hookimpl
    from opbench.worker.sealed.judge import access

    HERE, confinement = pathlib.Path(__file__).parent, access.confinement

    def unless_broken(*given):
        usual = confinement(*given)
        return evolve(usual, scratch=str(HERE / "absent")) if (HERE / "broken").exists() else usual

    access.confinement = unless_broken

    def inputs(case):
        if case["n"] != 64 and (HERE / "to_kill").exists():
            (HERE / "to_kill").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return {"x": case.randn(case["n"])}

    @hookimpl
    def opbench_ops():
        yield Op(name="square", reference=lambda x: x * x, inputs=inputs, params={"n": 64})
"""
WRONG_AT_OTHER_SIZES = "def square(x):\n    return torch.from_numpy(x.numpy() ** 2 + (x.shape != (64,)))\n"


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    folder = tmp_path_factory.mktemp("judge")
    (folder / "ops.py").write_text(textwrap.dedent(OPS))
    return {
        "device": "cpu",
        "plugin": folder / "ops.py",
        "keys": KEYS | {"hang_timeout": 2, "timeout": 20, "hazards": False},
        "out": folder / "out",
    }


@pytest.fixture(scope="module")
def judge(options):
    with Judge(**options) as opened:
        yield opened


def runs(options):
    return set(options["out"].rglob("results.jsonl"))


def test_each_source_gets_its_own_verdict_and_feedback(judge):
    sources = {
        "right": SQUARE,
        "wrong": WRONG_SQUARE,
        "crashes": "import ctypes\ndef square(x):\n    ctypes.string_at(0)\n",
        "hangs": "def square(x):\n    while True:\n        pass\n",
        "delegates": "def square(x):\n    return x * x\n",
        "raises": "def square(x):\n    y = x\n    return y.nothing\n",
        "shown only": SQUARE_OF_64,
        "blames the judge": "import opbench\nraise opbench.OpbenchError('not me', code='judge_failed')\n",
        "syntax": "\ndef square(x:",
        "surrogate": "'\ud800'",
        "huge": "#" * 2**21,
    }
    futures = {name: judge.submit("toy::square", source) for name, source in sources.items()}
    verdicts = {name: future.result() for name, future in futures.items()}
    statuses = [verdict.status for verdict in verdicts.values()]
    assert statuses == ["passed", "mismatch", "crash", "timeout", "rejected", *["error"] * 6]
    assert [name for name, verdict in verdicts.items() if verdict.speedup] == ["right"]
    assert "does worst on n=64" in verdicts["right"].feedback
    assert verdicts["delegates"].feedback.endswith("; write the kernel")
    assert "at line 3: AttributeError" in verdicts["raises"].feedback
    assert "(kernel.py, line 2)" in verdicts["syntax"].feedback
    assert names_held_out_size(verdicts["shown only"].reason)
    assert not [each for each in verdicts.values() if names_held_out_size(each.feedback) or "/" in each.feedback]


@pytest.mark.parametrize(("mbu", "limit"), [(0.9, "memory bandwidth limits it"), (0.3, "no peak limits it yet")])
def test_feedback_says_what_limits_the_worst_shown_case(mbu, limit):
    twice = evolve(timing(100), kernels={"load": 1, "sum": 1})
    worst = row(timing=twice, metrics={"speedup": 0.5, "mbu": mbu}, flags=("synchronizing",))
    others = [row(metrics={"speedup": 2}), row(case={"rows": 7}, metrics={"speedup": 0.1}, label=HELD_OUT)]
    assert success_text(SimpleNamespace(speedup=1, baseline="torch", ungraded_bf16_cases=0), [*others, worst]) == (
        "It passed, at 1 times the speed of torch. It does worst on rows=1024 dtype=bf16, where it takes 100.0 µs "
        f"against 50.00 µs. There it reaches {mbu:.0%} of peak memory bandwidth, so {limit}. "
        "A call launches 2 kernels: load, sum. It copies to or from the host, as `.item()` does."
    )


def test_a_kernel_meets_no_held_out_case_until_the_shown_ones_are_over(judge):
    telltale = """
        import os, pathlib

        def square(x):
            sizes = pathlib.Path(os.environ["TRITON_HOME"], "sizes")
            if len(x) != 64:
                sizes.write_text(str(len(x)))
            elif sizes.exists():
                raise ValueError(sizes.read_text())
            return torch.from_numpy(x.numpy() ** 2)
    """
    futures = [judge.submit("toy::square", textwrap.dedent(telltale) + "#" * number) for number in range(3)]
    assert [future.result().reason for future in futures] == [None] * 3


def test_baselines_and_verdicts_are_reused_and_outlast_a_restart(judge, options):
    first, other = [judge.grade("toy::halve", source) for source in (HALVE, f"{HALVE}\n")]
    broken = judge.grade("toy::halve", "(")
    rows = [row for row in opbench.load(options["out"]) if row.op == "toy::halve"]
    assert len({row.time for row in rows if row.candidate is None and row.timing}) == 1
    assert {row.candidate for row in rows} == {None, first.candidate, other.candidate, broken.candidate}
    assert (options["out"] / first.candidate).read_text() == HALVE

    before = runs(options)
    assert judge.grade("toy::halve", HALVE) is first
    with Judge(**options) as restarted:
        assert [restarted.grade("toy::halve", source) for source in (HALVE, "(")] == [first, broken]
    assert runs(options) == before
    with pytest.raises(OpbenchError, match="closed"):
        restarted.grade("toy::halve", HALVE)
    with Judge(**options, allow_torch=True) as other_rules:
        other_rules.grade("toy::halve", "(")
    assert len(runs(options) - before) == 1


def test_a_kill_is_not_remembered_since_the_machine_may_have_been_short_of_memory(judge):
    first, second = [judge.grade("toy::halve", "import os\nos.kill(os.getpid(), 9)\n") for _ in range(2)]
    assert (first.status, second.status, first is second) == ("crash", "crash", False)


def test_a_killed_worker_neither_fails_a_right_kernel_nor_spares_a_wrong_one_a_hazard(write):
    with Judge(device="cpu", plugin=write("ops.py", FAULTY_MACHINE), keys=KEYS, held_out=False) as judge:
        for source, status in ((SQUARE, "passed"), (WRONG_AT_OTHER_SIZES, "mismatch")):
            mark = write("to_kill", "")
            verdict = judge.grade("square", source)
            assert (verdict.status, mark.exists()) == (status, False)
        assert "opbench-judge-" not in verdict.reason, "its folder is temporary"


def test_a_process_that_cannot_start_is_no_verdict_and_no_files_pile_up(write, tmp_path, monkeypatch):
    broken = write("broken", "")
    monkeypatch.setattr("tempfile.TemporaryDirectory", functools.partial(tempfile.TemporaryDirectory, dir=tmp_path))
    keys = KEYS | {"hazards": False}
    with Judge(device="cpu", plugin=write("ops.py", FAULTY_MACHINE), keys=keys, held_out=False) as judge:
        verdict = judge.grade("square", SQUARE)
        assert (verdict.status, "a sealed process did not start" in verdict.reason) == ("unjudged", True)
        broken.unlink()
        assert [judge.grade("square", source).status for source in (SQUARE, "(")] == ["passed", "error"]
        (folder,) = tmp_path.glob("opbench-judge-*")
        assert list(folder.rglob("kernel.py")) == []
        assert len(list(folder.rglob("results.jsonl"))) <= 1  # The last batch may not have ended yet.


def test_a_judge_that_cannot_confine_refuses_at_once(options, monkeypatch):
    monkeypatch.setattr(landlockpy, "abi_version", lambda: 0)
    with pytest.raises(Unsupported, match="--unconfined"):
        Judge(**options)
    Judge(**options, unconfined=True).close()


def test_bad_arguments_are_refused(judge, options, write):
    with pytest.raises(BadInput, match="the nearest is 'toy::square'"):
        judge.submit("toy::sqare", SQUARE)
    with pytest.raises(BadInput, match="must both be text"):
        judge.submit("toy::square", SQUARE.encode())
    with pytest.raises(BadInput, match="neither empty nor the folder of a judge"):
        Judge(**options | {"out": write("mine/notes.txt", "").parent})


def test_the_queue_is_bounded_and_a_repeat_takes_no_room():
    backlog = Backlog(size=2, takers=2)
    (first, _), (second, _) = [backlog.reserve(key, wait=False) for key in "ab"]
    assert backlog.reserve("a", wait=False) == (first, False)
    with pytest.raises(QueueFull):
        backlog.reserve("c", wait=False)
    backlog.put("a")
    backlog.put("b")
    assert backlog.take(14) == ["a"]
    backlog.answer("a", 1)
    assert (first.result(), backlog.reserve("a", wait=False)[1]) == (1, True)
    backlog.close(abandon=True)
    assert (backlog.take(14), type(second.exception())) == ([], OpbenchError)


def test_the_example_rewards_completions_as_trl_passes_them(judge):
    example = runpy.run_path(str(Path(__file__).parents[2] / "docs/examples/reward.py"))
    (row,) = example["examples"](judge, ["toy::square"])
    assert "def square(x)" in row["prompt"][0]["content"]
    replies = [says(SQUARE)["text"], says(WRONG_SQUARE)["text"], "I cannot do that.", "def relu(x):\n    return x\n"]
    right, *others = example["KernelReward"](judge)(
        prompts=[row["prompt"]] * 4,
        completions=[[{"role": "assistant", "content": reply}] for reply in replies],
        completion_ids=[[]] * 4,
        op=[*[row["op"]] * 3, "bad::relu"],
        trainer_state=None,
    )
    assert 1 < right <= 3
    assert others == [0, 0, None]


@contextlib.contextmanager
def service(*words, cwd):
    """Yields a function that posts a body, by default with the token that the service printed."""
    command = [sys.executable, "-m", "opbench", "serve", "--port=0", *map(str, words)]
    variables = {name: value for name, value in os.environ.items() if name != "OPBENCH_TOKEN"}
    with subprocess.Popen(command, cwd=cwd, env=variables, stdout=subprocess.PIPE, text=True) as process:
        try:
            token, address = [process.stdout.readline().split()[-1] for _ in range(2)]
            assert address.startswith("http://127.0.0.1:")

            def post(body, token=token):
                with contextlib.closing(http.client.HTTPConnection(address.removeprefix("http://"))) as connection:
                    headers = {"Authorization": f"Bearer {token}"} if token else {}
                    connection.request("POST", "/grade", body if isinstance(body, bytes) else json.dumps(body), headers)
                    response = connection.getresponse()
                    return response.status, json.load(response)

            yield post
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 0


def test_the_service_grades_only_well_formed_requests_that_bring_its_token(options, tmp_path):
    asked = {"op": "toy::square", "source": SQUARE}
    flags = ["--set=hazards=off", "--queue-size=1", "--out=out"]
    with service("--plugin", options["plugin"], *QUICK, *flags, cwd=tmp_path) as post:
        assert [post(asked, token)[0] for token in (None, "guess", "é")] == [401] * 3
        malformed = [b"{", b"\xff", b"[" * 5000, [], {"op": "toy::square"}, asked | {"op": "x"}, asked | {"more": 1}]
        assert [post(body)[0] for body in malformed] == [400] * len(malformed)
        assert post(b" " * (2**21 + 1))[0] == 413
        assert not list(tmp_path.rglob("kernel.py"))
        (tmp_path / "out/candidates").write_text("")  # No folder can be made in it.
        assert post(asked)[0] == 500
        (tmp_path / "out/candidates").unlink()
        with ThreadPoolExecutor() as clients:
            (status, verdict), (refused, _) = sorted(clients.map(post, [asked, asked | {"source": f"{SQUARE}#"}]))
    assert refused == 503
    assert (status, verdict["status"], verdict["reason"]) == (200, "passed", None)
    assert verdict["speedup"] > 0
    assert verdict["feedback"].startswith("It passed")
    assert verdict["candidate"] in {row.candidate for row in opbench.load(tmp_path / "out")}
