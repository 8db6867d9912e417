"""A full disk, a broken output, a damaged cache and a plugin that aborts are never taken for a wrong kernel."""

import io
import logging
import os
import resource
import subprocess
import sys
from types import SimpleNamespace

import pytest

import opbench
from opbench.files import peaks
from support.hostile_text import HOSTILE, assert_inert_on_a_terminal
from support.results import row, write_run

RUN = ["run", "rms_norm", "--device", "cpu", "--backend", "torch", "--preset", "smoke", "--set", "hazards=off"]
CHECK = [*RUN, "--set", "check_only=true", "--out", "out"]


@pytest.fixture
def command(tmp_path):
    def start(*words, variables=(), **options):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        environment = os.environ | dict(variables)
        return subprocess.run([sys.executable, "-m", "opbench", *words], cwd=tmp_path, env=environment, **streams)

    return start


def errors(ended):
    assert b"Traceback" not in ended.stderr
    return ended.returncode, ended.stderr.count(b"error: ")


@pytest.mark.parametrize("words", [CHECK, ["--help"]], ids=["run", "help"])
def test_a_full_output(command, words):
    with open("/dev/full", "w") as full:
        assert errors(command(*words, stdout=full)) == (2, 1)


@pytest.mark.parametrize("words", [CHECK, ["--help"]], ids=["run", "help"])
def test_a_closed_pipe(command, words):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as pipe:
        assert errors(command(*words, stdout=pipe)) == (141, 0)


def test_a_closed_output(command):
    assert errors(command("list", preexec_fn=lambda: os.close(1))) == (2, 1)


def test_a_full_standard_error_changes_no_exit_code(command, tmp_path):
    write_run(tmp_path / "run", [row()])
    with open("/dev/full", "w") as full:
        assert command("baseline", "run", "--out", "base.json", stderr=full).returncode == 0


@pytest.mark.parametrize("room", [100, 20_000])
def test_a_disk_that_fills_up(command, room):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    many = ["--set", f"rows={','.join(map(str, range(1, 21)))}", "--set", "cols=8", "--set", "repeat=100"]
    assert errors(command(*RUN, *many, "--set", "cache=warm", "--out", "out", preexec_fn=limit)) == (2, 1)


BUILDING = """
    from pathlib import Path
    from opbench import Implementation, hookimpl

    def build(case):
        {}

    @hookimpl
    def opbench_implementations():
        yield Implementation(op="rms_norm", backend="k", build=build)
"""
COMPILER_FAILS = 'raise RuntimeError("cc1plus: error writing to k.s: No space left on device")'


@pytest.mark.parametrize("build", ['Path("/dev/full").write_text("code")', COMPILER_FAILS])
def test_a_disk_that_fills_up_under_a_compiler_is_no_kernels_fault(cli, write, tmp_path, build):
    outcome = cli(*CHECK, "--backend", "k", "--plugin", write("k.py", BUILDING.format(build)))
    assert (outcome.code, "the disk filled up" in outcome.stderr) == (2, True)
    assert not any(stored.failed for stored in opbench.load(tmp_path / "out"))


@pytest.mark.parametrize(("free", "code"), [(0, 2), (2**40, 1)])
def test_sealed_code_is_believed_about_a_full_disk_only_if_it_is_full(cli, write, monkeypatch, free, code):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=free))
    plugin = write("k.py", BUILDING.format(COMPILER_FAILS))
    assert cli(*CHECK, "--backend=k", "--set=sealed=true", "--plugin", plugin).code == code


@pytest.mark.parametrize("encoding", ["gbk", "ascii"])
def test_a_narrow_encoding_still_shows_the_table(command, tmp_path, encoding):
    opbench.print_table([row(label="算子")], narrow := io.TextIOWrapper(io.BytesIO(), encoding))
    assert b"100.0 us" in narrow.buffer.getvalue()
    old, new = (write_run(tmp_path / name, [row(time=f"{name}-01-01T00:00:00Z")]) for name in ("2027", "2028"))
    ended = command("compare", old, new, variables={"PYTHONIOENCODING": encoding})
    assert (ended.returncode, b"100.0 " in ended.stdout) == (0, True)


@pytest.mark.parametrize(
    "text", ["", "{}", "[]", '{"tflops": {"bf16": -1}, "gbps": 9}', '{"tflops": {"bf16": 1}, "gbps": 0}']
)
def test_damaged_peaks_are_dropped_with_one_warning(tmp_path, monkeypatch, caplog, text):
    monkeypatch.setenv("OPBENCH_CACHE_DIR", str(tmp_path))
    device = opbench.Device(id="cpu", name="a CPU", platform="cpu")
    opbench.write_text(peaks.peaks_file(device), text)
    assert ([peaks.stored_peaks(device) for _ in range(2)], len(caplog.records)) == ([None, None], 1)


def test_a_plugin_file_that_aborts_is_named(cli, write):
    outcome = cli("list", "--plugin", write("aborting.py", "import os; os.abort()"))
    assert (outcome.code, "aborting.py failed to load: killed by SIGABRT" in outcome.stderr) == (2, True)


@pytest.mark.parametrize("group", ["ops", "commands", "reporters"])
def test_an_installed_plugin_that_aborts_is_named(command, write, tmp_path, group):
    write("site/aborting_pack.py", "import os; os.abort()")
    write("site/bad-1.dist-info/METADATA", "Name: bad\nVersion: 1\n")
    write("site/bad-1.dist-info/entry_points.txt", f"[opbench.{group}]\nbad = aborting_pack\n")
    ended = command("list", variables={"PYTHONPATH": str(tmp_path / "site")})
    [message] = (line for line in ended.stderr.splitlines() if line.startswith(b"error: "))
    assert (ended.returncode in (0, 1), b"the plugin bad (aborting_pack)" in message) == (False, True)


def test_a_child_that_ends_after_the_fork_server_prints_nothing():
    script = """if True:
        import signal, socket
        from opbench.processes import fork_server
        control, other_end = socket.socketpair()
        other_end.close()
        fork_server.serve(control)
        signal.raise_signal(signal.SIGCHLD)
    """
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True)
    assert (ended.returncode, ended.stderr) == (0, b"")


@pytest.mark.parametrize(
    "words",
    [
        ["report", "run", "--no-html", "--out", HOSTILE],
        ["report", "run", "--no-html", "--filter", f"op=rms_norm,{HOSTILE}"],
        ["baseline", "run", "--out", HOSTILE],
        ["compare", "run", HOSTILE],
        [*RUN, "--dry-run", "--backend", HOSTILE],
    ],
    ids=lambda words: words[0],
)
def test_escapes_in_what_a_command_repeats_are_inert(cli, tmp_path, monkeypatch, words):
    monkeypatch.setattr("click.utils.should_strip_ansi", lambda *_: False)  # As on a terminal.
    write_run(tmp_path / "run", [row()])
    outcome = cli(*(word.replace("\n", " ") for word in words))
    assert_inert_on_a_terminal(outcome.stdout + outcome.stderr)


def test_escapes_in_rows_and_in_a_stray_files_name_are_inert(tmp_path, caplog):
    rows = [row(backend=HOSTILE.replace("\n", ""), limits={HOSTILE: HOSTILE}), row(status="error", reason=HOSTILE)]
    opbench.print_table(rows, table := io.StringIO())
    assert_inert_on_a_terminal(table.getvalue())
    (write_run(tmp_path / "octocat\x1b[2J", [row()]) / "results.jsonl").write_text("torn")
    with caplog.at_level(logging.WARNING):
        opbench.load(tmp_path)
    assert_inert_on_a_terminal(caplog.records[0].getMessage())
