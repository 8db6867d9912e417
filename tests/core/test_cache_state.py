"""A result is called cold only if more than the cache holds was read since the last call."""

import pytest
import torch
from attrs import evolve
from bench.workloads import spin
from torch.utils._python_dispatch import TorchDispatchMode

from opbench import Settings, Unsupported
from opbench.worker.devices import discovery
from opbench.worker.devices.cpu import Cpu
from opbench.worker.timing import calibration
from opbench.worker.timing.bench import measure
from opbench_cuda.cache import LINE_BYTES, SECTOR_BYTES, Flush
from opbench_cuda.driver import Driver


def with_cache(cache_bytes):
    platform = Cpu()
    platform.activate(evolve(platform.detect()[0], cache_bytes=cache_bytes))
    return platform


def test_the_flush_reads_more_than_the_cache_holds():
    platform, read = with_cache(2**20), []
    platform.clear_cache()

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            read.append((func, args[0].nbytes))
            return func(*args, **(kwargs or {}))

    with Watching():
        platform.clear_cache()
    assert read == [(torch.ops.aten.sum.default, 2**21)]


def test_a_cache_of_unknown_size_is_never_called_cold():
    platform = with_cache(None)
    with pytest.raises(Unsupported, match="set cache=warm"):
        measure(platform, lambda: None, Settings(repeat=1))
    assert measure(platform, lambda: None, Settings(repeat=1, cache="warm")).cache == "warm"


@pytest.mark.gpu
def test_a_cold_read_does_not_beat_the_memorys_peak():
    platform = discovery.activate("nvidia", "cuda:0")
    data = torch.randn(2**22, device=platform.torch_device)
    gbps = data.nbytes / measure(platform, data.sum, Settings()).median_us / 1e3
    assert gbps <= calibration._best_gbps(platform)


@pytest.mark.gpu
def test_the_size_of_the_flush_does_not_change_the_time(monkeypatch):
    platform = discovery.activate("nvidia", "cuda:0")
    kernel = spin(10)
    usual = measure(platform, kernel, Settings()).median_us
    monkeypatch.setattr(platform, "_flush", Flush(Driver(), platform.torch_device, 4 * platform.device.cache_bytes))
    assert measure(platform, kernel, Settings()).median_us == pytest.approx(usual, abs=0.5)


@pytest.mark.gpu
@pytest.mark.parametrize(("use", "mib"), [("sum", 4), ("sum", 24), ("neg_", 16)])
def test_a_word_of_each_line_leaves_the_cache_as_cold_as_a_word_of_each_sector(monkeypatch, use, mib):
    platform = discovery.activate("nvidia", "cuda:0")
    call = getattr(torch.randn(mib * 2**18, device=platform.torch_device), use)

    def cold_us(stride):
        flush = Flush(Driver(), platform.torch_device, platform.device.cache_bytes, stride)
        monkeypatch.setattr(platform, "_flush", flush)
        return measure(platform, call, Settings(repeat=400)).median_us

    by_line = cold_us(LINE_BYTES)
    assert by_line == pytest.approx(cold_us(SECTOR_BYTES), rel=0.015)
    assert measure(platform, call, Settings(cache="warm")).median_us < 0.9 * by_line
