"""Runs the manual's examples as its reader would."""

import contextlib
import linecache
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
import uuid
from pathlib import Path

import pytest
from attrs import evolve

import opbench
from opbench.sdk import to_json, with_samples
from support import user_files
from support.departures import edited
from support.evaluation import endpoint
from support.manual import ROOT


class Reader(contextlib.ExitStack):
    """Follows a page in a scratch folder, which has the checkout's examples and the files that a user would bring."""

    def __init__(self, page, request):
        super().__init__()
        self._fixture, self._names, self._service = request.getfixturevalue, {"__name__": "__main__"}, None
        self._cli, self._folder, self._monkeypatch = map(self._fixture, ("cli", "tmp_path", "monkeypatch"))
        for name in ("docs/examples", "tests/bench"):
            shutil.copytree(ROOT / name, self._folder / name)
        user_files.bring(page, self._folder)
        if (site := self._folder / "site").exists():
            self._monkeypatch.syspath_prepend(site)

    def follow(self, example, departure):
        assert example.language in ("sh", "python", "toml"), f"mark output as `text`:\n{example.text}"
        getattr(self, f"_{example.language}")(edited(example.text, departure.edits), departure)

    def _sh(self, line, departure):
        words = [*shlex.split(line.replace("/tmp/", f"{self._folder}/")), *departure.more.split()]
        match words:
            case ["cd", folder]:
                self._monkeypatch.chdir(self._folder / folder)
            case ["export", assignment]:
                self._monkeypatch.setenv(*assignment.split("=", 1))
            case ["opbench", "serve", *_]:
                self._service = self.enter_context(serving(words))
            case _:
                prepare_files(words, departure)
                with pytest.MonkeyPatch.context() as patch:
                    if departure.interpreted:
                        patch.setenv("TRITON_INTERPRET", "1")
                    code, output = self._run(words)
                assert code == departure.exits, f"{line}\n{output}"
                assert re.search(departure.prints, output), f"{line}\n{output}"

    def _run(self, words):
        match words:
            case ["opbench", "generate", *_]:
                with endpoint({"": [{"text": Path("reply.md").read_text()}]}) as (address, _):
                    outcome = self._cli(*words[1:], *([] if "--agent" in words else ["--base-url", address]), "--json")
                assert outcome.code or outcome.json["runs"][0]["overall"]["pass_at_k_by_round"] == {"1": 1}
            case ["opbench", "eval", *_]:  # It exits 0 for wrong candidates too.
                outcome = self._cli(*words[1:])
                rows = [] if outcome.code else opbench.load(words[words.index("--out") + 1])
                graded = [row for row in rows if row.candidate and row.case.get("dtype") != "bf16"]  # Not on a CPU.
                assert outcome.code or {row.reason for row in graded} == {None}, words
            case ["opbench", *arguments]:
                outcome = self._cli(*arguments)
            case ["python", script, *arguments]:  # In this process, which has imported torch.
                self._monkeypatch.setattr("sys.argv", [script, *arguments])
                self._monkeypatch.syspath_prepend(Path(script).parent.resolve())
                with pytest.raises(SystemExit) as exited:
                    runpy.run_path(script, run_name="__main__")
                return exited.value.code, ""
            case ["curl", *_]:
                return curl(words, *self._service)
            case _:
                pytest.fail(f"list this in DEPARTURES: {words}")
        return outcome.code, outcome.stdout + outcome.stderr

    def _python(self, text, _):
        # As in a notebook, where Triton finds a kernel's source in the cache of lines.
        cell = f"<cell {uuid.uuid4()}>"
        self._monkeypatch.setitem(linecache.cache, cell, (len(text), None, text.splitlines(keepends=True), cell))
        with pytest.raises(opbench.CheckFailed) if "# raises CheckFailed" in text else contextlib.nullcontext():
            exec(compile(text, cell, "exec"), self._names)
        if "opbench_implementations" in text:
            assert list(self._names["opbench_implementations"]())
        for name, fixture in re.findall(r"^def (test_\w+)\((\w+)\)", text, re.MULTILINE):
            self._names[name](self._fixture(fixture))

    def _toml(self, text, departure):
        Path("suite.toml").write_text(text)
        self._sh("opbench run --suite suite.toml --out suite", departure)
        assert {row.op for row in opbench.load("suite") if row.correct} == set(tomllib.loads(text)["ops"])


@contextlib.contextmanager
def serving(words):
    """Yields the service's token and address. Stopped, it must exit 0."""
    variables = {name: value for name, value in os.environ.items() if name != "OPBENCH_TOKEN"}
    with subprocess.Popen([sys.executable, "-m", *words], env=variables, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield [process.stdout.readline().split()[-1] for _ in range(2)]
        finally:
            process.terminate()
    assert process.returncode == 0


def curl(words, token, address):
    words = [edited(word, ((r"\$OPBENCH_TOKEN", token), (r"^http://[^/]*", address))) for word in words]
    done = subprocess.run([*words, "--noproxy", "*"], capture_output=True, text=True)
    return done.returncode, done.stdout


def prepare_files(words, departure):
    for path in map(Path, words):
        if departure.file_edits and path.suffix == ".toml":
            assert opbench.plan(suite=path)  # At its own sizes.
        if departure.file_edits and path.suffix in (".toml", ".json"):
            path.write_text(edited(path.read_text(), departure.file_edits))
        if departure.steadied and (path / "results.jsonl").exists():
            steady(path)


def steady(folder):
    rows = [
        evolve(
            row,
            timing=with_samples(row.timing, [[100.0] * 9] * 5),  # One round decides nothing on a CPU.
            flags=(),
            metrics=dict.fromkeys(row.metrics, 1.0),
        )
        for row in opbench.load(folder)
    ]
    (folder / "results.jsonl").write_text("".join(f"{to_json(row)}\n" for row in rows))
