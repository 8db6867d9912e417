import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest

SIMULATOR = Path(__file__).with_name("simulator")
WHEELS = {
    "torch-npu==2.13.0": ("_by_codegen.yaml", "_meta_registrations.py", "/profiler.py", "/experimental_config.py"),
    "mindiesd==3.1.0": ("torch213/libPTAExtensionOPS.so",),
}


@pytest.fixture(scope="session")
def wheels():
    """The parts of the real wheels that the simulator is held to. They are downloaded and read, never installed."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "opbench/wheels", "+".join(WHEELS))
    if folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        target = ["--python-version=3.11", "--platform=manylinux_2_28_x86_64", "--platform=manylinux_2_34_x86_64"]
        command = [sys.executable, "-m", "pip", "download", "--no-deps", "--retries=1", "--dest", scratch, *target]
        done = subprocess.run([*command, *WHEELS], capture_output=True, text=True)
        if done.returncode:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"cannot download the wheels: {done.stderr[-300:]}")
        endings = tuple(each for wanted in WHEELS.values() for each in wanted)
        for path in Path(scratch).glob("*.whl"):
            with zipfile.ZipFile(path) as wheel:
                wheel.extractall(Path(scratch, "read"), [name for name in wheel.namelist() if name.endswith(endings)])
        with contextlib.suppress(OSError):  # Another process may have got there first.
            Path(scratch, "read").rename(folder)
    return folder


@pytest.fixture(scope="session")
def cann(tmp_path_factory):
    """A stub installation. Its custom `Scale` is right, and its built-in one is 1% off."""
    if shutil.which("cc") is None:
        pytest.skip("needs a C compiler")
    home = tmp_path_factory.mktemp("cann")
    linked = [f"-L{home}/lib64", f"-Wl,-rpath,{home}/lib64,--no-as-needed", "-lnnopbase", "-lm"]
    for name, flags in {
        "lib64/libnnopbase.so": ["-DBASE"],
        "lib64/libopapi.so": ["-DBUILTIN", "-DGAIN=1.01", *linked],
        "opp/vendors/mine/op_api/lib/libcust_opapi.so": ["-DGAIN=1", *linked, "-lopapi"],
    }.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        subprocess.run(["cc", "-shared", "-fPIC", "-o", home / name, SIMULATOR / "cann.c", *flags], check=True)
    (home / "lib64/libascendcl.so").symlink_to("libnnopbase.so")
    (home / "opp/vendors/config.ini").write_text("load_priority=absent, mine\r\n")
    (home / "msprof").touch(0o755)
    return home


@pytest.fixture
def simulated(wheels, cann, monkeypatch):
    """Workers started from now on find a simulated 910B."""
    monkeypatch.syspath_prepend(SIMULATOR)
    monkeypatch.setenv("SIMULATED_WHEELS", str(wheels))
    monkeypatch.setenv("ASCEND_HOME_PATH", str(cann))
    monkeypatch.setenv("ASCEND_OPP_PATH", str(cann / "opp"))
    monkeypatch.setenv("PATH", str(cann), prepend=os.pathsep)
    monkeypatch.delenv("ASCEND_CUSTOM_OPP_PATH", raising=False)


@pytest.fixture
def simulated_950(simulated, monkeypatch):
    """The newest chip, with mindiesd."""
    monkeypatch.syspath_prepend(SIMULATOR / "optional")
    monkeypatch.setenv("SIMULATED_SOC", "260")
