"""Lets a fork server outlast its command, so that the next command need not import torch again.

A worker from it must be just like one from a new server. So it serves only a process that has its own user, limits,
variables and search path, and only while no file that it loaded has changed. Otherwise it ends.
"""

import contextlib
import glob
import hashlib
import os
import re
import signal
import socket
import struct
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import psutil

_ANSWER_SECONDS = 2
_SERVING = b"y"
_SET_BY_SHELLS = ("_", "PWD", "OLDPWD")
_INHERITED = re.compile(
    r"^(?:Umask|Uid|Gid|Groups|Cap\w+|NoNewPrivs|Seccomp\w*|(?:Cpus|Mems)_allowed):.*", re.MULTILINE
)


def fingerprint(environment: Mapping[str, str], search_path: Sequence[str]) -> bytes:
    """Equal for the commands whose fork servers would import the same."""
    variables = sorted(item for item in environment.items() if item[0] not in _SET_BY_SHELLS)
    return hashlib.sha256(ascii((variables, search_path)).encode()).digest()


def connect(wanted: bytes) -> socket.socket | None:
    """The way to a waiting server with this fingerprint, if there is one."""
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with contextlib.suppress(OSError, psutil.Error):
        connection.settimeout(_ANSWER_SECONDS)
        connection.connect(_address())
        if _peer_is_like_us(connection):
            connection.sendall(wanted)
            if connection.recv(len(_SERVING)) == _SERVING:
                connection.setblocking(True)
                return connection
    connection.close()
    return None


def await_command(own: bytes, seconds: float, started: float) -> socket.socket | None:
    """Forks for each command that connects, and returns its connection in the fork. Here it gives `None` in the end.

    Args:
        own: This server's fingerprint.
        seconds: How long it waits after the last command began.
        started: When it began to import, in seconds since the epoch.
    """
    os.chdir("/")
    os.dup2(1, 2)  # Whoever reads the command's errors waits until nobody holds their pipe.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(_address())
        listener.listen()
        listener.settimeout(seconds)
        paths = _loaded_paths()
        loaded = _states(paths | _namesakes())
        while max(changed for _, changed in loaded.values()) < started:
            connection, _ = listener.accept()
            with connection, contextlib.suppress(psutil.Error, TimeoutError):
                connection.settimeout(_ANSWER_SECONDS)
                if _peer(connection)[1] != os.getuid():
                    continue
                is_alike = _peer_is_like_us(connection) and connection.recv(len(own)) == own
                if not is_alike or _states(paths | _namesakes()) != loaded:
                    return None
                if os.fork() == 0:
                    connection.setblocking(True)
                    connection.sendall(_SERVING)
                    return connection.dup()
    return None


def _address() -> str:
    """One for each user and interpreter, which bounds the memory that waits. Having no file, it leaves none."""
    return f"\0opbench-{os.getuid()}-{hashlib.sha256(os.fsencode(sys.executable)).hexdigest()[:32]}"


def _peer(connection: socket.socket) -> tuple[int, ...]:
    """The process, user and group at the other end."""
    return struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i")))


def _peer_is_like_us(connection: socket.socket) -> bool:
    pid, user, _ = _peer(connection)
    return user == os.getuid() and _inheritance(pid) == _inheritance(os.getpid())


def _inheritance(pid: int) -> object:
    """The rights and limits that a process hands down, as a sandbox or a cluster's scheduler sets them."""
    own = Path(f"/proc/{pid}")
    places = [os.readlink(link) for link in (own / "root", *sorted((own / "ns").iterdir()))]
    status, *limits = ((own / name).read_text(errors="replace") for name in ("status", "cgroup", "limits"))
    memory_policy = None
    with contextlib.suppress(FileNotFoundError), open(own / "numa_maps", "rb") as mappings:
        memory_policy = mappings.readline().split()[1:2]
    return (
        places,
        _INHERITED.findall(status),
        limits,
        memory_policy,
        psutil.Process(pid).nice(),
        os.sched_getscheduler(pid),
    )


def _loaded_paths() -> set[str]:
    """The modules and libraries in memory, and the folders in which installing a package would show."""
    modules = (vars(module).get("__file__") for module in list(sys.modules.values()) if hasattr(module, "__dict__"))
    files = {*filter(None, modules), *(mapped.path for mapped in psutil.Process().memory_maps())}
    folders = {str(folder) for file in files for folder in Path(file).parents[:2]}.intersection(sys.path)
    return {path for path in (*files, *folders) if os.path.isabs(path) and not path.startswith("/dev/")}


def _namesakes() -> set[str]:
    """What has a loaded module's name anywhere on the search path, where a new one may come before it."""
    entries = ((folder, name) for folder in sys.path for name in glob.glob("*", root_dir=folder))
    named = (os.path.join(folder, name) for folder, name in entries if name.partition(".")[0] in sys.modules)
    return set(filter(os.path.exists, named))


def _states(paths: Iterable[str]) -> dict[str, tuple[int, float]]:
    """Each file's identity and last change. Unlike the time of modification, no installer can set that back."""
    return {path: (status.st_ino, status.st_ctime) for path in paths for status in [os.stat(path)]}
