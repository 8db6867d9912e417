"""The judge's handle on one sealed process."""

import contextlib
import functools
import os
import secrets
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from opbench.authoring.platform import Platform
from opbench.errors import OpbenchError
from opbench.files.text import cache_dir
from opbench.model.codec import from_data
from opbench.model.job import Probe
from opbench.processes.child import Child, Died, without_secrets
from opbench.processes.confinable import require_confinable
from opbench.processes.scratch import Scratch
from opbench.worker.hazards.conditions import ARE_SLOW, Condition
from opbench.worker.job.failures import JobFailed
from opbench.worker.result_shapes import Shapes
from opbench.worker.sealed.judge import access
from opbench.worker.sealed.judge.deadline import Deadline, Progress, Watchdog
from opbench.worker.sealed.protocol import shared_buffer
from opbench.worker.sealed.protocol.messages import (
    MOST_HELD_BYTES,
    CallReport,
    FailureReport,
    ReleaseReport,
    SealedCallKind,
)
from opbench.worker.sealed.protocol.tensor_codec import Packed, Unpacker

_ENTRY = "opbench.worker.sealed.candidate.start:start"
_IF_DENIED = f"; if confinement denies it something, see {access.PATHS_VARIABLE} in the manual"
_START_SECONDS = 120
_END_SECONDS = 10
_LARGEST_KEPT_BUFFER = 2**29
_ROOM_FOR_PADDING = 2**16


class SealedCall(NamedTuple):
    """One call in a sealed process. `outside_us` runs from before it could see the inputs until we had the results."""

    report: CallReport
    arguments: Any
    results: Any
    outside_us: float


