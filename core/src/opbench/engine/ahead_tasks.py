"""What is still to be prepared ahead of a run, and which of it an idle helper takes next."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Container, Hashable, Sequence

from attrs import define, evolve, field

from opbench.engine.device_runner import DeviceRunner, call_key, series_key
from opbench.model.identity import backend_key, grouped, hashable
from opbench.model.job import Job
from opbench.model.result import Result

PARTS = 6
"""So many idle helpers compile for the hazards of one slow backend, each size of which may be a new kernel."""
_SLOW_SECONDS = 1
"""A first call that takes longer has compiled something."""
_TELLING_CALLS = 2
"""So many slow calls show that helpers are needed, and so many quick ones in a row that a series is compiled."""
_MANY_KERNELS = 8
_SLOW_HAZARDS_SECONDS = 1.5
_SLOW_ROUND_SECONDS = 5


@define(eq=False)
class Round:
    """A job whose hazards one helper is trying, while others may compile for parts of them."""

    job: Job
    helper: DeviceRunner
    started: float = field(factory=time.monotonic)
    parts_taken: int = 0
    assistants: set[DeviceRunner] = field(factory=set)


class Tasks:
    """The jobs that are still to be prepared: with their hazards, or by a first call alone.

    With `are_whole`, those with hazards get all their steps. One helper then takes all of a backend's, in order, since
    it may wrongly carry something from one dtype or pass to the next. With `are_kept`, helpers stay for a later run,
    so starting them early wastes nothing.
    """

    def __init__(self, jobs: Sequence[Job], with_hazards: Sequence[Job], *, are_whole: bool, are_kept: bool) -> None:
        self.are_whole = are_whole
        self._following: dict[DeviceRunner, deque[Job]] = {}
        self._chain_key: Callable[[Job], Hashable] = implementation_key if are_whole else id
        self._lock, self._chains = threading.Lock(), grouped(with_hazards, self._chain_key)
        self.whole_chains = list(self._chains.values()) if are_whole else []
        # Eager torch compiles nothing.
        distinct = {call_key(job): job for job in jobs if job.backend != "torch"}
        covered = set(map(call_key, with_hazards))
        self._calls = deque(_without_hazards(job) for key, job in distinct.items() if key not in covered)
        self.rounds: list[Round] = []
        self.has_hazards = bool(with_hazards)
        self.warm_ups = [] if are_whole else [_without_hazards(job) for job in with_hazards]
        self._begun: set[Hashable] = set()
        self._imported: set[str] = set()
        """By some helper. Any other backend may turn out to be the slowest, so it goes first."""
        self._is_in_first_call: dict[Hashable, bool] = {}
        self._assistants: set[DeviceRunner] = set()
        self._quick_calls: Counter[Hashable] = Counter()
        # Each configuration of a kernel compiles anew, though often in less than `_SLOW_SECONDS`.
        kernels = {(implementation_key(job) if are_kept else None, hashable(job.config)) for job in distinct.values()}
        self._slow_calls = _TELLING_CALLS * (len(kernels) > _MANY_KERNELS)

    @property
    def is_compiling(self) -> bool:
        """Whether enough first calls were slow to show that the compilers' caches do not hold this run."""
        return self._slow_calls >= _TELLING_CALLS

    @property
    def may_have_more(self) -> bool:
        """Whether work in progress may yet give an idle helper something to do."""
        with self._lock:
            return bool(self.rounds or (self._calls and any(self._is_in_first_call.values())))

    def take_call(self, backends: Container[str] | None = None) -> Job | None:
        """The next job that may have something to compile, perhaps of these backends alone."""
        with self._lock:
            while self._calls and self._is_compiled(self._calls[0]):
                self._calls.popleft()
            for job in self._calls:
                # One configuration's cases mostly share a kernel, which its first call is compiling.
                is_waiting = job.config and self._is_in_first_call.get(series_key(job))
                if (backends is None or job.backend in backends) and not (is_waiting or self._is_compiled(job)):
                    self._calls.remove(job)
                    self._is_in_first_call.setdefault(series_key(job), True)
                    return job
            return None

    def take_round(self, helper: DeviceRunner, backends: Container[str], *, only_new: bool) -> Round | None:
        """The next hazards to try. A helper keeps to the backends that it has imported, which may take seconds.

        With `only_new` it passes over those likely to be quick: torch's, and those that share kernels with a begun one.
        """
        with self._lock:
            if following := self._following.get(helper):
                job = following.popleft()
            elif jobs := [chain[0] for chain in self._chains.values() if not only_new or self._is_new(chain[0])]:
                job = min(jobs, key=lambda job: (job.backend not in backends, job.backend in self._imported))
                self._following[helper] = deque(self._chains.pop(self._chain_key(job))[1:])
            else:
                return None
            self._begun.add(series_key(job))
            self._imported.add(job.backend)
            self.rounds.append(Round(job, helper))
            return self.rounds[-1]

    def end_round(self, ended: Round, *, failed: bool) -> None:
        """Stops assistants whose work nobody needs any more: after a failure they may even hang."""
        with self._lock:
            self.rounds.remove(ended)
            is_last = not (self.rounds or self._chains or any(self._following.values()))
            for assistant in self._assistants if is_last else ended.assistants if failed else ():
                assistant.stop()

    def take_part(self, assistant: DeviceRunner, older_than: float = 0) -> tuple[Round, int] | None:
        """The slow round that has had the least help for its age, and the number of its next part."""
        with self._lock:
            now = time.monotonic()
            # A tuner's winner is sure to compile, and the helpers that tuned it are at hand.
            slow = [
                each
                for each in self.rounds
                if each.parts_taken < PARTS
                and now - each.started >= older_than
                and (self._is_slow(each, now) or (each.job.config and assistant.is_started))
            ]
            if not slow:
                return None
            chosen = max(slow, key=lambda each: (now - each.started) / (1 + each.parts_taken))
            chosen.parts_taken += 1
            chosen.assistants.add(assistant)
            self._assistants.add(assistant)
            return chosen, chosen.parts_taken - 1

    def end_part(self, helped: Round, assistant: DeviceRunner) -> None:
        """Notes that an assistant is free again."""
        with self._lock:
            helped.assistants.discard(assistant)
            self._assistants.discard(assistant)

    def note(self, job: Job, row: Result | None) -> None:
        """Learns from a first call. One that had to import its compiler has no time, and tells nothing."""
        with self._lock:
            self._is_in_first_call[series_key(job)] = False
            if row is None or (row.compile_sec is None and row.status == "ok"):
                return
            if (row.compile_sec or 0) < _SLOW_SECONDS:
                self._quick_calls[series_key(job)] += 1
            else:
                self._quick_calls[series_key(job)] = 0
                self._slow_calls += 1

    def _is_new(self, job: Job) -> bool:
        return job.backend != "torch" and series_key(job) not in self._begun

    def _is_slow(self, going: Round, now: float) -> bool:
        """On warm caches its age says nothing, since an import may take as long."""
        is_old = self.is_compiling and going.job.backend != "torch" and now - going.started > _SLOW_ROUND_SECONDS
        return is_old or going.helper.compiling_seconds > _SLOW_HAZARDS_SECONDS

    def _is_compiled(self, job: Job) -> bool:
        return self._quick_calls[series_key(job)] >= _TELLING_CALLS


def implementation_key(job: Job) -> Hashable:
    """Equal for the jobs of one backend of one op."""
    return job.op, backend_key(job)


def _without_hazards(job: Job) -> Job:
    return evolve(job, settings=evolve(job.settings, hazards=False))
