"""Every example in the manual runs as written and in its page's order, unless `DEPARTURES` says why it cannot."""

import contextlib
import json
import linecache
import re
import shlex
import shutil
import tomllib
import uuid
from pathlib import Path
from typing import NamedTuple

import click
import pytest
from attrs import evolve

import opbench
from opbench.cli.main import build
from opbench.sdk import to_json, with_samples
from support import user_files
from support.evaluation import endpoint
from support.manual import PAGES, ROOT, examples


class Departure(NamedTuple):
    """A command that does not run is still parsed, and the files that it names must exist."""

    reason: str
    runs: bool = True
    more: str = ""
    exits: tuple[int, ...] = (0,)
    steadied: bool = False
    """True to give the run folders that it names equal times first, since two runs on a shared CPU may differ."""
    edits: tuple[tuple[str, str], ...] = ()
    """Patterns in its text, with their replacements."""

    def edited(self, text):
        for pattern, replacement in self.edits:
            text = re.sub(pattern, replacement, text)
        return text


def parsed(reason):
    return Departure(reason, runs=False)


def smaller(more, **rest):
    return Departure("slow on a CPU at its own size", more=more, **rest)


AS_WRITTEN = Departure("")
GPU_SIZED = Departure("its backends or sizes need a GPU", more="--dry-run")
NOISY = Departure("two runs on a shared CPU may differ", steadied=True)
UNTIMED = "an interpreted kernel has no times, so torch stands in for it"
TORCH_AT_SMALL_SIZES = (("cases = ", "softmax = lambda x, _: reference(x)\ncases = "), ("4096", "8"), ("16384", "64"))
ALSO_AS_CURRENT = (
    ('"trusted"', "out"),
    ("rounds=5", "rounds=2"),
    (r"opbench\.", 'for out in "trusted", "current": opbench.'),
)
CHECKED = "--set check_only=true --set hazards=off"
SHRUNK = smaller(f"--preset smoke {CHECKED}", edits=((r"\b\d{4,}\b", "64"), (r"--preset \S+|--set num_kv_heads=8", "")))
GENERATED = Departure(
    "a script on loopback stands in for the model, and answers one op",
    more=f"--op aten::cos --set dtype=fp32 --no-held-out {CHECKED}",
    edits=((r"--(base-url|dataset|op|op-name) \S+|--single-test", ""), (r"rounds \d", "rounds 1")),
)
INSTALLS = parsed("it installs packages, as tests/install and tests/core/authoring/test_packages.py do")

# The first whose pattern is found in "PAGE: EXAMPLE" applies.
DEPARTURES = {
    r": (pip install|make (run|dist)|pytest$)": INSTALLS,
    r": make test": parsed("it is this suite"),
    r": (\w+=\S+ )*python .*bench": parsed("it is a benchmark for an idle GPU"),
    r": opbench run .*tests/bench/": GPU_SIZED,
    r"^datasets: PYTHONPATH": parsed("it needs vLLM built for a GPU"),
    r"^ops/\w+: opbench run": SHRUNK,
    r"^README: opbench run rms_norm": GPU_SIZED,
    r"^README: opbench run matmul": smaller("--set K=64 --set N=64"),
    r": opbench accept .*(--backend triton|--baseline /tmp/first)": GPU_SIZED,
    r": opbench kernel .*\.cu --against": parsed("it needs a GPU, and is slow to compile; tests/vendor_cuda runs it"),
    r": opbench kernel (?!.*--compile-only).*\.cu\b": Departure("running it needs a GPU", more="--compile-only"),
    r": opbench kernel .*softmax_broken": smaller("--M=4 --N=100", exits=(1,)),
    r": opbench kernel .*softmax\.py": smaller("--M=4 --N=100"),
    r": opbench kernel .*--space": parsed("an interpreted kernel has no times; tests/core/functions tunes others"),
    r": opbench kernel rope": smaller("--hazards=off --check-only"),
    r": opbench kernel kernelbench": smaller("--batch_size=4 --features=64"),
    r": opbench eval docs/examples/candidates": smaller("--op aten::silu --no-held-out"),
    r"^README: opbench compare": Departure("the baseline at hand is from another device", exits=(3,)),
    r"^tutorial: (?s:.*)opbench\.tune": Departure(UNTIMED, edits=TORCH_AT_SMALL_SIZES),
    r"^tutorial: (?s:.*)rounds=5": Departure("the reader makes the second run", edits=ALSO_AS_CURRENT),
    r"^(tutorial|gate|migrating|pipeline): opbench (baseline|compare)": NOISY,
    r"^README: opbench optimize": parsed("its own page runs it"),
    r"^opinfo: .*flaggems": GPU_SIZED,
    r"^opinfo: opbench run": Departure("it takes minutes", edits=(("--dataset opinfo", "opinfo::cos"),)),
    r"^problem-sets: ": smaller("--set hazards=off --set cache=warm"),
    r"^models: opbench optimize": Departure("races are slow; tests/models has one", more="--backend triton"),
    r"^capture: opbench run": smaller("--set repeat=1 --set warmup=0 --set cache=warm --set hazards=off"),
    r"^pipeline: opbench pipeline cache$": smaller("--pattern zipf --steps 4 --warmup-batches 4"),
    r"^ascend: opbench check-npu": parsed("it needs an NPU; tests/vendor_npu runs it on a simulated one"),
    r"^cluster: RAY_ADDRESS": parsed("it needs a cluster; tests/executor_ray starts its own"),
    r"^judge: opbench serve": parsed("it runs until it is stopped; tests/evaluation starts and stops it"),
    r"^generate: transformers": parsed("it runs until it is stopped"),
    r"^generate: .*--agent": GENERATED._replace(
        edits=(*GENERATED.edits, ("my-agent --prompt.*'", "cat ../../../../reply.md'"))
    ),
    r"^generate: opbench": GENERATED,
    r"^add-an-op: (from|import|def) ": parsed("it is in the package that tests/core/authoring/test_packages.py runs"),
    r"^evaluation: @triton": parsed("it is the candidate that this page's commands grade"),
}


