"""Starts a child from the fork server, and talks to it."""

import atexit
import codecs
import contextlib
import fnmatch
import json
import os
import re
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import wait
from typing import Any, NamedTuple, Self

from opbench.model import values
from opbench.model.job import Probe
from opbench.printable import printable
from opbench.processes import standby
from opbench.processes.channel import Channel

FORK = b"f"
"""The request for an ordinary child."""
STAY = b"s"
"""Begins the request to wait for another command. Any further kind is a `CleanStart`."""

_PRELOADED = ("opbench.worker.serve",)
_READ_AT_IMPORT = ("TORCH", "PYTORCH", "OMP_", "MKL_", "OPENBLAS_", "LD_", "PYTHONHASHSEED")
_SECRET = re.compile("KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL", re.IGNORECASE)
_FIXED = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "PYTHONUNBUFFERED": "1"}
_EXIT_WAIT_SECONDS = 30
_LONGEST_WAIT_SECONDS = 1e6
_MOST_RELAYED_BYTES = 2**20
_STANDBY_VARIABLE, _STANDBY_SECONDS = "OPBENCH_STANDBY_SECONDS", "600"


class Died(Exception):
    """A child ended. The message says how."""

    def __init__(self, exit_code: int | None) -> None:
        self.was_killed = exit_code in (-signal.SIGKILL, None)  # A child vanishes with its fork server.
        if exit_code is None:
            super().__init__("the process vanished")
        elif exit_code < 0:
            names = {known.value: known.name for known in signal.Signals}
            super().__init__(f"killed by {names.get(-exit_code, -exit_code)} ({signal.strsignal(-exit_code)})")
        else:
            super().__init__(f"the process exited with code {exit_code}")


class CleanStart(NamedTuple):
    """Asks for a child that holds nothing of ours, not even in memory that it inherits.

    It forks from a server of its own, which began with only these variables. It cannot ask a server for children, and
    prints through a pipe, since it could read or redraw our terminal, or empty our log.

    Args:
        variables: Patterns for the names that it keeps, unless they suggest a credential.
        preloaded: What that server imports, or as `module:function` calls.
        chosen: Further patterns, which the user gave and which therefore hold for any name.
    """

    variables: Sequence[str]
    preloaded: Sequence[str]
    chosen: Sequence[str] = ()

    def environment(self) -> dict[str, str]:
        """Those of our variables that it keeps."""
        kept = ((without_secrets(os.environ), self.variables), (os.environ, self.chosen))
        names = (name for known, patterns in kept for pattern in patterns for name in fnmatch.filter(known, pattern))
        return {name: os.environ[name] for name in names}


class Child:
    """A process that runs `entry` (`module:function`) on its end of a channel.

    It is killed, with all that it started, when this object is closed or this process ends. `spawn` gives it a new
    interpreter, not a forked one. With a `probe`, that tool starts it. `clean` keeps it from inheriting anything.
    """

    def __init__(
        self,
        entry: str,
        *,
        spawn: bool = False,
        environment: Mapping[str, str] | None = None,
        probe: Probe | None = None,
        clean: CleanStart | None = None,
    ) -> None:
        ours, theirs = socket.socketpair()
        self._lifeline, lifeline = socket.socketpair()
        with theirs, lifeline, _output(probe, relayed=clean is not None) as output:
            request = json.dumps(clean).encode() if clean else FORK
            _server.request_child(request, [lifeline.fileno(), theirs.fileno(), output], may_ask=not clean)
        self._channel, self._probe = Channel(ours.detach()), probe
        self._poll = select.poll()
        for end in (self._channel, self._lifeline):
            self._poll.register(end, select.POLLIN)
        variables = {**(os.environ if environment is None else environment), **_FIXED}
        self.send(
            entry=entry,
            spawn=spawn,
            launcher=probe.command if probe else (),
            cwd=os.getcwd(),
            environment=variables | (probe.variables if probe else {}),
            path=_search_path(),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def send(self, **message: Any) -> None:
        """Sends one message."""
        with contextlib.suppress(ConnectionError):  # The next `receive` says how it died.
            self._channel.send(**message)

    def send_descriptor(self, descriptor: int) -> None:
        """Gives it a copy of an open file, which it must expect next."""
        with contextlib.suppress(ConnectionError):
            self._channel.send_descriptor(descriptor)

    def receive(self, timeout: float | None = None) -> dict[str, Any]:
        """The next message. Raises `Died` or `TimeoutError`."""
        ready = dict(self._poll.poll(None if timeout is None else 1e3 * min(max(timeout, 0), _LONGEST_WAIT_SECONDS)))
        if not ready:
            raise TimeoutError
        if self._channel.fileno() in ready:
            with contextlib.suppress(EOFError, OSError, ValueError):
                return self._channel.receive()
        status = self._lifeline.recv(16) if wait([self._lifeline], _EXIT_WAIT_SECONDS) else b""
        raise Died(int(status) if status else None)

    def is_alive(self) -> bool:
        """Whether the child, between requests, is still there."""
        return not self._poll.poll(0)

    def kill(self) -> None:
        """Kills the child. It is safe from another thread, whose `receive` then raises `Died`."""
        with contextlib.suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_RDWR)

    def finish(self) -> None:
        """Closes the channel, at which a child between requests ends, and waits for that."""
        self._channel.close()
        if self._lifeline.fileno() >= 0:
            wait([self._lifeline], _EXIT_WAIT_SECONDS)

    def close(self) -> None:
        """Ends the child. A probe first gets time to write what it found."""
        if self._probe:
            self.finish()
        self._channel.close()
        self.kill()
        self._lifeline.close()


