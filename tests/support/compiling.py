"""Compiles Triton kernels for a GPU that is not there."""

import contextlib
import re
import subprocess
import tempfile
from typing import NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

# The most shared memory that one block may have, in bytes.
SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024}
ARCHITECTURES = tuple(SHARED_MEMORY)


class _AbsentDevice(NamedTuple):
    """As much of a Triton driver as compiling asks for."""

    arch: int

    def get_current_device(self):
        return f"absent sm_{self.arch}"

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)


@contextlib.contextmanager
def compiled_for(arch):
    """Within it a launch only compiles, for sm_ARCH. Yields the list that gathers the compiled kernels.

    So a test calls the real launcher, on CPU or `meta` tensors, and gets the kernels that a GPU would.
    """
    kernels = []
    launch = JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        kernel = launch(self, *args, grid=grid, warmup=True, **kwargs)
        assert kernel.metadata.shared <= SHARED_MEMORY[arch], f"{kernel.name} needs too much shared memory"
        kernels.append(kernel)
        return kernel

    with (
        mock.patch.object(triton.runtime.driver, "_active", _AbsentDevice(arch)),
        mock.patch.object(JITFunction, "run", compile_only),
    ):
        yield kernels


def resources(kernel):
    """What each thread of a compiled kernel takes: `REG` registers, and `STACK` bytes of spills."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {name: int(count) for name, count in re.findall(r"\b(REG|STACK):(\d+)", report)}
