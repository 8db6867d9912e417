"""A fork server waits for the next command, and serves it only if a new one would be no different."""

import os
import resource
import subprocess
import sys

import psutil

PRELOADED = """
    import os
    SERVER = os.getpid()
    def answer(channel):
        channel.send(server=SERVER, version={})
"""
COMMAND = """if True:
    import sys
    from opbench.processes import child
    child._server._preloaded = ["preloaded"]
    print(*child.Child("preloaded:answer").receive().values())
    if sys.argv[1:]:
        child.keep_server()
"""
KERNEL = """
    import os, psutil, torch
    def setup(n=8, seed=0):
        return {{"inputs": {{"x": torch.randn(n)}}, "outputs": []}}
    def run_kernel(x):
        print("server", psutil.Process().ppid(), psutil.Process().parent().ppid())
        return x * {}
"""


def has_ended(pid):
    if not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
        return True
    _, alive = psutil.wait_procs([psutil.Process(pid)], timeout=30)
    return not alive or alive[0].status() == psutil.STATUS_ZOMBIE


def lower_a_limit():
    resource.setrlimit(resource.RLIMIT_NOFILE, (500, 500))


# One test, since a user has one waiting server.
def test_who_is_served(write, tmp_path):
    def python(*words, variables=(), **options):
        own = {"OPBENCH_STANDBY_SECONDS": "60", "PYTHONDONTWRITEBYTECODE": "1"} | dict(variables)
        command = [sys.executable, *words]
        return subprocess.run(command, cwd=tmp_path, env=os.environ | own, capture_output=True, text=True, **options)

    def command(*, keep=True, **options):
        return tuple(map(int, python("-c", COMMAND, *["keep"] * keep, **options).stdout.split()))

    def kernel(factor):
        write("work/double.py", KERNEL.format(factor))
        flags = ["--device=cpu", "--check_only=true", "--hazards=off", f"--out=work/{factor}"]
        ended = python("-m", "opbench", "kernel", "work/double.py", *flags, variables={"REAL": "1"})
        return ended.returncode, [int(pid) for pid in ended.stderr.partition("server")[2].split()[:2]]

    write("work/double_ref.py", "def reference(x):\n    return x * 2")
    (right, (first, _)), (wrong, (_, second)) = kernel(2), kernel(3)
    assert (right, wrong, second) == (0, 1, first)

    write("preloaded.py", PRELOADED.format(1))
    server, _ = command()
    assert has_ended(first)
    assert command() == command(keep=False) == command() == (server, 1)
    assert command(variables={"OPBENCH_STANDBY_SECONDS": "0"})[0] != server

    write("preloaded.py", PRELOADED.format(2))
    assert command()[1] == 2
    assert has_ended(server)

    for difference in ({"variables": {"ANY": "1"}}, {"preexec_fn": lower_a_limit}, {"preexec_fn": lambda: os.nice(1)}):
        server, _ = command()
        other, _ = command(keep=False, **difference)
        assert (other != server, has_ended(server), has_ended(other)) == (True, True, True)

    assert has_ended(command(variables={"OPBENCH_STANDBY_SECONDS": "1"})[0])

    # A newer release in a folder that comes earlier on the path, and from which nothing was loaded.
    (tmp_path / "preloaded.py").unlink()
    write("late/preloaded.py", PRELOADED.format(3))
    (tmp_path / "early").mkdir()
    path = {"PYTHONPATH": os.pathsep.join([f"{tmp_path}/early", f"{tmp_path}/late", *filter(None, sys.path)])}
    server, _ = command(variables=path)
    assert command(variables=path) == (server, 3)
    write("early/preloaded.py", PRELOADED.format(4))
    assert command(keep=False, variables=path)[1] == 4
    assert has_ended(server)
