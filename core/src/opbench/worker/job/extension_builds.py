"""Gives each backend from a user's file a folder of its own for the extensions that torch builds.

torch builds an extension in a folder that is named after it alone. Two solutions often choose the same name, and
workers that built them side by side would load each other's code.
"""

import contextlib
import hashlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from opbench.files.text import cache_dir
from opbench.model.codec import to_json
from opbench.model.job import Job

_VARIABLE = "TORCH_EXTENSIONS_DIR"


def extension_folder(job: Job) -> Path | None:
    """The folder for a job's backend, unless that is installed. It outlasts edits, so that torch's cache works."""
    if not job.sources:
        return None
    files = [source.files for source in job.sources]
    owner = to_json([sys.version, str(torch.__version__), files, job.op, job.backend, job.candidate, job.config])
    root = Path(given) if (given := os.environ.get(_VARIABLE)) else cache_dir("extensions")
    return root / hashlib.sha256(owner.encode()).hexdigest()[:16]


def remove_stale_locks(folder: Path) -> None:
    """A build that was killed leaves its lock file, for which torch would wait for ever. A live one keeps it open."""
    for lock in folder.resolve().glob("*/lock"):
        processes = psutil.process_iter(["open_files"], ad_value=())
        if not any(file.path == str(lock) for process in processes for file in process.info["open_files"]):
            lock.unlink(missing_ok=True)


@contextlib.contextmanager
def building_in(folder: Path | None) -> Iterator[None]:
    """Within it, `load` and `load_inline` of torch build in this folder."""
    if folder is None:
        yield
        return
    before = os.environ.get(_VARIABLE)
    os.environ[_VARIABLE] = str(folder)
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(_VARIABLE, None)
        else:
            os.environ[_VARIABLE] = before