def without_secrets(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables whose names do not suggest a credential."""
    return {name: value for name, value in environment.items() if not _SECRET.search(name)}


def python(module: str, function: str, *arguments: object) -> list[str]:
    """The command that calls a function in a new interpreter, which finds the modules that this one does."""
    code = f"import sys; sys.path[:] = {_search_path()!r}; import {module} as m; m.{function}(*sys.argv[1:])"
    return [sys.executable, "-c", code, *map(str, arguments)]


def start_server() -> None:
    """Has the fork server import torch from now on, for a caller that has other work before it needs a child."""
    _server.start()


def keep_server() -> None:
    """Has the fork server wait a while for the next command once this process has ended."""
    _server.keep()


def adopt_server(requests: socket.socket) -> None:
    """Lets a child start children from the server that it came from."""
    _server.adopt(requests)


def request_clean_child(request: bytes, descriptors: list[int]) -> None:
    """In the fork server, hands a `CleanStart` on to its own server. So that one outlasts the workers that use it."""
    if request not in _clean_servers:
        start = CleanStart(*json.loads(request))
        _clean_servers[request] = _Server(start.preloaded, start.environment)
    _clean_servers[request].request_child(FORK, descriptors, may_ask=False)


def stop_clean_servers() -> None:
    """In the fork server, ends those that it has started."""
    while _clean_servers:
        _clean_servers.popitem()[1].stop()


def _standby_seconds() -> int:
    return values.integer(_STANDBY_VARIABLE, os.environ.get(_STANDBY_VARIABLE) or _STANDBY_SECONDS, least=0)


@contextlib.contextmanager
def _output(probe: Probe | None, *, relayed: bool) -> Iterator[int]:
    """The descriptor to which a child prints."""
    ours = sys.__stderr__.fileno() if sys.__stderr__ else 2
    if probe:
        with open(probe.log, "ab") as log:
            yield log.fileno()
    elif relayed:
        reading, writing = os.pipe()
        threading.Thread(target=_relay, args=(reading, ours), daemon=True).start()
        try:
            yield writing
        finally:
            os.close(writing)
    else:
        yield ours


def _relay(source: int, target: int) -> None:
    relayed, decoder = 0, codecs.getincrementaldecoder("utf-8")(errors="replace")
    while text := os.read(source, select.PIPE_BUF):
        if (relayed := relayed + len(text)) <= _MOST_RELAYED_BYTES:
            with contextlib.suppress(OSError):
                os.write(target, printable(decoder.decode(text)).encode())
    os.close(source)


def _search_path() -> list[str]:
    return [os.path.abspath(folder) for folder in sys.path]


class _Server:
    """A fork server, started on first use and again when it no longer fits. With `may_stay`, it may be waiting."""

    def __init__(
        self, preloaded: Sequence[str], environment: Callable[[], Mapping[str, str]], *, may_stay: bool = False
    ) -> None:
        self._preloaded, self._environment, self._may_stay = preloaded, environment, may_stay
        self._lock = threading.Lock()
        self._requests: socket.socket | None = None
        self._started_with: dict[str, str] | None = None
        """`None` for a server that is another process's to replace."""
        self._fingerprint = b""
        self._processes: list[subprocess.Popen[bytes]] = []

    def adopt(self, requests: socket.socket) -> None:
        self._requests, self._started_with, self._processes = requests, None, []

    def start(self) -> None:
        with self._lock:
            self._current()

    def request_child(self, request: bytes, descriptors: list[int], *, may_ask: bool) -> None:
        with self._lock:
            requests = self._current()
            socket.send_fds(requests, [request], [*descriptors, requests.fileno()] if may_ask else descriptors)

    def keep(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self._requests and self._started_with is not None and (seconds := _standby_seconds()):
                self._requests.send(STAY + json.dumps([self._fingerprint.hex(), seconds]).encode())

    def stop(self) -> None:
        if self._requests and self._started_with is not None:
            self._requests.close()
            self._requests, self._processes = None, [old for old in self._processes if old.poll() is None]

    def _current(self) -> socket.socket:
        needed = {name: value for name, value in os.environ.items() if name.startswith(_READ_AT_IMPORT)}
        # It never writes, so there is something to read only once it has ended.
        if self._requests and (needed != self._started_with or wait([self._requests], 0)):
            self.stop()
        if self._requests is None:
            environment = {**self._environment(), **_FIXED}
            self._started_with, self._fingerprint = needed, standby.fingerprint(environment, _search_path())
            waiting = standby.connect(self._fingerprint) if self._may_stay and _standby_seconds() else None
            self._requests = waiting or self._new(environment)
        return self._requests

    def _new(self, environment: Mapping[str, str]) -> socket.socket:
        requests, control = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with control:
            process = subprocess.Popen(
                python("opbench.processes.fork_server", "main", control.fileno(), *self._preloaded),
                pass_fds=[control.fileno()],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is the parent's to handle.
            )
        self._processes.append(process)
        return requests


_server = _Server(_PRELOADED, lambda: without_secrets(os.environ), may_stay=True)
_clean_servers: dict[bytes, _Server] = {}
atexit.register(_server.stop)
