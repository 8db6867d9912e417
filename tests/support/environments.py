"""Virtual environments that borrow this one's packages, so that installing needs no index and little time."""

import json
import os
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

OFFLINE = {
    "PIP_NO_INDEX": "1",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    # For these two, pip takes the value as that of the option without its "no".
    "PIP_NO_BUILD_ISOLATION": "0",
    "PIP_NO_COMPILE": "0",
}


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Environment:
    def __init__(self, folder, *, with_opbench=False):
        venv.create(folder, symlinks=True)
        self.folder, self.python = folder, folder / "bin/python"
        [self.site] = folder.glob("lib/*/site-packages")
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if "opbench" in entry.name and not with_opbench:
                continue
            if entry.suffix == ".dist-info":  # uv does not count one that is a link.
                shutil.copytree(entry, self.site / entry.name, copy_function=os.symlink)
            else:
                (self.site / entry.name).symlink_to(entry)
        for name in ("pip", "pytest"):
            (folder / "bin" / name).write_text(f'#!/bin/sh\nexec "{self.python}" -m {name} "$@"\n')
            (folder / "bin" / name).chmod(0o755)

    def sh(self, line, cwd=None, **variables):
        """The output of a command line, which must exit 0."""
        # The make that runs this suite would pass its own ARGS on.
        inherited = {name: value for name, value in os.environ.items() if name not in ("MAKEFLAGS", "PYTHONPATH")}
        path = f"{self.folder / 'bin'}{os.pathsep}{os.environ['PATH']}"
        return call("sh", "-c", line, cwd=cwd or self.folder, env=inherited | OFFLINE | {"PATH": path, **variables})

    def opbench(self, arguments):
        return json.loads(self.sh(f"bin/opbench {arguments} --json"))
