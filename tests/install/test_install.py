"""Installs as users do, outside the checkout. Third-party packages are borrowed from this environment, for speed."""

import re
import shutil
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from support.departures import left_to
from support.environments import Environment, call

pytestmark = pytest.mark.install

ROOT = Path(__file__).parents[2]
MEMBERS = sorted(
    path.parent for pattern in ("core", "plugins/*", "vendor_*") for path in ROOT.glob(f"{pattern}/pyproject.toml")
)
[MAKE_RUN, PLAIN, FROM_GIT, FROM_WHEELS] = TRIED_FURTHER = [
    next(each.text for each in left_to(__file__) if re.search(pattern, each.text))
    for pattern in ("^make run", r"install \.$", r"git\+", "--find-links")
]
ONE_JOB = "rms_norm --device=cpu --backend=torch --rows=3 --check_only"


def dependencies_of(member):
    return tomllib.loads((member / "pyproject.toml").read_text())["project"]["dependencies"]


def backends(environment):
    return {backend["name"] for backend in environment.opbench("list")["backends"]}


def runs(environment):
    [row] = environment.opbench(f"run {ONE_JOB}")
    return row["passed"]


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "venv")


@pytest.fixture
def checkout(tmp_path):
    copy = tmp_path / "checkout"
    for member in MEMBERS:
        shutil.copytree(member, copy / member.relative_to(ROOT), ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(ROOT / "scripts", copy / "scripts")
    for name in ("pyproject.toml", "README.md", "Makefile", "requirements-dev.txt"):
        shutil.copy(ROOT / name, copy)
    return copy


@pytest.fixture
def wheels(checkout, tmp_path):
    call(sys.executable, checkout / "scripts/build_wheels.py", tmp_path / "dist")
    shutil.rmtree(checkout)
    return tmp_path / "dist"


def test_make_run(checkout):
    environment = Environment(checkout / ".venv-run")
    assert "1 ok" in environment.sh(MAKE_RUN, checkout, ARGS=ONE_JOB)


def test_from_a_checkout_and_a_vendor_comes_and_goes_alone(environment, checkout):
    environment.sh(PLAIN, checkout)
    before = backends(environment)
    environment.sh("pip install ./vendor_triton", checkout)
    assert "triton" in backends(environment) - before
    environment.sh("pip uninstall -y opbench-triton")
    assert backends(environment) == before


@pytest.mark.parametrize("line", [each.text for each in left_to(__file__) if each.text not in TRIED_FURTHER])
def test_the_manuals_other_installs(environment, checkout, line):
    environment.sh(line, checkout)
    for extra in re.findall(r"\[(\w+)\]", line):  # pip only warns of one that does not exist.
        assert (environment.site / f"opbench_{extra}").is_dir()


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_from_a_git_url(environment, checkout, installer):
    for command in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit -m all"):
        call("git", *command.split(), cwd=checkout)
    line = FROM_GIT.replace("URL", f"file://localhost{checkout}")
    if installer == "uv":
        line = f"{sys.executable} -m uv {line} --no-index --no-build-isolation --no-cache --python {environment.python}"
    environment.sh(line)
    shutil.rmtree(checkout)
    assert runs(environment)
    assert (environment.site / "opbench_cuda").is_dir()


def test_from_wheels_with_the_checkout_gone(environment, wheels):
    assert len(list(wheels.iterdir())) == len(MEMBERS) + 1
    for wheel in wheels.iterdir():
        names = zipfile.ZipFile(wheel).namelist()
        assert wheel.name.startswith("opbench-") or any(name.endswith("/py.typed") for name in names)
    environment.sh(FROM_WHEELS, wheels.parent)
    assert runs(environment)
    assert (environment.site / "opbench_cuda").is_dir()


@pytest.mark.parametrize("vendor", ["opbench-triton", "opbench-npu"])
def test_a_vendors_wheel_alone_brings_the_core_and_its_ops(environment, wheels, vendor):
    environment.sh(f"pip install --find-links {wheels} {vendor}")
    assert runs(environment)
    assert vendor.removeprefix("opbench-") in backends(environment)


@pytest.mark.parametrize("member", [each for each in MEMBERS if each.name != "core"], ids=lambda path: path.name)
def test_a_member_depends_on_the_core_and_on_nothing_that_a_build_of_torch_pins(member):
    """Any other version of such a package makes pip replace torch. tests/bench/stacks.py asks a resolver."""
    required = dependencies_of(member)
    assert "opbench-core" in {Requirement(each).name for each in required}
    pinned = r"opbench|torch|torch-npu|vllm|pytorch-triton|triton.*|cupti-.*|cuda-.*|nvidia-(?!ml-py).*"
    others = [each for each in required if each not in dependencies_of(ROOT / "core")]
    assert [each for each in others if re.fullmatch(pinned, Requirement(each).name)] == []


def test_all_members_have_one_version_and_pin_their_siblings_to_it():
    projects = [tomllib.loads((folder / "pyproject.toml").read_text())["project"] for folder in (ROOT, *MEMBERS)]
    [version] = {project["version"] for project in projects}
    siblings = [
        requirement
        for project in projects[1:]
        for listed in (project["dependencies"], *project.get("optional-dependencies", {}).values())
        for requirement in listed
        if requirement.startswith("opbench")
    ]
    assert len(siblings) >= len(MEMBERS) - 1
    assert [requirement for requirement in siblings if not requirement.endswith(f"=={version}")] == []


def test_the_import_contracts_cover_every_plugin():
    linter = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    packages = {path.parent.name for member in MEMBERS for path in member.glob("src/*/__init__.py")}
    [contract] = [contract for contract in linter["contracts"] if contract.get("forbidden_modules") == ["opbench.*"]]
    assert set(linter["root_packages"]) == {"opbench", *contract["source_modules"]} == packages
