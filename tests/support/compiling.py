"""Compiles Triton kernels for a GPU that is not there."""

import contextlib
import re
import subprocess
import tempfile
from typing import NamedTuple
from unittest import mock

import triton
from triton._C.libtriton import ir, nvidia
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction

# The most shared memory that one block may have, in bytes.
SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}
TENSOR_MEMORY_COLUMNS = 512
ARCHITECTURES = (80, 90)
"""Those for which tests compile all the way to machine code."""


class _AbsentDevice(NamedTuple):
    """As much of a Triton driver as compiling asks for."""

    arch: int
    purpose: str = "compiling"
    """Triton keeps compiled kernels by device, and one that it finds there is not compiled again."""

    def get_current_device(self):
        return self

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


class Launch(NamedTuple):
    """One variant of a kernel, as Triton would compile it."""

    source: ASTSource
    options: object
    backend: object

    @property
    def variant(self):
        """What tells it from other launches on the same GPU."""
        return self.source.hash(), self.options.num_warps, self.options.num_stages

    def __str__(self):
        names = self.source.fn.arg_names
        constants = {names[path[0]]: value for path, value in self.source.constants.items() if len(path) == 1}
        operand = next(iter(self.source.signature.values()))
        return f"{self.source.name} on {operand} with {constants} and {self.options.num_stages} stages"


@contextlib.contextmanager
def launches_for(arch):
    """Within it a launch is only noted, for sm_ARCH. Yields the list that gathers a `Launch` for each."""
    launches, device = [], _AbsentDevice(arch, "noting")

    def note(kernel, _key, signature, _device, constants, options, attributes, _warmup):
        backend = kernel.device_caches[device][3]
        launches.append(Launch(ASTSource(kernel, signature, constants, attributes), options, backend))

    with (
        mock.patch.object(triton.runtime.driver, "_active", device),
        mock.patch.object(triton.knobs.language, "default_fp_fusion", False),  # As from Triton 3.10.
        mock.patch.object(JITFunction, "_do_compile", note),
    ):
        yield launches


class _Allocated(Exception):
    """Ends a compilation once the kernel's memory is laid out."""


def memory_of(launch):
    """A launch's bytes of shared memory, and its columns of tensor memory.

    Triton's own stages run up to the pass that lowers to LLVM, after which neither changes. That takes a tenth of a
    second, where machine code takes several.
    """
    source, options, backend = launch
    context, arch = ir.context(), backend.target.arch
    ir.load_dialects(context)
    backend.load_dialects(context)
    codegen = backend.get_codegen_implementation(options)
    module = source.make_ir(backend.target, options, codegen, backend.get_module_map(), context)
    module = backend.make_ttgir(backend.make_ttir(module, {}, options, arch), {}, options, arch)

    def stop(passes, *_):
        passes.run(module, "allocate")
        raise _Allocated

    with mock.patch.object(nvidia.passes.ttgpuir, "add_to_llvmir", stop), contextlib.suppress(_Allocated):
        backend.make_llir(module, {}, options, arch)
    return module.get_int_attr("ttg.shared"), module.get_int_attr("ttg.tensor_memory_size")


def _report(kernel, *command):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.run([*command, file.name], capture_output=True, text=True, check=True).stdout


def disassembled(kernel):
    """A compiled kernel's machine code, as text."""
    return _report(kernel, triton.knobs.nvidia.nvdisasm.path)


def resources(kernel):
    """What each thread of a compiled kernel takes: `REG` registers, and `STACK` bytes of spills."""
    report = _report(kernel, triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage")
    return {name: int(count) for name, count in re.findall(r"\b(REG|STACK):(\d+)", report)}