def own_examples(page):
    """A translation repeats its original's commands."""
    original = [words_of(each.text) for each in examples("README")] if page.startswith("README.") else []
    return [each for each in examples(page) if not original or words_of(each.text) not in original]


def departure_of(page, example):
    found = (each for pattern, each in DEPARTURES.items() if re.search(pattern, f"{page}: {example.text}"))
    return next(found, AS_WRITTEN)


def words_of(line):
    return shlex.split(line, comments=True)


class Reader:
    """Follows a page in a scratch folder, which has the checkout's examples and the files that a user would bring."""

    def __init__(self, cli, folder, monkeypatch):
        self._cli, self._folder, self._monkeypatch, self._names = cli, folder, monkeypatch, {"__name__": "__main__"}
        shutil.copytree(ROOT / "docs/examples", folder / "docs/examples")
        (folder / "tests").symlink_to(ROOT / "tests")

    def sh(self, line, departure):
        words = words_of(departure.edited(line).replace("/tmp/", f"{self._folder}/"))
        if not departure.runs:
            check_without_running(words)
        elif words[0] == "cd":
            self._monkeypatch.chdir(self._folder / words[1])
        elif words[0] == "export":
            self._monkeypatch.setenv(*words[1].split("=", 1))
        elif words[:2] == ["opbench", "generate"]:
            self._generate([*words[1:], *departure.more.split()])
        else:
            assert words[0] == "opbench", f"list this in DEPARTURES: {line}"
            for folder in map(Path, words) if departure.steadied else ():
                steady(folder / "results.jsonl")
            outcome = self._cli(*words[1:], *departure.more.split())
            assert outcome.code in departure.exits, f"{line}\n{outcome.stdout}{outcome.stderr}"
            if words[1] == "eval":  # It exits 0 for wrong candidates too.
                rows = opbench.load(words[words.index("--out") + 1])
                graded = [row for row in rows if row.candidate and row.case.get("dtype") != "bf16"]  # Not on a CPU.
                assert {row.reason for row in graded} == {None}, line

    def _generate(self, words):
        with endpoint({"": [{"text": Path("reply.md").read_text()}]}) as (address, _):
            outcome = self._cli(*words, *([] if "--agent" in words else ["--base-url", address]), "--json")
        assert outcome.code == 0, outcome.stderr
        assert outcome.json["runs"][0]["overall"]["pass_at_k_by_round"] == {"1": 1}, outcome.stdout

    def python(self, text, departure):
        text = departure.edited(text)
        # As in a notebook, where Triton finds a kernel's source in the cache of lines.
        cell = f"<cell {uuid.uuid4()}>"
        self._monkeypatch.setitem(linecache.cache, cell, (len(text), None, text.splitlines(keepends=True), cell))
        code = compile(text, cell, "exec")
        if departure.runs:
            with pytest.raises(opbench.CheckFailed) if "# raises CheckFailed" in text else contextlib.nullcontext():
                exec(code, self._names)
        if departure.runs and "opbench_implementations" in text:
            assert list(self._names["opbench_implementations"]())

    def toml(self, text, _):
        if ops := tomllib.loads(text).get("ops"):
            Path("suite.toml").write_text(text)
            assert {job.op for job in opbench.plan(suite="suite.toml")} == set(ops)

    def json(self, text, _):
        json.loads(text)


def steady(results):
    if results.exists():
        rows = [
            evolve(
                row,
                timing=with_samples(row.timing, [[100.0] * 9] * row.settings.rounds),
                flags=(),
                metrics=dict.fromkeys(row.metrics, 1.0),
            )
            for row in opbench.load(results.parent)
        ]
        results.write_text("".join(f"{to_json(row)}\n" for row in rows))


def check_without_running(words):
    while re.match(r"\w+=", words[0]):
        words = words[1:]
    assert [word for word in words if word.endswith((".py", ".cu", ".toml")) and not Path(word).exists()] == []
    match words:
        case ["opbench", *arguments]:
            command = build()
            while isinstance(command, click.Group):
                command = command.commands[arguments.pop(0)]
            command.make_context(command.name, arguments)
        case ["make", target, *_]:
            assert f"\n{target}:" in (ROOT / "Makefile").read_text()
        case ["pip", "install", *wanted] if "-e" not in wanted:
            ours = re.findall(r"(?:\.|opbench)\[(.*?)\]", " ".join(wanted))
            extras = {extra for each in ours for extra in each.split(",")}
            assert extras <= set(
                tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
            )


@pytest.mark.parametrize("page", [page for page in PAGES if own_examples(page)])
def test_a_page_can_be_followed(cli, tmp_path, monkeypatch, page):
    reader = Reader(cli, tmp_path, monkeypatch)
    user_files.bring(page, tmp_path)
    for example in own_examples(page):
        assert example.language in ("sh", "python", "toml", "json"), f"mark output as `text`:\n{example.text}"
        getattr(reader, example.language)(example.text, departure_of(page, example))


def test_every_departure_is_needed():
    lines = [f"{page}: {example.text}" for page in PAGES for example in own_examples(page)]
    used = {next((pattern for pattern in DEPARTURES if re.search(pattern, line)), None) for line in lines}
    assert DEPARTURES.keys() - used == set()
