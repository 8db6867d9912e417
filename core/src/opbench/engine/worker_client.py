"""The parent's handle on one worker process."""

import os
import sys
from collections.abc import Iterable
from typing import Any

from opbench.errors import BadInput, OpbenchError, Unsupported
from opbench.model.job import Probe
from opbench.model.source import Source
from opbench.processes.child import Child, Died

_ENTRY = "opbench.worker.serve:serve"
_ANSWER_SECONDS = 600
_MOST_SOURCES = 1000
"""A worker keeps something of each source that it has loaded, so one that serves a stream of them is replaced."""
_ERRORS = {error.exit_code: error for error in (OpbenchError, BadInput, Unsupported)}


class WorkerProcess(Child):
    """A process that answers the requests in `opbench.worker.serve`."""

    def __init__(self, *, spawn: bool = False, probe: Probe | None = None) -> None:
        super().__init__(_ENTRY, spawn=spawn, probe=probe)
        self._started_in = _surroundings()
        self._hashes: dict[tuple[str, ...], str] = {}

    def admit(self, sources: Iterable[Source]) -> bool:
        """Notes that it is to load these sources. False if a new worker must, since this one is out of date.

        A worker cannot unload a module, and has the variables and the working folder that we had when it started.
        """
        has_room = len(self._hashes) <= _MOST_SOURCES
        unchanged = all(self._hashes.setdefault(source.files, source.sha256) == source.sha256 for source in sources)
        return has_room and unchanged and self._started_in == _surroundings() and self.is_alive()

    def ask(self, request: str, **arguments: Any) -> Any:
        """The answer to a request that runs no job. Any failure is an `OpbenchError`."""
        self.send(request=request, **arguments)
        return self.answer_to(request)

    def answer_to(self, request: str) -> Any:
        """The second half of `ask`."""
        loading = None
        try:
            while "loading" in (reply := self.receive(_ANSWER_SECONDS)):
                loading = reply["loading"]
        except BaseException as error:
            self.kill()  # Its answer would otherwise be taken for that of the next request.
            if loading and isinstance(error, Died | TimeoutError):
                how = error if isinstance(error, Died) else f"it took more than {_ANSWER_SECONDS} s"
                raise BadInput(f"{loading} failed to load: {how}") from None
            if isinstance(error, Died):
                raise OpbenchError(f"a worker died during its `{request}` step: {error}") from None
            if isinstance(error, TimeoutError):
                raise OpbenchError(f"a worker's `{request}` step took more than {_ANSWER_SECONDS} s") from None
            raise
        if "answer" not in reply:
            raise _ERRORS.get(reply.get("exit_code", 1), OpbenchError)(reply.get("error") or reply.get("fault"))
        return reply["answer"]


def _surroundings() -> object:
    return os.getcwd(), dict(os.environ), list(sys.path)
