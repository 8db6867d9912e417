"""Every example in the manual runs as written and in its page's order, unless `DEPARTURES` says why it cannot."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.departures import AS_WRITTEN, DEPARTURES, EXAMPLES, departure_of, left_to, pattern_of
from support.manual import ROOT, own_examples
from support.reader import Reader

PAGES_TO_FOLLOW = dict.fromkeys(page for page, example in EXAMPLES if departure_of(page, example).runs)
PAGES_FOR_A_GPU = dict.fromkeys(page for page, each in EXAMPLES if departure_of(page, each).gpu_exits is not None)


@pytest.mark.parametrize("page", PAGES_TO_FOLLOW)
def test_a_page_can_be_followed(request, page):
    with Reader(page, request) as reader:
        for example in own_examples(page):
            if (departure := departure_of(page, example)).runs:
                reader.follow(example, departure)


@pytest.mark.gpu
@pytest.mark.parametrize("page", PAGES_FOR_A_GPU)
def test_what_needs_a_gpu_runs_as_written(request, monkeypatch, page):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    expected, found = {}, {}
    with Reader(page, request) as reader:
        for example in own_examples(page):
            if example.language == "python" or example.text.startswith("cd "):
                reader.follow(example, AS_WRITTEN)
            elif (code := departure_of(page, example).gpu_exits) is not None:
                expected[example.text], found[example.text] = code, subprocess.run(example.text, shell=True).returncode
    assert found == expected


def test_every_departure_is_needed():
    assert DEPARTURES.keys() - {pattern_of(page, example) for page, example in EXAMPLES} == set()


def test_a_file_that_examples_are_left_to_takes_them():
    [suite] = left_to(ROOT / ".ci/run")
    assert suite.text in (ROOT / ".ci/run").read_text().splitlines()
    files = {each.run_by for each in DEPARTURES.values() if each.run_by.endswith(".py")}
    assert [name for name in files if "left_to(__file__)" not in (ROOT / name).read_text()] == []
