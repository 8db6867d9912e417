"""`launch` against Triton's own dispatch, on a driver that notes each launch in place of making it."""

import contextlib
import itertools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as nvidia
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from opbench import Unsupported
from opbench.sdk import registry
from opbench_triton import binding, launching
from opbench_triton.activation.elementwise import activate
from opbench_triton.launching import is_tracked, launch, planned
from support.attention import call, case_of, sized
from support.compiling import launches_for


@pytest.fixture
def driver():
    def note(*arguments):
        grid_stream_and_function, kernel_arguments = arguments[:5], arguments[9:]
        driver.launches.append((*grid_stream_and_function, *map(id, kernel_arguments)))

    driver = SimpleNamespace(
        launches=[],
        device=object(),
        stream=0,
        get_current_device=lambda: driver.device,
        get_current_stream=lambda _: driver.stream,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        launcher_cls=lambda *_: note,
        utils=SimpleNamespace(
            load_binary=lambda *_: (object(), object(), 0, 0, 1024),
            unload_module=lambda _: None,
            get_device_properties=lambda _: {"max_shared_mem": 2**16},
        ),
    )
    with mock.patch.object(triton.runtime.driver, "_active", driver):
        yield driver
        activate.device_caches.pop(driver.device, None)


def test_a_kept_kernel_is_launched_as_triton_would_launch_it(driver):
    x, y = torch.empty(65), torch.empty(64)
    calls = [
        ((x, None, y), (64,), ("logistic", 128)),
        ((x[1:], None, y), (64,), ("logistic", 128)),
        ((x, y, y), (63,), ("tanh", 128)),
    ]
    for arguments in calls:
        launch(activate, 1, *arguments)
    assert len({function for *_, function in (noted[:5] for noted in driver.launches)}) == len(calls)

    driver.launches, driver.stream = [], 7
    calls.append(((y, None, x), (2**20,), ("logistic", 128)))
    with mock.patch.object(JITFunction, "run", side_effect=AssertionError("it was dispatched again")):
        for arguments in calls:
            launch(activate, 3, *arguments)
    ours, driver.launches = driver.launches, []
    for tensors, numbers, constants in calls:
        activate[3,](*tensors, *numbers, *constants, num_warps=4, num_stages=3, maxnreg=None, enable_fp_fusion=True)
    assert ours == driver.launches


@triton.jit
def anything(x, untyped, wide: tl.int64, real: float, CONSTANT: tl.constexpr):
    pass


def test_a_kept_kernel_never_gets_a_call_that_triton_would_give_to_another(driver):
    def needed(arguments, *options):
        *_, bind = anything.device_caches[driver.device]
        return str(bind(*arguments)[1]), options, driver.device

    class Compiled:
        function = packed_metadata = object()

        def __init__(self, *arguments, num_warps, num_stages, **_):
            self.made_for = needed(arguments, num_warps, num_stages)

        def run(self, *arguments):
            driver.launches.append((self.made_for, arguments[3]))

    def run(kernel, *arguments, **options):
        return Compiled(*arguments, **options)

    firsts = [torch.empty(64, dtype=dtype)[start:] for dtype in (torch.int8, torch.float32) for start in (0, 1, 8)]
    firsts += [TensorDescriptor.from_tensor(x, [block]) for x in firsts[::3] for block in (16, 32)]
    firsts += [(firsts[0], size, tl.constexpr(rows)) for size in (1, 16, 17) for rows in (16, 32)]
    numbers = [*itertools.product((1, 1.0, True, 0, 17, -16, 2**31, -(2**31) - 1), (1, 16, 2**33 + 1), (1.0, 0))]
    calls = [*itertools.product((object(), object()), ((4, 3), (8, 3), (4, 2)), firsts, numbers, (64, 128))]
    with mock.patch.object(JITFunction, "run", run):
        for driver.device, options, x, given, constant in calls:
            launch(anything, 1, (x,), given, (constant,), *options)
        driver.launches, wanted = [], []
        for driver.stream, (driver.device, options, x, given, constant) in enumerate(calls):
            launch(anything, 1, (x,), given, (constant,), *options)
            wanted.append((needed((x, *given, constant), *options), driver.stream))
    assert driver.launches == wanted


def as_in_c(argument):
    if isinstance(argument, tuple | list):
        return [*map(as_in_c, argument)]
    if isinstance(argument, torch.Tensor):
        return argument.data_ptr()
    return None if type(argument).__name__ in ("LazyDict", "HookChain") else argument


@pytest.fixture
def launcher(driver, monkeypatch):
    """Triton's own launcher, down to its part in C. Gives the list of the calls which reach that."""
    calls = mock.Mock()
    driver.launcher_cls, driver.utils.launch, driver.utils.build_signature_metadata = nvidia.CudaLauncher, calls, tuple
    driver.utils.fill_tma_descriptor = driver.utils.fill_tma_descriptor_tiled = lambda *fields: fields
    driver.utils.get_device_properties = lambda _: {"max_shared_mem": 2**18}
    monkeypatch.setattr(nvidia, "compile_module_from_src", lambda **_: driver.utils)
    monkeypatch.setattr(nvidia, "library_dirs", list)
    monkeypatch.setattr(launching, "_plans", {})
    monkeypatch.setattr(nvidia, "PyKernelArg", dict, raising=False)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.Tensor, "get_device", lambda _: driver.device, raising=False)
    return calls.call_args_list