class SealedProcess:
    """A process that runs code which is not trusted. Between jobs it is stopped, so that it can disturb no other.

    Args:
        platform: The device that it works on.
        waiting: Wraps each wait for it, so that a caller can let other threads work meanwhile.
        preload: True to have it do at once what most kernels' first call would wait for.
        probe: A tool to start it under.
        code: What it is to run, and is confined to. Without it, it is not confined.
        confined: False leaves it unconfined even so.
        scratch: Its own folder; by default a new one.
        has_siblings: True if other processes use that folder at the same time. It then gets a home within it.
    """

    def __init__(
        self,
        platform: Platform,
        waiting: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
        *,
        preload: bool = False,
        probe: Probe | None = None,
        code: access.OwnCode | None = None,
        confined: bool = True,
        scratch: Scratch | None = None,
        has_siblings: bool = False,
    ) -> None:
        self._platform, self._waiting, self.scratch = platform, waiting, scratch or Scratch()
        clean = confinement = None
        # Its working folder changes, and a relative path must not follow.
        environment = without_secrets(os.environ) | {"OPBENCH_CACHE_DIR": str(cache_dir(""))}
        if code and confined:
            require_confinable()
            platform.shared_memory(1)  # A runtime may make a file for this at its first use, too late to be granted.
            clean, folder = access.clean_start(platform), self.scratch.path
            confinement = access.confinement(code, platform, folder, probe)
            self._home = Scratch(within=folder) if has_siblings else self.scratch
            environment = access.default_variables(platform) | clean.environment()
            environment |= access.private_variables(folder, self._home.path)
        self._child = Child(_ENTRY, spawn=platform.device.spawn, environment=environment, probe=probe, clean=clean)
        place = {"platform": platform.name, "device": platform.device.id}
        self._child.send(confinement=confinement, **place, preload=preload, is_spare=code == access.NO_CODE)
        self._progress, self._watchdog = Progress(code.files if code else ()), Watchdog(self._child.kill)
        with self._progress.their_end as pipe:
            self._child.send_descriptor(pipe.fileno())
        self.confinement = confinement
        self._copies_in = ""
        self._hang_timeout: float | None = None
        self._pid: int | None = None
        self._buffer: shared_buffer.SharedBuffer | None = None
        self._timeout = self._seconds_left = 0.0
        self.closed = self.crosses_host = self.has_hung = False
        self.has_read_a_clock = False
        """True once its code has timed something, as an autotuner does."""

    def use_copy(self, file: str, folder: Path) -> None:
        """Has it read its own file under `folder`, by the whole path, since it was confined without that file."""
        self._copies_in = str(folder)
        self._progress.own_files = {self.place_of(file)}

    def place_of(self, file: str) -> str:
        """Where it reads one of its own files."""
        return self._copies_in + file

    def is_alive(self) -> bool:
        """Whether it has started, and is still there."""
        with contextlib.suppress(OpbenchError):
            self.await_start()
        return not self.closed and self._child.is_alive()

    def wake(self, timeout: float, hang_timeout: float | None = None) -> None:
        """Lets it run. All that it is asked from now on may take `timeout` seconds together."""
        self.await_start()
        self._timeout = self._seconds_left = timeout
        self._hang_timeout = hang_timeout
        self._signal(signal.SIGCONT)

    def await_start(self) -> None:
        """Returns once it has activated its device."""
        if self._pid is None and not self.closed:
            try:
                with self._waiting():
                    reply = self._child.receive(_START_SECONDS)
            except (Died, TimeoutError) as error:
                reply = {"error": error}
            if "error" in reply:
                self.close()
                advice = _IF_DENIED if self.confinement else ""
                raise OpbenchError(f"a sealed process did not start: {reply['error']}{advice}", code="judge_failed")
            self._pid = int(reply["pid"])

    def call(
        self,
        packed: Packed,
        kind: SealedCallKind,
        *,
        condition: Condition | None = None,
        move: bool = False,
        idle_bytes: int | None = None,
        large_results: int | None = None,
        result_shapes: Callable[[], Shapes] | None = None,
    ) -> SealedCall:
        """Has it call what it built. `move` puts the inputs at new addresses.

        `large_results` is given for a large case, in which both sides spare copies: the bytes that its results take.
        `result_shapes` answers a kernel that needs buffers for its results.
        """
        large = large_results is not None
        if large:
            self._platform.release_memory()  # The other process cannot take what this one has cached.
        more = packed.layout.size if large_results is None else large_results + _ROOM_FOR_PADDING
        memory = self._room(packed.layout.size + more)
        self._platform.synchronize()
        started = time.perf_counter_ns()
        packed.write(memory)
        self._platform.synchronize()
        how = {"kind": kind, "condition": condition, "move": move, "idle_bytes": idle_bytes, "large": large}
        is_slow = large or bool(condition and condition.name in ARE_SLOW)
        answer = self._answer("call", {"layout": packed.layout, **how}, is_slow=is_slow, result_shapes=result_shapes)
        report, (arguments, results) = self.fetch(answer, packed if large else None)
        outside_us = (time.perf_counter_ns() - started) / 1000
        if large:  # The truth needs the room.
            self.ask("close_buffer")
            self._buffer = None
        return SealedCall(report, arguments, results, outside_us)

    def cross_host(self, wanted: bool) -> None:
        """Sets whether its calls cross through the host's memory, although the device could share its own."""
        if wanted != self.crosses_host:
            self.crosses_host, self._buffer = wanted, None

    def make_room(self) -> None:
        """Has it free its copies of the last call, within a job."""
        self.ask("make_room")

    def fetch(self, answer: Any, sent: Packed | None = None) -> tuple[CallReport, list[Any]]:
        """The report in an answer, and our own copies of the values that it describes, or of `sent` the originals."""
        with self._distrusting():
            report = from_data(answer, CallReport)
            size = report.layout.size
        if self._buffer is None or size > len(self._buffer.memory):
            if size > (self._platform.device.memory_bytes or size * 4) // 4:
                raise JobFailed("oom", f"the results take {size:,} bytes, over a quarter of the device's memory")
            self._room(size)
            self.ask("send_results")
        with self._distrusting():
            unpacker, layout, memory = Unpacker(self._platform.torch_device), report.layout, self._room(size)
            values = unpacker.unpack_changes(layout, memory, sent) if sent else unpacker.unpack(layout, memory)
        self._platform.synchronize()
        return report, values

    def ask(self, request: str, **arguments: Any) -> Any:
        """The answer to a request. Whatever else happens raises `JobFailed`."""
        return self._answer(request, arguments)

    def _answer(
        self,
        request: str,
        arguments: dict[str, Any],
        *,
        file: BinaryIO | None = None,
        is_slow: bool = False,
        result_shapes: Callable[[], Shapes] | None = None,
    ) -> Any:
        ticket = secrets.token_hex(8)
        reply = self._exchange({"request": request, "ticket": ticket, **arguments}, file, is_slow=is_slow)
        if result_shapes and reply == {"question": "result_shapes"}:
            reply = self._exchange({"shapes": result_shapes()}, is_slow=is_slow)
        with self._distrusting():
            if reply["ticket"] != ticket:
                raise ValueError("it answers no request")
            if "answer" in reply:
                return reply["answer"]
            failure = from_data(reply["failure"], FailureReport)
        extra = {name: text.replace(self._copies_in, "") for name, text in failure.extra.items() if name == "traceback"}
        code = None if failure.reason_code == "judge_failed" else failure.reason_code  # It would spare it a verdict.
        raise JobFailed(failure.status, failure.reason.replace(self._copies_in, ""), code, extra=extra)

    def _exchange(self, message: dict[str, Any], file: BinaryIO | None = None, *, is_slow: bool) -> dict[str, Any]:
        assert self._pid is not None
        hang_timeout, started = None if is_slow else self._hang_timeout, time.monotonic()
        is_progressing = functools.partial(self._progress.is_made, self._pid)
        deadline = Deadline(self._seconds_left, hang_timeout, is_progressing)
        with self._waiting(), self._watchdog.watching(deadline):
            try:
                self._child.send(**message)
                if file:
                    self._child.send_descriptor(file.fileno())
                return self._child.receive()
            except Died as death:
                if deadline.has_passed:
                    raise JobFailed(
                        "timeout", f"no result after {self._timeout:g} s; `timeout` sets the limit"
                    ) from None
                if deadline.found_hang:
                    self.has_hung = True
                    reason = (
                        f"the code hung for {hang_timeout:g} s{self._progress.place}; `hang_timeout` sets the limit"
                    )
                    raise JobFailed("timeout", reason, "hung") from None
                is_outside = death.was_killed or self._progress.broke_off()
                raise JobFailed("crash", str(death), "killed" if is_outside else None) from None
            finally:
                self._seconds_left -= time.monotonic() - started

    def rest(self) -> None:
        """Ends a job and stops the process. One that is not fit for its backend's next case is closed."""
        with contextlib.suppress(JobFailed):
            self._seconds_left = _END_SECONDS
            if self._pid and not self.closed and self._release().held_bytes <= MOST_HELD_BYTES:
                self._signal(signal.SIGSTOP)
                return
        self.close()

    def kill(self) -> None:
        """Starts what `close` waits for."""
        self._child.kill()

    def close(self) -> None:
        """Ends the process, and returns once it is gone, since until then its kernels may run."""
        if not self.closed:
            self.closed = True
            self._child.close()
            deadline = time.monotonic() + _END_SECONDS
            with self._waiting():
                while self._pid and os.path.exists(f"/proc/{self._pid}") and time.monotonic() < deadline:
                    time.sleep(0.002)
            self._buffer = None
            self._progress.close()

    def _release(self) -> ReleaseReport:
        keep_buffer = self._buffer is not None and len(self._buffer.memory) <= _LARGEST_KEPT_BUFFER
        answer = self.ask("release", keep_buffer=keep_buffer)
        with self._distrusting():
            report = from_data(answer, ReleaseReport)
        self._buffer = self._buffer if keep_buffer else None
        self.has_read_a_clock = report.has_read_a_clock
        return report

    def _room(self, size: int) -> torch.Tensor:
        if self._buffer is None or len(self._buffer.memory) < size:
            larger = shared_buffer.create(self._platform, size, on_host=self.crosses_host)
            try:
                self._answer("open_buffer", {"address": larger.address}, file=larger.file)
            except JobFailed as failure:
                if larger.file or failure.status != "error":
                    raise
                self.cross_host(True)  # A driver's sharing may need more than a confined process has.
                return self._room(size)
            self._buffer = larger
        return self._buffer.memory

    def _signal(self, number: int) -> None:
        assert self._pid is not None
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._pid, number)

    @contextlib.contextmanager
    def _distrusting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._platform.is_out_of_memory(error):
                raise
            self.close()
            raise JobFailed("rejected", "the code wrote a message of its own to the judge", "tampering") from error
