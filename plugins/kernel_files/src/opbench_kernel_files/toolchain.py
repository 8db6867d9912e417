"""What a vendor supplies so that `opbench kernel` takes its compiled files."""

from abc import ABC, abstractmethod
from importlib.metadata import entry_points
from pathlib import Path

from opbench import BadInput, Job, Unsupported
from opbench_kernel_files.model import Build, Findings, Kernel

__all__ = ["Toolchain"]

GROUP = "opbench.toolchains"
_CUDA_HINT = "install opbench with its `cuda` extra, or `pip install ./vendor_cuda` in a checkout"


class Toolchain(ABC):
    """Registered in the entry-point group `opbench.toolchains`, under the suffix of its files. It imports no torch."""

    loader: str
    """Makes an implementation of a source whose arguments are a `KernelSpec`."""
    platform: str
    backends: tuple[str, ...]

    @abstractmethod
    def read(self, path: Path) -> Kernel:
        """Parses a file, or raises `BadInput`."""

    @abstractmethod
    def compile(self, kernel: Kernel, build: Build) -> tuple[str, bool]:
        """Gives the architecture built for, and False if the build was cached."""

    @abstractmethod
    def sanitize(self, job: Job) -> Findings:
        """Makes the job's call once under the vendor's checkers."""

    @abstractmethod
    def profile(self, job: Job, report: Path) -> Findings:
        """Makes the job's call once under the vendor's profiler, which saves to `report` plus a suffix."""


def toolchain_for(path: Path) -> Toolchain:
    suffix = path.suffix.lower().removeprefix(".")
    for entry_point in entry_points(group=GROUP, name=suffix):
        found: Toolchain = entry_point.load()()
        return found
    if suffix == "cu":
        raise Unsupported(f"{path.name} needs opbench-cuda: {_CUDA_HINT}")
    raise BadInput(f"{path} is not a kernel file: its name must end in .cu or .py")


def toolchain_on(platform: str) -> Toolchain | None:
    installed: list[Toolchain] = [each.load()() for each in entry_points(group=GROUP)]
    return next((each for each in installed if each.platform == platform), None)
