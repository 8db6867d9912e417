"""Several devices, stood in for by a platform with three devices on the host."""

import itertools
import os
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest
from attrs import evolve

import opbench
from opbench import Catalogue, Device
from opbench.files import locks
from opbench.sweep.devices import choose_devices
from opbench_evaluation import Judge

PLATFORM = """
    import os
    from opbench import Device, Telemetry, hookimpl
    from opbench.worker.devices.cpu import Cpu

    class Triple(Cpu):
        name = "triple"

        def detect(self):
            return [Device(id=f"cpu:{i}", name="T", platform="triple", scopes=("kernel_only",)) for i in range(3)]

        def is_busy(self, device):
            return device.id == os.environ.get("FOREIGN_LOAD")

        def telemetry(self):
            return Telemetry(contended=self.is_busy(self.device))

    @hookimpl
    def opbench_platforms():
        yield Triple()
"""
PLUGIN = """
    import time
    from opbench import Implementation, Op, hookimpl

    def build(case):
        case.record("device", str(case.device))
        case.record("began", time.time())
        time.sleep(0.05)
        case.record("ended", time.time())
        return lambda x: x + x

    @hookimpl
    def opbench_ops():
        yield Op(name="twice", params={"n": 1}, inputs=lambda case: {"x": case.randn(4)}, reference=lambda x: 2 * x)

    @hookimpl
    def opbench_implementations():
        yield from (Implementation(op="twice", backend=name, build=build) for name in "ab")
"""
DEVICES = [Device(id=f"cpu:{index}", name="T", platform="triple") for index in range(3)]


@pytest.fixture(autouse=True)
def _triple(write, tmp_path, monkeypatch):
    write("site/triple.py", PLATFORM)
    write("site/triple-1.dist-info/METADATA", "Name: triple\nVersion: 1\n")
    write("site/triple-1.dist-info/entry_points.txt", "[opbench.vendors]\nt = triple\n")
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("OPBENCH_LOCKS", str(tmp_path / "locks"))
    monkeypatch.setenv("TWICE", str(write("twice.py", PLUGIN)))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(locks, "_reserved", {})


def run(device, cases, rounds=1):
    keys = {"n": list(range(cases)), "cache": "warm", "repeat": 2, "rounds": rounds, "peak_flops": 1, "peak_bw": 1}
    return opbench.run("twice", backend="a,b", device=device, keys=keys, plugin=os.environ["TWICE"])


def test_devices_share_one_queue_and_a_cases_backends_stay_together():
    devices = defaultdict(set)
    for row in (rows := run("cpu:0,cpu:2", 12, rounds=2)):
        devices[row.case["n"]].add(row.extra["device"])
    assert (len(rows), {len(each) for each in devices.values()}) == (24, {1})
    assert set.union(*devices.values()) == {"cpu:0", "cpu:2"}


def test_two_runs_never_use_one_device_at_once():
    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(lambda _: run("cpu:1", 3), range(2)))
    spans = sorted((rows[0].extra["began"], rows[-1].extra["ended"]) for rows in runs)
    assert spans[0][1] < spans[1][0]


def test_a_run_does_not_wait_for_a_taken_device_once_the_others_have_done_the_work():
    with locks.device_lock(DEVICES[0]), locks.device_lock(DEVICES[2]):
        assert {row.extra["device"] for row in run("all", 2)} == {"cpu:1"}


def test_auto_avoids_another_programs_load_and_naming_that_device_flags_it(monkeypatch):
    monkeypatch.setenv("FOREIGN_LOAD", "cpu:0")
    with locks.device_lock(DEVICES[1]):
        (avoided, _), (named, _) = run("auto", 1), run("cpu:0", 1)
    assert (avoided.extra["device"], "contended" in avoided.flags, "contended" in named.flags) == ("cpu:2", False, True)


def test_processes_that_start_together_choose_different_devices(monkeypatch):
    chosen, processes = [], [{} for _ in range(4)]
    for reserved in itertools.chain(processes, processes[1:2]):
        monkeypatch.setattr(locks, "_reserved", reserved)
        chosen.append(choose_devices(Catalogue(devices=tuple(DEVICES)), ["auto"])[0][0].id)
    assert chosen == ["cpu:0", "cpu:1", "cpu:2", "cpu:0", "cpu:1"]


def test_a_lock_follows_the_card_and_not_its_index_and_is_freed():
    first, renumbered = (Device(id=name, name="G", platform="p", details={"uuid": "a/b"}) for name in ("g:0", "g:1"))
    with locks.device_lock(first):
        assert locks.is_locked(renumbered)
        with pytest.raises(locks.Abandoned), locks.device_lock(renumbered, wanted=threading.Event().is_set):
            pass
    assert not locks.is_locked(renumbered)


def test_cpu_means_the_host_and_not_a_device_that_it_stands_in_for():
    stand_in, host = (evolve(DEVICES[0], id="cpu", platform=name, name=name) for name in ("zeta", "cpu"))
    catalogue = Catalogue(devices=(stand_in, host))
    assert [choose_devices(catalogue, [name]) for name in ("cpu", "zeta")] == [[(host,)], [(stand_in,)]]


def test_a_judge_uses_each_of_its_devices(tmp_path, write):
    plugin = write("telling.py", PLUGIN.replace('{"x": ', 'case.record("device", str(case.device)) or {"x": '))
    keys = {"check_only": True, "hazards": False}
    source = "def twice(x):\n    return x + x  # {}\n"
    options = {"plugin": plugin, "allow_torch": True, "held_out": False, "out": tmp_path / "judged"}
    with Judge(device="cpu:0,cpu:1", keys=keys, **options) as judge:
        futures = [judge.submit("twice", source.format(number)) for number in range(2)]
    assert [future.result().status for future in futures] == ["passed"] * 2
    assert {row.extra["device"] for row in opbench.load(tmp_path / "judged") if row.candidate} == {"cpu:0", "cpu:1"}
