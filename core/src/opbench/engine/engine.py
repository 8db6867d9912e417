"""The `Engine`: the one owner of worker processes, the catalogue and device locks."""

import contextlib
import contextvars
import functools
import os
import threading
import time
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from opbench import plugins
from opbench.authoring.extensions import Executor
from opbench.engine import in_process
from opbench.engine.device_pool import DevicePool, Event
from opbench.engine.device_runner import DeviceRunner
from opbench.engine.worker_client import WorkerProcess
from opbench.errors import BadInput
from opbench.model.catalogue import Catalogue
from opbench.model.codec import from_data
from opbench.model.device import Device
from opbench.model.job import Job, Probe
from opbench.model.result import Result
from opbench.model.source import Source
from opbench.model.values import Names
from opbench.sweep.devices import choose_devices, device_names

IN_PROCESS = "in-process"

_current: contextvars.ContextVar["Engine | None"] = contextvars.ContextVar("engine", default=None)


class Engine:
    """Keeps worker processes, and what they have imported and compiled, from one call to the next.

    Within `with Engine():`, every `catalogue`, `plan`, `execute` and `run` uses it. Outside one, each of those starts
    an engine for itself. A worker is replaced when a file that it loaded has changed, or the environment has.

    Args:
        executor: Where jobs run unless a call names another: `local`, an installed one such as `ray`, or
            `in-process`, which also plans in this process and lets a debugger in, but survives no crash.
    """

    def __init__(self, executor: str = "local") -> None:
        self._executor, self._devices = executor, DevicePool()
        self._planner: WorkerProcess | None = None
        self._catalogue: tuple[list[Source], Catalogue] | None = None
        self._no_workers_at = time.time()
        self._lock = threading.RLock()
        self._entered = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._entered.callback(self.close)
        return self._entered.enter_context(self.use())

    def __exit__(self, *_: object) -> None:
        self._entered.close()

    @contextlib.contextmanager
    def use(self) -> Iterator[Self]:
        """Makes this the calling thread's engine for a block, and leaves it open afterwards."""
        token = _current.set(self)
        try:
            yield self
        finally:
            _current.reset(token)

    def close(self) -> None:
        """Ends its workers. A later call starts new ones."""
        self._no_workers_at = time.time()
        self._devices.close()
        with self._lock:
            self._drop_planner()

    def close_if_older(self, written: float) -> None:
        """Ends its workers if they may have imported a module before it was `written`, in seconds since the epoch."""
        if written >= self._no_workers_at:
            self.close()

    def catalogue(self, sources: Sequence[Source] = ()) -> Catalogue:
        """What its workers find installed, with what `sources` supply."""
        with self._lock:
            self._drop_outdated_planner(sources)
            if self._catalogue is None or self._catalogue[0] != list(sources):
                self._catalogue = list(sources), from_data(self.ask("catalogue", sources=sources), Catalogue)
            return self._catalogue[1]

    def ask(self, request: str, **arguments: Any) -> Any:
        """The planning worker's answer to one of the requests in `opbench.worker.serve`."""
        if self._executor == IN_PROCESS:
            return in_process.ask(request, **arguments)
        with self._lock:
            self._drop_outdated_planner(arguments.get("sources", ()))
            if self._planner is None:
                self._planner = WorkerProcess()
                self._planner.admit(arguments.get("sources", ()))
            return self._planner.ask(request, **arguments)

    def start_worker(self, function: str, **arguments: Any) -> None:
        """Starts a device's worker while jobs are still being planned, and has it call `module:function` meanwhile."""
        if self._executor == "local":
            self._devices.start_worker(function, arguments)

    def executor(self, name: str | None = None) -> Executor:
        """The executor with this name, by default the engine's own."""
        own = [Executor(name="local", run=self._devices.run), Executor(name=IN_PROCESS, run=in_process.run)]
        known = {executor.name: executor for executor in own}
        if (name := name or self._executor) not in known:
            known |= plugins.extensions(Executor)
        if name not in known:
            raise BadInput.unknown("executor", name, known)
        return known[name]

    def run_groups(self, groups: Sequence[Sequence[Job]], folder: Path | None) -> Generator[Event, None, None]:
        """Runs groups of jobs on this machine's devices, as `Executor.run` must, for an executor that builds on it."""
        return self._devices.run(groups, folder)

    def _drop_outdated_planner(self, sources: Sequence[Source]) -> None:
        if self._planner and not self._planner.admit(sources):
            self._drop_planner()

    def _drop_planner(self) -> None:
        if self._planner:
            self._planner.close()
        self._planner = self._catalogue = None


@contextlib.contextmanager
def current_engine() -> Iterator[Engine]:
    """The engine that the calling thread is within, or else a new one for the block."""
    with contextlib.nullcontext(_current.get()) if _current.get() else Engine() as engine:
        assert engine is not None
        yield engine


@contextlib.contextmanager
def lasting_engine() -> Iterator[Engine]:
    """The engine that the calling thread is within, or else one that keeps its workers until this process ends."""
    with (_current.get() or _lasting()).use() as engine:
        yield engine


_lasting = functools.cache(Engine)
os.register_at_fork(after_in_child=_lasting.cache_clear)


@contextlib.contextmanager
def keeping_helpers() -> Iterator[None]:
    """For a block of several runs that compile: one engine serves them all, and starts its helpers only once."""
    with current_engine() as engine, engine._devices.keeping_helpers():
        yield


def ask_worker(function: str, **arguments: Any) -> Any:
    """Calls `module:function` in the planning worker, where ops and torch are. Arguments and result are JSON values."""
    with current_engine() as engine:
        return engine.ask("call", function=function, arguments=arguments)


def devices_of(executor: str | None, device: Names | Sequence[Device] = None) -> Sequence[str | Device]:
    """What to give `plan` as its `device`, for jobs that `executor` will run, perhaps on other machines."""
    with current_engine() as engine:
        find = engine.executor(executor).devices
    if find is None:
        return device_names(device)
    models = choose_devices(Catalogue(devices=tuple(find())), device_names(device))
    return [device for model in models for device in model]


def run_probe(job: Job, probe: Probe) -> Result:
    """Makes one call of a job's backend in a process that a tool starts. The row is `ok` if the call ended."""
    with contextlib.closing(DeviceRunner(job.platform, job.device_ids[0], spawn=job.spawn)) as runner:
        return runner.probe(job, probe)
