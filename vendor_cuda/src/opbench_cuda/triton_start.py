"""Shortens Triton's way to its first kernels in a sealed process, which starts with an empty cache."""

import _thread
import contextlib
import functools
import importlib
import threading
from collections.abc import Callable
from typing import Any

_DRIVER = "triton.backends.nvidia.driver"


def preload() -> None:
    """Does Triton's slow start ahead of the first kernel: it hashes its own files, and asks ptxas its version."""
    with contextlib.suppress(Exception):  # If it is absent or has moved these, the first call does the work.
        importlib.import_module("triton.runtime.cache").triton_key()
        target = importlib.import_module("triton.runtime").driver.active.get_current_target()
        importlib.import_module("triton.compiler").make_backend(target).hash()
        build_stubs_beside_kernels()


def preload_for_all() -> None:
    """Does in the fork server the part of `preload` that needs no device, once for all candidates.

    That includes building Triton's helper library with the C compiler, which no confined process could find cached.
    """
    with contextlib.suppress(Exception):
        importlib.import_module("triton.runtime.cache").triton_key()
        driver = importlib.import_module(_DRIVER).CudaDriver()
        importlib.import_module("triton.runtime").driver.set_active(driver)
        importlib.import_module("triton.experimental.gluon.nvidia.hopper")  # The first launch looks for its types.
        importlib.import_module("triton.knobs").nvidia.ptxas  # noqa: B018 - finding it runs it.


def build_stubs_beside_kernels() -> None:
    """Before 3.7, Triton compiles a C stub for each new signature after the kernel. This fills its cache meanwhile."""
    compiler: Any = importlib.import_module("triton.compiler")
    if hasattr(importlib.import_module(_DRIVER), "make_launcher"):
        compiler.compile = _beside_its_stub(compiler.compile)


def _beside_its_stub(compile_kernel: Callable[..., Any]) -> Callable[..., Any]:
    driver = importlib.import_module(_DRIVER)
    built: set[str] = set()

    def build(stub: str, done: threading.Event) -> None:
        with contextlib.suppress(Exception):  # Triton's own attempt follows, and says why.
            needed = driver.library_dirs(), driver.include_dirs, driver.libraries
            # It only passes arguments on, and optimising it takes as long as the rest of its build.
            driver.compile_module_from_src(stub, "__triton_launcher", *needed, ccflags=["-O0", "-pipe"])
        done.set()

    def new_stub(kernel: Any) -> str | None:
        with contextlib.suppress(Exception):
            # A tensor descriptor's stub depends on how the kernel was lowered.
            if "tensordesc" not in str(kernel.signature):
                stub: str = driver.make_launcher(kernel.constants, kernel.signature, None)
                return None if stub in built else stub
        return None

    @functools.wraps(compile_kernel)
    def compile_both(*arguments: Any, **keywords: Any) -> Any:
        if not (arguments and (stub := new_stub(arguments[0]))):
            return compile_kernel(*arguments, **keywords)
        built.add(stub)
        # Not through `threading`, whose threads a sealed process pauses between calls.
        _thread.start_new_thread(build, (stub, done := threading.Event()))
        try:
            return compile_kernel(*arguments, **keywords)
        finally:
            done.wait()

    return compile_both
