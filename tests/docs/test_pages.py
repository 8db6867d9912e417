"""The manual's links lead somewhere, the commands in its prose exist, and its tables are complete."""

import re
import subprocess
import sys
import typing

import attrs
import click
import pytest

import opbench
import opbench.testing
from opbench import sdk
from opbench.cli.main import build
from opbench.model.settings import READERS
from support.manual import PAGES, PATHS, ROOT, prose, text_of

ANY_FLAG_IS_A_KEY = ("run", "kernel")


def anchors(path):
    [page] = [name for name, each in PAGES.items() if each == path.resolve()]
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        linked = PAGES[page].parent / target if target else PAGES[page]
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), f"{target}#{anchor}"


def test_the_site_builds_with_every_page_in_its_navigation(tmp_path):
    assert len(PAGES) == len(PATHS), "two pages have one name"
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_commands_and_flags_in_prose_exist():
    root = build()
    mentions = [each for page in PAGES for each in re.findall(r"`opbench\s([a-z][^`]*)`", prose(page))]
    assert mentions
    for mention in mentions:
        command, words = root, mention.split()
        while isinstance(command, click.Group) and words:
            assert words[0] in command.commands, mention
            command = command.commands[words.pop(0)]
        if command.name not in ANY_FLAG_IS_A_KEY:
            known = {flag for each in command.params for flag in each.opts}
            assert {word for word in words if word.startswith("--")} <= known, mention


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("results", sdk.FLAGS),
        ("results", attrs.fields_dict(opbench.Timing).keys() - {"flags"}),
        ("results", attrs.fields_dict(opbench.Result)),
        ("results", typing.get_args(opbench.ReasonCode)),
        ("api", opbench.testing.__all__),
        ("commands", READERS),
        ("commands", build().commands),
        ("plugins", attrs.fields_dict(opbench.Op)),
        ("plugins", attrs.fields_dict(opbench.Implementation)),
    ],
)
def test_every_name_is_in_its_page(page, names):
    text = text_of(page)
    assert [name for name in names if not re.search(rf"`{name}\b", text)] == []


def test_opbench_exports_what_the_api_page_shows_and_no_more():
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", text_of("api"), re.MULTILINE))
    assert sorted(re.findall(r"`(\w+)`", first_cells)) == opbench.__all__
    assert all(getattr(opbench, name) for name in opbench.__all__)
