"""A `.cu` file as an implementation."""

import ctypes
import functools
import struct
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import torch

from opbench import Case, Implementation, OpbenchError, Source, Unsupported
from opbench.sdk import from_data, torch_dtype
from opbench_cuda import nvcc
from opbench_cuda.kernel_files import compiler
from opbench_cuda.kernel_files.cuda_file import CudaFile
from opbench_kernel_files.binding.adapter import BACKWARD, EntryFunction, callable_for
from opbench_kernel_files.model import PACKED_BUFFERS, KernelSpec, Parameter, source_hash

_SLOT_BYTES = 8

_failures: dict[Hashable, str] = {}
"""So that a sweep waits for a compile error once."""


def implementation(source: Source) -> Implementation:
    """The implementation of a `.cu` file, which is compiled only when it is built."""
    spec = from_data(source.args, KernelSpec)
    entries = compiler.entries(CudaFile(Path(source.files[0]))).values()
    takes_stream = all(any(param.kind == "stream" for param in entry.parameters) for entry in entries)
    return Implementation(
        op=spec.op,
        backend=spec.backend,
        candidate=spec.candidate,
        build=functools.partial(_build, spec, source.files),
        platforms=("nvidia",),
        platform_hint="--compile-only needs no GPU",
        outside_contract=PACKED_BUFFERS if takes_stream else (*PACKED_BUFFERS, "stream"),
    )


def _build(spec: KernelSpec, files: Sequence[str], case: Case) -> Callable[..., Any]:
    case.record("source_sha256", digest := source_hash(files))
    file = CudaFile(Path(files[0]))
    arch = spec.build.arch or nvcc.architecture(torch.cuda.get_device_capability(case.device))
    case.record("arch", arch)
    if (attempt := (digest, arch, spec.build)) in _failures:
        raise nvcc.CompileError(_failures[attempt])
    try:
        built = compiler.build(file, spec.build, arch, cutlass=spec.backend == "cutlass")
    except nvcc.CompileError as error:
        _failures[attempt] = str(error)
        raise
    case.record("compiled", nvcc.take_if_unused(built))
    library = ctypes.CDLL(str(built.path))
    entries = {
        name: _launcher(library[f"opbench_{name}"], function.parameters, case.device)
        for name, function in compiler.entries(file).items()
    }
    return callable_for(entries["solve"], entries.get(BACKWARD), case, spec)


def _launcher(exported: Any, parameters: Sequence[Parameter], device: torch.device) -> EntryFunction:
    exported.argtypes, exported.restype = [ctypes.c_char_p], ctypes.c_char_p
    packers = [(param.name, _packer(param, device)) for param in parameters]
    on_gpu = device.type == "cuda"

    def launch(**arguments: Any) -> None:
        error = exported(b"".join([pack(arguments.get(name)) for name, pack in packers]))
        if error and on_gpu:
            raise OpbenchError(f"a CUDA call or launch in the file failed: {error.decode()}")

    return EntryFunction(launch, tuple(param for param in parameters if param.kind != "stream"))


def _packer(parameter: Parameter, device: torch.device) -> Callable[[Any], bytes]:
    address = struct.Struct("Q").pack
    if parameter.kind == "stream":
        return lambda _: address(torch.cuda.current_stream(device).cuda_stream)
    if parameter.kind == "buffer":
        return lambda tensor: address(0 if tensor is None else tensor.data_ptr())
    dtype = torch_dtype(parameter.dtype)

    @functools.cache
    def scalar(value: float) -> bytes:
        if parameter.is_integer:
            if not torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max:
                raise Unsupported(f"{parameter.name}={value} does not fit its type, {parameter.type}")
            return int(value).to_bytes(_SLOT_BYTES, "little", signed=value < 0)
        packed = torch.tensor([value], dtype=dtype, device="cpu").view(torch.uint8)
        return bytes(packed.tolist()).ljust(_SLOT_BYTES, b"\0")

    return scalar
