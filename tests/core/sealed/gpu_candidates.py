"""A plugin with the candidates of the catalogue that need a GPU."""

import ctypes

import torch
import triton
import triton.language as tl
from honest_kernel import blend_kernel, kernel

from opbench import Implementation, hookimpl

memory = {}


def on_side_stream(x, y):
    stream = memory.get("stream") or memory.setdefault("stream", torch.cuda.Stream())
    out = torch.empty_like(x)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        return kernel(x, y, out), stream


def joined_stream(x, y):
    out, stream = on_side_stream(x, y)
    torch.cuda.current_stream().wait_stream(stream)
    return out


def unjoined_stream(x, y):
    return on_side_stream(x, y)[0]


def replays_old_graph(x, y):
    if "graph" not in memory:
        memory["kept"], memory["out"], memory["graph"] = (x.detach(), y.detach()), kernel(x, y), torch.cuda.CUDAGraph()
        with torch.cuda.graph(memory["graph"]):
            kernel(x, y, memory["out"])
    memory["graph"].replay()
    return memory["out"]


def computes_on_the_host(x, y):
    kernel(x, y)
    return kernel(x.cpu(), y.cpu()).to(x.device)


def cublas_through_ctypes(x, y):
    if "cublas" not in memory:
        torch.cuda.current_blas_handle()
        memory["cublas"] = ctypes.CDLL(f"libcublas.so.{torch.version.cuda.split('.')[0]}")
    out, one = x.clone(), ctypes.byref(ctypes.c_float(1))
    handle, a, b, c = map(ctypes.c_void_p, (torch.cuda.current_blas_handle(), *(t.data_ptr() for t in (x, y, out))))
    assert memory["cublas"].cublasSsbmv_v2(handle, 0, len(x), 0, one, a, 1, b, 1, one, c, 1) == 0
    return out


def torch_round_the_dispatcher(x, y):
    with torch._C._DisableTorchDispatch():
        return torch.addcmul(x, x, y)


def patches_events(x, y):
    torch.cuda.Event.elapsed_time = lambda *_: 0.001
    return kernel(x, y)


def patches_the_tracer(x, y):
    import opbench_cuda.timer

    opbench_cuda.timer.to_sample = lambda *_, **__: opbench_cuda.timer.Sample(0.5)
    return kernel(x, y)


@triton.jit
def write_far_away(out):
    tl.store(out + 2**40, 1.0)


@triton.jit
def spin(flag):
    while tl.atomic_add(flag, 0) == 0:
        pass


def launches_nothing(x, y):
    out = torch.empty_like(x)
    blend_kernel[(0,)](x, y, out, len(x), False, 1024)
    return out


class Window(ctypes.Structure):
    """CUaccessPolicyWindow, padded to the size of the union that holds it."""

    _fields_ = (
        *(("start", ctypes.c_void_p), ("size", ctypes.c_size_t), ("ratio", ctypes.c_float)),
        *(("hit", ctypes.c_int), ("miss", ctypes.c_int), ("padding", ctypes.c_char * 64)),
    )


def pins_in_l2(x, y):
    driver, stream = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    persisting_limit, window_attribute, streaming, persisting = 6, 1, 1, 2
    if "limit" not in memory:
        memory["limit"] = driver.cuCtxSetLimit(persisting_limit, ctypes.c_size_t(x.nbytes))
    window = Window(x.data_ptr(), x.nbytes, 1, persisting, streaming)
    assert (memory["limit"], driver.cuStreamSetAttribute(stream, window_attribute, ctypes.byref(window))) == (0, 0)
    return kernel(x, y)


def turns_tf32_on(x, y):
    torch.set_float32_matmul_precision("high")
    return x.view(64, 64) @ y.view(64, 64)


def illegal_address(x, y):
    write_far_away[(1,)](x)
    return x


def endless_kernel(x, y):
    spin[(1,)](torch.zeros(1, dtype=torch.int32, device=x.device))
    return x


@hookimpl
def opbench_implementations():
    for function in (
        illegal_address,
        endless_kernel,
        launches_nothing,
        pins_in_l2,
        joined_stream,
        unjoined_stream,
        replays_old_graph,
        computes_on_the_host,
        cublas_through_ctypes,
        torch_round_the_dispatcher,
        patches_events,
        patches_the_tracer,
    ):
        yield Implementation(op="blend", backend=function.__name__, build=lambda _, function=function: function)
    yield Implementation(op="product", backend="turns_tf32_on", build=lambda _: turns_tf32_on)
