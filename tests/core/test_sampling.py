"""The sampling loop on a simulated device, whose clock moves only when the test says so."""

import itertools
import random
from statistics import median
from types import SimpleNamespace

import pytest

from opbench import Device, Platform, Sample, Settings, Telemetry, Timer
from opbench.worker.timing import calibration, sampler
from opbench.worker.timing.sampler import Series, sample_together


class Simulated(Platform, Timer):
    name = "simulated"

    def __init__(self):
        self.now, self.events, self.launched = 0.0, [], []
        self.state = lambda: Telemetry()

    def detect(self):
        return []

    def launch(self, microseconds, name="kernel"):
        self.now += microseconds / 1e6
        self.launched.append((name, microseconds))

    def sleep(self, seconds):
        self.now += seconds

    def synchronize(self):
        self.now += 1e-6

    def clear_cache(self):
        self.events.append("flush")
        self.launch(60, "sum")

    def peak_memory(self, call):
        call()

    def telemetry(self):
        return self.state()

    def timer(self, scope):
        return self

    def sample(self, prepare, call, count):
        samples = []
        for _ in range(count):
            prepare()
            self.launched = []
            call()
            samples.append(Sample(sum(length for _, length in self.launched), tuple(name for name, _ in self.launched)))
        return samples

    def time(self, *calls, reset=lambda: None, check=None, **keys):
        settings = Settings(scope="kernel_only", **keys)
        rivals = [Series(self, settings, call, reset, check=check) for call in calls]
        sample_together(rivals, settings)
        return [series.timing() for series in rivals]


@pytest.fixture
def device(monkeypatch):
    device = Simulated()
    monkeypatch.setattr(sampler, "time", SimpleNamespace(perf_counter=lambda: device.now, sleep=device.sleep))
    return device


def test_each_sample_restores_then_flushes_then_calls(device):
    def call():
        device.events.append("call")
        device.launch(5, "sum")

    [timing] = device.time(call, reset=lambda: device.events.append("restore"), warmup=0, repeat=3)
    assert device.events == ["restore", "flush", "call"] * 3
    assert (timing.samples_us, timing.kernels) == ((5, 5, 5), {"sum": 1})


def test_a_warm_cache_is_left_alone_and_labelled(device):
    [timing] = device.time(lambda: device.launch(5), cache="warm")
    assert (device.events, timing.cache) == ([], "warm")


@pytest.mark.parametrize(("microseconds", "calls"), [(90_000, 12), (10**6, 7)])
def test_a_cache_that_a_check_has_used_is_warmed_again_unless_the_call_is_long(device, microseconds, calls):
    def call():
        device.events.append("call")
        device.launch(microseconds)

    [timing] = device.time(call, check=lambda: None, cache="warm", warmup=0)
    assert (len(timing.samples_us), len(device.events)) == (6, calls)


def test_sampling_stops_as_soon_as_the_median_is_known(device):
    noise = random.Random(0)
    [steady] = device.time(lambda: device.launch(10))
    [wobbly] = device.time(lambda: device.launch(noise.gauss(10, 0.25)))
    assert len(steady.samples_us) < len(wobbly.samples_us)
    assert "noisy" not in wobbly.flags
    assert wobbly.ci_high_us - wobbly.ci_low_us <= 0.0101 * wobbly.median_us


def test_a_lucky_start_does_not_end_the_sampling_of_a_scattered_call(device):
    device.tick_us = 0.032
    ticks = itertools.chain([*[32, 34] * 9, 33, 33] * 5, itertools.cycle([34, 35, 36]))
    [timing] = device.time(lambda: device.launch(0.032 * next(ticks)), warmup=0)
    assert median(timing.samples_us) == pytest.approx(1.088)


def test_sampling_gives_up_on_time_and_not_at_the_end_of_a_long_turn(device):
    noise = random.Random(0)
    [timing] = device.time(lambda: device.launch(noise.uniform(1, 9)), warmup=0)
    assert "noisy" in timing.flags
    assert 0.015 <= device.now < 0.0162


def test_a_timer_that_is_slow_to_start_gets_few_turns_and_no_tiny_one(device):
    noise, sample, turns = random.Random(0), device.sample, []

    def slow_start(prepare, call, count):
        device.sleep(700e-6)
        turns.append(count)
        return sample(prepare, call, count)

    device.sample = slow_start
    device.time(lambda: device.launch(noise.uniform(1, 9)))
    assert len(turns) <= 5
    assert min(turns) >= 20


def test_a_noisy_throttled_kernel_is_flagged_within_the_budget(device):
    noise = random.Random(0)
    device.state = lambda: Telemetry(clock_mhz=1000, throttle=("power",))
    [timing] = device.time(lambda: device.launch(noise.uniform(50, 150)), budget=0.05)
    assert {"noisy", "throttled"} <= set(timing.flags)
    assert timing.throttle == ("power",)
    assert 0.05 <= device.now < 0.06