def moved(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape)


def transposed(tensor):
    return tensor.mT.contiguous().mT


PRODUCT, ATTENTION = {"M": 2, "K": 32, "N": 32}, sized(1, 1, 1, 64, 64, 16)
NEIGHBOURS = {
    "gelu": [({"rows": 2, "cols": 32}, {}), ({"rows": 2, "cols": 32}, {"x": moved})],
    "matmul": [
        *((PRODUCT, {"weight": change}) for change in (torch.clone, moved, transposed)),
        *((PRODUCT | other, {}) for other in ({"M": 3}, {"dtype": "fp16"}, {"bias": True})),
        (PRODUCT, {"x": moved}),
    ],
    "flash_attention": [
        (ATTENTION | other, {}) for other in ({}, {"causal": True}, {"scale": 0.5}, {"kv_len": 32}, {"num_heads": 2})
    ],
}


@pytest.mark.parametrize("op", NEIGHBOURS)
def test_a_kept_plan_gives_the_launcher_what_a_new_one_would_through_triton(op, driver, launcher, monkeypatch):
    def launched(case, inputs):
        launcher.clear()
        call(op, "triton", case, inputs)
        return as_in_c([each.args for each in launcher])

    # What a call allocates is at the same addresses each time.
    memory = torch.empty(2**16, dtype=torch.uint8)

    def new_empty(like, *shape, dtype=None, memory_format=None):
        shape = torch.empty(*shape or [like.shape], device="meta").shape
        return memory.view(dtype or like.dtype)[: shape.numel()].view(shape)

    calls = []
    for params, changes in NEIGHBOURS[op] * 2:
        inputs = registry().op(op).inputs(case := case_of(op, params))
        calls.append((case, inputs | {name: change(inputs[name]) for name, change in changes.items()}))
    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)
    monkeypatch.setattr(torch, "empty_like", new_empty)
    wanted = []
    for each in calls:
        with mock.patch.object(launching, "_plans", {}), mock.patch.object(launching, "_compiled", {}):
            wanted.append(launched(*each))
    for each in calls:
        launched(*each)
    if binding.IS_KNOWN_RELEASE:
        monkeypatch.setattr(nvidia.CudaLauncher, "__call__", None)
    assert [launched(*each) for each in calls] == wanted
    assert all(wanted)


def test_only_so_many_plans_are_kept():
    assert [planned((str, size), str, size) for size in (1, 2, 1)] == ["1", "2", "1"]
    for size in range(2 * launching.MOST_KEPT):
        planned((str, size), str, size)
    assert 0 < len(launching._plans) <= launching.MOST_KEPT


ROWS = {"rows": 2, "cols": 32}
FAMILIES = {
    "swiglu": ROWS,
    "softmax": ROWS,
    "layer_norm": ROWS,
    "rope": {"tokens": 2},
    "cross_entropy": {"rows": 2, "vocab": 32},
    "embedding_bag_mean": {"batch_size": 2, "vocab_size": 9},
    "matmul": {"M": 2, "K": 32, "N": 32},
    "flash_attention": sized(1, 1, 1, 2, 2, 16),
}


@pytest.mark.parametrize("op", FAMILIES)
def test_kernels_run_on_their_tensors_device_and_not_on_the_current_one(op, monkeypatch):
    current, used = [0], []

    @contextlib.contextmanager
    def device(index):
        current.append(index)
        yield
        current.pop()

    case = case_of(op, FAMILIES[op])
    inputs = registry().op(op).inputs(case)
    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.Tensor, "get_device", lambda _: 1, raising=False)
    monkeypatch.setattr(JITFunction, "run", lambda *_, **__: used.append(current[-1]))
    with launches_for(90), monkeypatch.context() as patch:
        patch.setattr(type(triton.runtime.driver.active), "get_current_device", lambda _: current[-1])
        call(op, "triton", case, inputs)
    assert (set(used), current) == ({1}, [0])


@pytest.mark.parametrize("op", FAMILIES)
def test_a_second_derivative_is_refused_and_not_taken_for_zero(op):
    case, described = case_of(op, FAMILIES[op], mode="fwd_bwd"), registry().op(op)
    inputs = described.inputs(case)
    leaf = inputs[described.differentiable[0]].requires_grad_()
    with launches_for(90):
        result = call(op, "triton", case, inputs)
        with pytest.raises(Unsupported, match="no second derivative"):
            torch.autograd.grad((result[0] if op == "rope" else result).sum(), leaf, create_graph=True)


def test_a_parameter_is_not_tracked_without_gradients():
    weight = torch.ones(1, requires_grad=True)
    assert is_tracked(None, weight)
    assert not is_tracked(weight.detach(), None)
    with torch.no_grad():
        assert not is_tracked(weight)
