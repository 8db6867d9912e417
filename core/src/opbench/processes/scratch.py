"""Temporary folders that do not outlast this process, even if it is killed."""

import contextlib
import functools
import os
import shutil
import subprocess
import tempfile
import weakref
from pathlib import Path

_REMOVE_AT_END = 'read _; rm -rf "$0" || { sleep 1; rm -rf "$0"; }'
"""The second try is for a child that was still writing."""


class Scratch:
    """A new, empty folder at `path`. It goes with this object, or at `remove()`."""

    def __init__(self, within: Path | None = None) -> None:
        self.path = Path(tempfile.mkdtemp(dir=within or _root()[0]))
        self.remove = weakref.finalize(self, _remove, self.path)

    def remove_part(self, name: str) -> None:
        """Removes one folder within it."""
        _remove(self.path / name)


def _remove(folder: Path) -> None:
    with contextlib.suppress(RecursionError):
        shutil.rmtree(folder, ignore_errors=True)


@functools.cache
def _root() -> tuple[str, subprocess.Popen[bytes]]:
    """The folder of them all, and a shell that removes it when its input closes."""
    folder = os.path.realpath(tempfile.mkdtemp(prefix="opbench-"))
    return folder, subprocess.Popen(
        ["/bin/sh", "-c", _REMOVE_AT_END, folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env={"PATH": os.environ.get("PATH", os.defpath)},
        start_new_session=True,
    )