def test_a_slowing_clock_is_reported_and_not_blended(device):
    device.state = lambda: Telemetry(clock_mhz=1965 if device.now < 0.01 else 1580)
    [timing] = device.time(lambda: device.launch(100 * 1965 / device.state().clock_mhz), repeat=120)
    assert "drifting" in timing.flags
    assert (timing.clock_start_mhz, timing.clock_end_mhz) == (1965, 1580)


def test_sustain_gives_the_settled_time(device):
    [timing] = device.time(lambda: device.launch(11200 if device.now < 0.15 else 8800), sustain=0.2)
    assert set(timing.samples_us) == {8800}


def test_a_rare_slow_call_stays_in_order_in_the_mean_and_is_flagged(device):
    lengths = itertools.cycle([10] * 7 + [90])
    [timing] = device.time(lambda: device.launch(next(lengths)), warmup=0, repeat=24)
    assert timing.samples_us == (*[10] * 7, 90) * 3
    assert (timing.median_us, timing.mean_us, "bimodal" in timing.flags) == (10, 20, True)


def test_under_drift_an_op_seldom_differs_from_itself(device):
    noise, apart = random.Random(0), 0
    for _ in range(100):
        device.now = 0

        def call():
            device.launch(noise.gauss(100, 1) * (1 + 0.05 * min(device.now / 0.03, 1)))

        first, second = device.time(call, call)
        apart += first.ci_high_us < second.ci_low_us or second.ci_high_us < first.ci_low_us
    assert apart <= 5


def test_a_long_kernel_is_followed_by_a_rest(device):
    [timing] = device.time(lambda: device.launch(2000), warmup=0, repeat=10)
    assert device.now >= 2 * sum(timing.samples_us) / 1e6


def test_launch_cost_is_shown_apart(device):
    def slow_to_launch():
        device.sleep(40e-6)
        device.launched.append(("kernel", 10))

    quick, slow = device.time(lambda: device.launched.append(("kernel", 10)), slow_to_launch)
    assert quick.median_us == slow.median_us == 10
    assert (slow.host_us, "host_bound" in slow.flags, "host_bound" in quick.flags) == (pytest.approx(40), True, False)


def test_any_number_of_kernels_is_totalled_and_none_has_no_time(device):
    counts = itertools.cycle([1, 3])
    none, varying = device.time(
        lambda: None, lambda: [device.launch(4) for _ in range(next(counts))], warmup=0, repeat=8
    )
    assert none is None
    assert (varying.mean_us, varying.kernels) == (8, {"kernel": 2})


def test_a_budget_cuts_fixed_counts_short_for_a_slow_call(device):
    [quick] = device.time(lambda: device.launch(10), warmup=10, repeat=20, budget=2)
    started = device.now
    [slow] = device.time(lambda: device.launch(1e6), warmup=10, repeat=20, budget=2, sustain=1e-9)
    assert (len(quick.samples_us), len(slow.samples_us)) == (20, 6)
    assert device.now - started < 10


def test_noisy_goes_by_the_interval_that_is_shown(device):
    device.tick_us, noise = 0.032, random.Random(0)
    for spread in [0.002 * step for step in range(1, 60)]:
        [timing] = device.time(lambda s=spread: device.launch(0.032 * round(noise.gauss(1, s) * 300)), repeat=40)
        assert ("noisy" in timing.flags) == (timing.ci_high_us - timing.ci_low_us > 0.0201 * timing.median_us)


@pytest.mark.parametrize(
    ("keys", "batches"),
    [({"repeat": 120}, [50, 50, 20]), ({}, [50, 50]), ({"budget": 4}, [50, 50]), ({"budget": 1}, [50])],
)
def test_a_trace_that_is_slow_to_read_counts_only_against_a_given_budget(device, keys, batches):
    device.batch, device.overhead_seconds, taken, sample = 50, 3, [], device.sample
    device.sample = lambda *arguments: (taken.append(arguments[-1]), device.sleep(3), sample(*arguments))[-1]
    lengths = itertools.cycle([100, 300])
    device.time(lambda: device.launch(next(lengths)), **keys)
    assert taken == batches


@pytest.mark.parametrize(("overhead_seconds", "profiles"), [(0, 4), (3, 1)])
def test_peaks_use_a_slow_timer_only_for_the_best_size(device, monkeypatch, overhead_seconds, profiles):
    device.overhead_seconds, scopes = overhead_seconds, []
    device.device = Device(id="x:0", name="x", platform="x", scopes=("kernel_only", "device_e2e_no_h2d_d2h"))

    def measure(_platform, size, settings):
        scopes.append(settings.scope)
        return SimpleNamespace(samples_us=[2 * size**3 / 1e6 + (1 if settings.scope is None else 20)])

    monkeypatch.setattr(calibration, "measure", measure)
    monkeypatch.setattr(calibration, "_product", lambda _platform, _dtype, size: size)
    monkeypatch.setattr(calibration.torch_flags, "pin", lambda *_: None)
    assert (calibration._best_tflops(device, "bf16"), scopes.count(None)) == (0.9995, profiles)
