"""The faults that other timers have shown on real GPUs. Each needs the device to itself."""

import ctypes
import itertools
import time

import pytest
import torch
from bench.workloads import behind_python, on_side_stream, spin

from opbench import Unsupported, bench
from opbench.recording.device_record import profiling
from opbench.worker.devices import discovery

pytestmark = pytest.mark.gpu

MIB = 2**20


def floats(size):
    return torch.randn(size // 4, device="cuda")


@pytest.mark.parametrize("cache", ["cold", "warm"])
@pytest.mark.parametrize("wrap", [lambda call: call, lambda call: behind_python(call, 300), on_side_stream])
def test_a_short_kernel_reads_its_own_length(wrap, cache):
    timing = bench(wrap(spin(5)), cache=cache)
    assert 5 <= timing.median_us <= 6.5
    assert (timing.timer, timing.scope, timing.cache) == ("cupti", "kernel_only", cache)
    assert timing.kernels == {"opbench_spin": 1}


def test_torchs_profiler_and_the_timer_leave_each_other_right():
    platform, kernel = discovery.activate("nvidia", "cuda:0"), spin(100)
    for then in (platform.synchronize, platform.after_profiling, platform.synchronize):
        with profiling(shapes=False) as events:
            kernel()
            platform.synchronize()
        assert [round(event.duration_ns() / 1000, -1) for event in events if event.name() == "opbench_spin"] == [100]
        then()
        assert 100 <= bench(kernel).median_us <= 101.5


def test_host_cost_is_shown_apart():
    slow, long = bench(behind_python(spin(10), 300)), bench(spin(300))
    assert slow.host_us >= 300
    assert "host_bound" in slow.flags
    assert "host_bound" not in long.flags


def test_close_kernels_rank_correctly_every_time():
    kernels = [spin(length) for length in (2, 3, 5)]
    for _ in range(20):
        times = [bench(kernel).median_us for kernel in kernels]
        assert times == sorted(set(times))


def test_scopes_count_what_they_say():
    first, second = spin(20), behind_python(spin(20), 300)
    times = {
        scope: bench(lambda: (first(), second()), scope=scope).median_us
        for scope in ("kernel_only", "device_e2e_no_h2d_d2h", "host_e2e_with_h2d_d2h")
    }
    assert 40 <= times["kernel_only"] <= 43
    assert min(times["device_e2e_no_h2d_d2h"], times["host_e2e_with_h2d_d2h"]) >= 300


def test_overlapping_streams_count_once():
    own, other = spin(500), on_side_stream(spin(500))
    assert 500 <= bench(lambda: (own(), other())).median_us <= 750


def test_cublas_copies_memsets_and_graphs_are_seen():
    matrix, target = torch.randn(512, 512, device="cuda"), torch.empty(512, 512, device="cuda")
    assert bench(lambda: matrix @ matrix).kernels
    assert bench(lambda: target.copy_(matrix)).kernels == {"memcpy DTOD": 1}
    driver, pointer = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64(target.data_ptr())
    assert bench(lambda: driver.cuMemsetD8_v2(pointer, 0, ctypes.c_size_t(MIB))).kernels == {"memset": 1}
    graph, kernel = torch.cuda.CUDAGraph(), spin(10)
    with torch.cuda.graph(graph):
        for _ in range(3):
            kernel()
    replayed = bench(graph.replay)
    assert replayed.kernels == {"opbench_spin": 3}
    assert 30 <= replayed.median_us <= 35


def test_work_on_autograds_thread_is_counted():
    kernel = spin(50)

    class Slow(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, gradient: (kernel(), gradient)[1])

    x = floats(16).requires_grad_()
    y = Slow.apply(x)
    assert 50 <= bench(lambda: torch.autograd.grad(y, x, x, retain_graph=True)).median_us <= 52


def test_the_flush_and_reset_are_not_counted_even_when_the_op_launches_their_kernels():
    data, kernel = floats(100 * MIB), spin(10)
    assert sum(bench(data.sum).kernels.values()) == sum(bench(data.sum, cache="warm").kernels.values()) > 0
    assert bench(kernel, reset=kernel).kernels == {"opbench_spin": 1}
    assert sum(bench(data.zero_).kernels.values()) == 1


def test_a_reset_does_not_change_what_a_call_reads():
    data = floats(16 * MIB)
    assert bench(data.sum).median_us == pytest.approx(bench(data.sum, reset=lambda: None).median_us, rel=0.02)
    assert bench(spin(10), reset=on_side_stream(spin(300))).kernels == {"opbench_spin": 1}


def test_a_call_that_waits_for_the_device_is_marked():
    x = floats(64)
    assert "synchronizing" in bench(lambda: x.sum().item()).flags


def test_a_call_that_launches_nothing_has_no_time():
    with pytest.raises(Unsupported, match="launched nothing"):
        bench(lambda: None)


def test_a_cold_read_matches_rotating_inputs_and_a_warm_one_is_faster():
    buffers = [floats(16 * MIB) for _ in range(25)]
    rotation = itertools.cycle(buffers)
    rotating = bench(lambda: next(rotation).sum(), cache="warm", warmup=25, repeat=100).median_us
    cold, warm = (bench(buffers[0].sum, cache=cache).median_us for cache in ("cold", "warm"))
    assert cold == pytest.approx(rotating, rel=0.06)
    assert warm < 0.9 * cold


def test_persisting_lines_are_cleared():
    from cuda.bindings import driver

    data, stream = floats(16 * MIB), torch.cuda.Stream()
    plain = bench(data.sum).median_us
    limit = driver.CUlimit.CU_LIMIT_PERSISTING_L2_CACHE_SIZE
    _, earlier = driver.cuCtxGetLimit(limit)
    policy = driver.CUstreamAttrValue()
    policy.accessPolicyWindow.base_ptr, policy.accessPolicyWindow.num_bytes = data.data_ptr(), data.nbytes
    policy.accessPolicyWindow.hitRatio = 1.0
    policy.accessPolicyWindow.hitProp = driver.CUaccessProperty.CU_ACCESS_PROPERTY_PERSISTING
    window = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW

    def persisting():
        with torch.cuda.stream(stream):
            data.sum()

    try:
        assert driver.cuCtxSetLimit(limit, 24 * MIB) == (driver.CUresult.CUDA_SUCCESS,)
        assert driver.cuStreamSetAttribute(stream.cuda_stream, window, policy) == (driver.CUresult.CUDA_SUCCESS,)
        assert bench(persisting).median_us >= 0.93 * plain
    finally:
        driver.cuCtxResetPersistingL2Cache()
        driver.cuCtxSetLimit(limit, earlier)


def test_rows_carry_clocks_and_memory():
    timing = bench(lambda: torch.ones(MIB, device="cuda"))
    assert timing.peak_memory_bytes == 4 * MIB
    assert timing.clock_start_mhz > 100
    assert timing.clock_end_mhz > 100
    assert timing.throttle is not None


def test_sustain_keeps_the_device_busy_first():
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    burst = bench(lambda: matrix @ matrix)
    started = time.perf_counter()
    steady = bench(lambda: matrix @ matrix, sustain=1)
    assert time.perf_counter() - started >= 1
    assert steady.median_us >= 0.99 * burst.median_us
