"""Has a worker begin with a command's compilers while its jobs are still being planned."""

import contextlib
import threading
from collections.abc import Collection
from typing import Any

from opbench import sdk
from opbench_kernel_files.model import Build, Kernel
from opbench_kernel_files.toolchain import Toolchain, toolchain_for


def give_head_start(kernels: Collection[Kernel], build: Build) -> None:
    """For kernels that are not sealed."""
    files = [file for kernel in kernels for file in kernel.files]
    # Triton reads some of its variables as it is imported, which a file that sets them must come before.
    triton = any(kernel.backend == "triton" for kernel in kernels)
    triton = triton and not any(b"TRITON_" in file.read_bytes() for file in files)
    compiled = [kernel for kernel in kernels if not kernel.is_python]
    with sdk.current_engine() as engine:
        engine.start_worker(f"{__name__}:begin", triton=triton, kernels=compiled[: sdk.usable_cores()], build=build)


def begin(triton: bool, kernels: list[Any], build: Any) -> None:
    """In that worker. Whatever fails here fails again in the job, whose row says why."""

    def compile_quietly(toolchain: Toolchain, kernel: Kernel) -> None:
        with contextlib.suppress(Exception):
            toolchain.compile(kernel, sdk.from_data(build, Build))

    present = sdk.platforms_with_device_files()
    sdk.registry()
    sdk.load_group("loaders")
    for preload in (each for platform in present if triton for each in sdk.preloads(platform)):
        preload()
    for kernel in sdk.from_data(kernels, list[Kernel]):
        if (toolchain := toolchain_for(kernel.path)).platform in present:
            threading.Thread(target=compile_quietly, args=(toolchain, kernel), daemon=True).start()
