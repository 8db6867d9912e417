"""The fork server: it imports torch once, never touches a device, and forks a child on request.

Each request brings a lifeline, a socket that only the requester holds. When the lifeline closes, the
child and everything it started are killed; when the child ends, its exit code goes down the lifeline.
"""

import contextlib
import ctypes
import gc
import importlib
import json
import os
import pkgutil
import select
import signal
import socket
import sys
import time
import traceback
from typing import NoReturn

from opbench.processes import child, standby
from opbench.processes.channel import Channel
from opbench.processes.tools import gc_paused

_PR_SET_PDEATHSIG = 1
_LONGEST_REQUEST_BYTES = 2**16


def serve(control: socket.socket) -> bytes | None:
    """Forks a child for each request, until every holder of the other end of `control` has closed it.

    Gives what came with a request to stay, if there was one.
    """
    staying = None
    lifelines: dict[int, socket.socket] = {}
    ended, wakeup = socket.socketpair()
    wakeup.setblocking(False)
    signal.set_wakeup_fd(wakeup.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while True:
        ready, _, _ = select.select([control, ended, *lifelines.values()], [], [])
        for pid in [pid for pid, lifeline in lifelines.items() if lifeline in ready]:
            _kill(pid)
            lifelines.pop(pid).close()
        if ended in ready:
            ended.recv(4096)
            _reap(lifelines)
        if control in ready:
            request, descriptors, _, _ = socket.recv_fds(control, _LONGEST_REQUEST_BYTES, 4)
            if not request:
                break
            if request.startswith(child.STAY):
                staying = request.removeprefix(child.STAY)
                continue
            lifeline, *passed = descriptors
            if request != child.FORK:
                with contextlib.suppress(OSError):  # The requester sees its lifeline close.
                    child.request_clean_child(request, descriptors)
                os.close(lifeline)
            elif (pid := os.fork()) == 0:
                os.close(lifeline)
                _become_child([control, ended, wakeup, *lifelines.values()], *passed)
            else:
                lifelines[pid] = socket.socket(fileno=lifeline)
            for descriptor in passed:
                os.close(descriptor)
    signal.set_wakeup_fd(-1)  # A late SIGCHLD would write to the closed socket.
    for pid in lifelines:
        _kill(pid)
    for end in (control, ended, wakeup, *lifelines.values()):
        end.close()
    child.stop_clean_servers()
    return staying


def _reap(lifelines: dict[int, socket.socket]) -> None:
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            pid, status = ended
            with contextlib.suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
            if pid in lifelines:
                with lifelines.pop(pid) as lifeline, contextlib.suppress(OSError):
                    lifeline.send(str(os.waitstatus_to_exitcode(status)).encode())


def _kill(pid: int) -> None:
    # A child that has only just been forked leads no group yet.
    for send in (os.kill, os.killpg):
        with contextlib.suppress(OSError):
            send(pid, signal.SIGKILL)


def _become_child(servers_own: list[socket.socket], channel: int, output: int, *requests: int) -> NoReturn:
    try:
        os.setsid()
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for inherited in servers_own:
            inherited.close()
        # Whatever a kernel prints must stay out of a command's JSON.
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.close(output)
        connection = Channel(channel)
        start = connection.receive()
        os.chdir(start["cwd"])
        os.environ.clear()
        os.environ.update(start["environment"])
        sys.path[:] = start["path"]
        importlib.invalidate_caches()
        if start["spawn"] or start["launcher"]:
            for descriptor in (channel, *requests):
                os.set_inheritable(descriptor, True)
            command = [*start["launcher"], *child.python(__name__, "resume", start["entry"], channel, *requests)]
            os.execvp(command[0], command)
        _enter(start["entry"], connection, *requests)
    except EOFError:
        pass
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _enter(entry: str, channel: Channel, requests: int | None = None) -> NoReturn:
    os.set_inheritable(channel.fileno(), False)
    if requests is not None:
        os.set_inheritable(requests, False)
        child.adopt_server(socket.socket(fileno=requests))
    os.register_at_fork(after_in_child=channel.close)
    with contextlib.suppress(EOFError):
        pkgutil.resolve_name(entry)(channel)
    os._exit(0)


def resume(entry: str, channel: str, *requests: str) -> None:
    """Where a spawned child goes on, in its new interpreter."""
    _enter(entry, Channel(int(channel)), *map(int, requests))


def main(control: str, *preloaded: str) -> None:
    """Where the server starts, with the descriptor of its socket and what to import or call once for all children."""
    started = time.time()
    with gc_paused():
        for name in preloaded:
            if callable(found := pkgutil.resolve_name(name)):
                found()
        gc.freeze()  # Collections in a child would otherwise walk, and so copy, all of torch's objects.
    command: socket.socket | None = socket.socket(fileno=int(control))
    while command and (staying := serve(command)):
        fingerprint, seconds = json.loads(staying)
        command = standby.await_command(bytes.fromhex(fingerprint), seconds, started)
    os._exit(0)
