import re
import shlex
from pathlib import Path

import pytest

from support.departures import left_to
from support.environments import Environment

PACKAGE = Path("opbench-ops-softcap")
SOURCES = PACKAGE / "src/opbench_ops_softcap"


@pytest.mark.install
def test_new_packages_install_and_pass_their_own_tests_and_so_does_what_the_guide_makes_of_one(cli, tmp_path):
    environment = Environment(tmp_path / "venv", with_opbench=True)
    shown = {
        kind: [each.text for each in left_to(__file__) if each.language == kind] for kind in ("sh", "python", "toml")
    }
    new, enter, install, test = shown["sh"]
    assert cli(*shlex.split(new)[1:]).code == 0
    assert " passed" in environment.sh(f"{enter} && {install} && {test}", tmp_path)

    op, backend, metric, reporter, tests = shown["python"]
    (SOURCES / "__init__.py").write_text("")
    (SOURCES / "op.py").write_text(op + backend)
    (SOURCES / "results.py").write_text(metric + reporter)
    (PACKAGE / "tests/test_softcap.py").write_text(tests)
    manifest = re.sub(r"\[project\.entry-points.*\n.*\n", "", (PACKAGE / "pyproject.toml").read_text())
    (PACKAGE / "pyproject.toml").write_text("\n".join([manifest, *shown["toml"]]))
    assert [cli("new", *words).code for words in (("op", "My-Op"), ("vendor", "acme", "--out", "hw"))] == [0, 0]
    environment.sh(f"{enter} && {install} ../opbench-ops-my-op ../hw", tmp_path)
    # The template has passed all its tests above, so one is enough to try a name that must be respelt.
    output = environment.sh(f"pytest -q {PACKAGE} opbench-ops-my-op hw -k 'inputs or not my_op'", tmp_path)
    assert re.search(r"^11 passed", output, re.MULTILINE)
    assert re.search(r"softcap fwd rows=100 cols=200 cap=30.0 dtype=fp32: [\d.]+ .s, [\d.]+× torch", output)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["op", "../up"], "a letter first"),
        (["op", "rms_norm"], "already has an op"),
        (["vendor", "cpu"], "already a platform"),
        (["op", "fine", "--out", "used"], "already exists"),
    ],
)
def test_a_bad_name_or_a_used_folder_is_refused(cli, write, tmp_path, arguments, message):
    kept = write("used/README.md", "mine")
    outcome = cli("new", *arguments)
    assert (outcome.code, message in outcome.stderr) == (2, True)
    assert ([path for path in tmp_path.rglob("*") if path.is_file()], kept.read_text()) == ([kept], "mine")
