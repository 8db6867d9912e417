"""The manual's examples run, its links lead somewhere, and its tables are complete."""

import re
import shlex
from pathlib import Path

import attrs
import pytest

import opbench
from opbench.cli.main import build
from opbench.sweep.settings import READERS

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("README*.md"), *(ROOT / "docs").rglob("*.md")])


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("opbench ")]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("name", ["commands", "plugins", "migrating"])
def test_the_examples_of_a_page_run(cli, tmp_path, name):
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    page = ROOT / "docs" / f"{name}.md"
    assert commands(page)
    for command in commands(page):
        outcome = cli(*command)
        assert outcome.code in ((0, 4) if command[0] == "compare" else (0,)), (command, outcome.stderr)
    for code in blocks(page, "python"):
        exec(code, {})
    for text in blocks(page, "toml") if name == "commands" else ():
        (tmp_path / "suite.toml").write_text(text)
        assert {job.op for job in opbench.plan(suite="suite.toml")} == {"rms_norm", "matmul"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_exist_and_links_lead_somewhere(page):
    assert {command[0] for command in commands(page)} <= {*build().commands, "--help"}
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), f"{target}#{anchor}"


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("results", opbench.FLAGS),
        ("results", attrs.fields_dict(opbench.Timing).keys() - {"flags"}),
        ("results", attrs.fields_dict(opbench.Result)),
        ("commands", READERS),
        ("commands", build().commands),
        ("plugins", attrs.fields_dict(opbench.Op)),
        ("plugins", attrs.fields_dict(opbench.Implementation)),
    ],
)
def test_every_name_is_in_its_page(page, names):
    text = (ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8")
    assert [name for name in names if not re.search(rf"`{name}\b", text)] == []
