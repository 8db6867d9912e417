"""The few calls of the CUDA driver that torch does not offer."""

import ctypes
from collections.abc import Callable
from importlib.resources import files

import torch

_NON_BLOCKING = 1


class Driver:
    """Calls the CUDA driver, to load and launch the platform's own kernels.

    Acts on the current context, which torch must have created.
    """

    def __init__(self) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")
        self._context, self._module = ctypes.c_void_p(), ctypes.c_void_p()
        self._check(self._library.cuCtxGetCurrent(ctypes.byref(self._context)))
        ptx = files(__package__).joinpath("kernels.ptx").read_bytes()
        self._check(self._library.cuModuleLoadData(ctypes.byref(self._module), ptx))

    def synchronize(self) -> None:
        self._check(self._library.cuCtxSynchronize())

    def new_stream(self) -> int:
        """One that does not wait for the default stream. torch would create its whole pool of them."""
        stream = ctypes.c_void_p()
        self._check(self._library.cuStreamCreate(ctypes.byref(stream), _NON_BLOCKING))
        return stream.value or 0

    def release_persisting_lines(self) -> None:
        """Lines that a kernel marked as persisting would outlast any flush."""
        self._library.cuCtxResetPersistingL2Cache()  # It fails only on chips that have no such lines.

    def kernel(self, name: str, *arguments: int, blocks: int = 1, threads: int = 1) -> Callable[[], None]:
        """Launches a kernel of kernels.ptx, on whichever stream is then current."""
        function = ctypes.c_void_p()
        self._check(self._library.cuModuleGetFunction(ctypes.byref(function), self._module, name.encode()))
        values = [ctypes.pointer(ctypes.c_uint64(argument)) for argument in arguments]
        pointers = (ctypes.POINTER(ctypes.c_uint64) * len(values))(*values)
        device = torch.cuda.current_device()

        def launch() -> None:
            stream = ctypes.c_void_p(torch._C._cuda_getCurrentRawStream(device))
            self._library.cuCtxSetCurrent(self._context)  # Autograd's thread may have none yet.
            self._check(self._library.cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, pointers, None))

        return launch

    def _check(self, status: int) -> None:
        if status:
            text = ctypes.c_char_p()
            self._library.cuGetErrorString(status, ctypes.byref(text))
            raise RuntimeError(f"CUDA error: {text.value.decode() if text.value else status}")
