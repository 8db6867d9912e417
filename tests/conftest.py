import functools
import gc
import json
import os
import textwrap
from typing import NamedTuple

import pytest
from hypothesis import settings

import opbench
from opbench.cli.main import main
from opbench.processes import child

os.environ["OPBENCH_LOCKS"] = "off"  # Tests in parallel would otherwise queue for the CPU.
os.environ["OPBENCH_STANDBY_SECONDS"] = "0"
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
child._server._preloaded += ("support.fork_server:preload",)


@functools.cache
def has_gpu():
    return any(device.platform == "nvidia" for device in opbench.catalogue().devices)


def pytest_collection_finish():
    gc.freeze()  # Each full collection would walk all the libraries that the tests import.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    os.environ.setdefault("OPBENCH_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


class Outcome(NamedTuple):
    code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch):
    """Runs `opbench ARGUMENT...` in tmp_path. It stays in this process, so that tests share one fork server."""
    monkeypatch.chdir(tmp_path)

    def invoke(*arguments):
        capfd.readouterr()
        words = [str(each) for each in arguments]
        monkeypatch.setattr("sys.argv", ["opbench", *words])
        with pytest.raises(SystemExit) as exited:
            main(words)
        return Outcome(exited.value.code, *capfd.readouterr())

    return invoke


@pytest.fixture
def write(tmp_path):
    """Writes dedented text to a file under tmp_path, and gives its path."""

    def write_file(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text), encoding="utf-8")
        return path

    return write_file
