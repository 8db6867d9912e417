"""Where a sealed process begins. Nothing here imports torch, whose threads would start outside the confinement."""

import contextlib
import importlib
import os
import resource
import tempfile
from pathlib import Path

from opbench.errors import describe
from opbench.model.codec import from_data
from opbench.processes.channel import Channel
from opbench.processes.confinable import require_confinable
from opbench.worker.sealed.candidate import file_rules, system_calls
from opbench.worker.sealed.protocol.confinement import Confinement

_SERVER = "opbench.worker.sealed.candidate.server"


def start(channel: Channel) -> None:
    """Confines this process if the judge says so, activates its device, and serves the judge."""
    with contextlib.suppress(OSError):  # If memory runs out, the system must kill this process and not the judge.
        Path("/proc/self/oom_score_adj").write_text("1000")
    request, progress = channel.receive(), channel.receive_descriptor()
    given = request.pop("confinement")
    try:
        if given:
            _confine_files(from_data(given, Confinement))
        server = importlib.import_module(_SERVER).Server(channel, progress, **request)
        if given:  # Only now, since a driver or a profiler may need sockets to start. It reaches their threads too.
            system_calls.restrict()
    except Exception as error:
        channel.send(error=describe(error))
        return
    server.serve()


def preload() -> None:
    """Does once, in the fork server, what each confined process would otherwise wait for."""
    importlib.import_module(_SERVER)
    importlib.import_module("opbench.logs")  # Plugins do, and they can be loaded only once it is confined.
    require_confinable()
    _ = system_calls.common_filter().program


def _confine_files(confinement: Confinement) -> None:
    os.chdir(confinement.scratch)
    tempfile.tempdir = None  # The fork server's is not ours.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # The system would write a dump elsewhere on our behalf.
    file_rules.restrict(confinement)
