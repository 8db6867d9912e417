"""Ends a sealed process that is out of time, or that hangs."""

import contextlib
import math
import os
import re
import threading
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import psutil

from opbench.worker.sealed.protocol.confinement import STACK_SIGNAL, TIMED_MARK

_LOOKS = 4
"""How often in a row a process must be found making no progress before it counts as hung."""
_ANSWER_SECONDS = _TICK_SECONDS = 0.05
_PIPE_BYTES = 2**16
_GROWTH_BYTES = 2**24
"""A process that has grown by so much since the last look is building something, such as a model's weights."""
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_COMPILING = re.compile("compil|importlib|futures")
"""In the name of a frame's file or function. The last is a wait for compilers in other threads."""
_OUTERMOST = " in <module>\n"
_TOO_DEEP = "\n  ...\n"
"""Ends a stack of over a hundred frames, as a compiler's walk of a syntax tree has."""


class Progress:
    """Tells whether a process is compiling or tuning. One that lies gains only the time that compiling may take."""

    def __init__(self, own_files: Collection[Path]) -> None:
        reading, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._pipe, self.their_end = open(reading, "rb", buffering=0), open(writing, "rb", buffering=0)  # noqa: SIM115
        self.own_files, self._most_bytes = set(map(str, own_files)), 0
        self.place = ""
        """Where in its own files the process last was, as the end of a sentence."""
        self._looking, self._stack = threading.Lock(), ""

    def is_made(self, pid: int) -> bool:
        """Asks for the process's stack, and says whether it shows work that will end."""
        with self._looking, contextlib.suppress(OSError, ValueError, psutil.Error):
            process = psutil.Process(pid)
            before, self._most_bytes = self._most_bytes, max(self._most_bytes, process.memory_info().rss)
            has_grown = 0 < before < self._most_bytes - _GROWTH_BYTES
            if has_grown or any(child.status() != psutil.STATUS_ZOMBIE for child in process.children()):
                return True
            os.kill(pid, STACK_SIGNAL)
            time.sleep(_ANSWER_SECONDS)
            written = self._pipe.read(_PIPE_BYTES) or b""
            self._stack = text = _stack_in(written)
            frames = _FRAME.findall(text)
            own = (f", at line {line} of {Path(file).name}" for file, line, _ in frames if file in self.own_files)
            self.place = next(own, "")
            names = (" ".join((*Path(file).parts[-2:], function)) for file, _, function in frames)
            return TIMED_MARK in written or _TOO_DEEP in text or any(map(_COMPILING.search, names))
        return False

    def broke_off(self) -> bool:
        """Whether its last stack was cut short. Once in some thousand times, Python dies of writing one."""
        with self._looking:
            stack = self._stack + _stack_in(self._pipe.read(_PIPE_BYTES) or b"")  # It may have been slow to write.
        return bool(stack) and not stack.endswith((_OUTERMOST, _TOO_DEEP))

    def close(self) -> None:
        self._pipe.close()


def _stack_in(written: bytes) -> str:
    return written.replace(TIMED_MARK, b"").decode(errors="replace")


class Deadline:
    """The time limits of one request.

    Args:
        seconds: The time that is left.
        hang_seconds: How long the process may go without progress.
        is_progressing: Takes one look at it.
    """

    def __init__(self, seconds: float, hang_seconds: float | None, is_progressing: Callable[[], bool]) -> None:
        self._interval, self._is_progressing = hang_seconds / _LOOKS if hang_seconds else math.inf, is_progressing
        self._end, self._next_look, self._idle_looks = time.monotonic() + seconds, time.monotonic() + self._interval, 0
        self.has_passed = self.found_hang = False

    def is_broken(self) -> bool:
        """Whether the process must end now."""
        self.has_passed = (now := time.monotonic()) >= self._end
        if not self.has_passed and now >= self._next_look:
            self._idle_looks = 0 if self._is_progressing() else self._idle_looks + 1
            self._next_look, self.found_hang = time.monotonic() + self._interval, self._idle_looks >= _LOOKS
        return self.has_passed or self.found_hang


class Watchdog:
    """Calls `kill` when a request breaks its deadline.

    It is a thread and not a timeout, since half a message would block a read for ever. One thread serves a run of
    requests, since starting it takes longer than most of them.
    """

    def __init__(self, kill: Callable[[], None]) -> None:
        self._kill, self._lock, self._is_running = kill, threading.Lock(), False
        self._deadline: Deadline | None = None

    @contextlib.contextmanager
    def watching(self, deadline: Deadline) -> Iterator[None]:
        """Holds the process to a deadline for a block."""
        with self._lock:
            if not self._is_running:
                threading.Thread(target=self._run, daemon=True).start()
            self._deadline, self._is_running = deadline, True
        try:
            yield
        finally:
            with self._lock:
                self._deadline = None

    def _run(self) -> None:
        while True:
            time.sleep(_TICK_SECONDS)
            with self._lock:
                if (deadline := self._deadline) is None:
                    self._is_running = False
                    return
            if deadline.is_broken():
                with self._lock:
                    if self._deadline is deadline:
                        self._deadline = None
                        self._kill()
