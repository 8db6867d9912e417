"""Several workers for one device's sealed jobs, since one interpreter cannot keep up with many candidates."""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

from attrs import evolve

from opbench.engine.device_runner import DeviceRunner
from opbench.engine.device_share import DeviceShare
from opbench.errors import OpbenchError
from opbench.model.device import Device, room_for_large_calls
from opbench.model.identity import backend_key, group_key, grouped, job_key
from opbench.model.job import Job
from opbench.model.result import Result
from opbench.processes.tools import usable_cores

_MOST_MEMBERS = 5
_CORES_A_MEMBER = 3
_BYTES_A_MEMBER = 19 * 2**30
"""Each holds up to a quarter of this itself, in inputs and truths."""
_FEWEST_CANDIDATES_A_MEMBER = 2


class JudgeTeam(DeviceRunner):
    """A device's runner, with partners who each judge a share of its sealed implementations.

    The members do their untimed work side by side. Then they take turns, so whoever times has the device alone.
    """

    def __init__(self, platform: str, device_id: str, *, spawn: bool = False) -> None:
        super().__init__(platform, device_id, spawn=spawn)
        self._new_partner = functools.partial(DeviceRunner, platform, device_id, spawn=spawn)
        self._partners: list[DeviceRunner] = []
        self._run: tuple[Sequence[Job], Path | None] = (), None
        self._member_of: dict[Hashable, DeviceRunner] = {}
        """By `_implementation`."""
        self._to_retry: dict[DeviceRunner, dict[Hashable, Job]] = {}
        """The jobs that each member has yet to run, until it has had a second head start on them."""
        self._beaten_floors: set[Hashable] = set()
        """The `group_key` of each case whose baseline took less than its work allows."""
        self._working = 1
        """How many members have a share of the batch."""
        self._memory = DeviceShare(0)
        self.make_room = functools.partial(self._make_room_for, self)

    def begin(self, jobs: Sequence[Job], folder: Path | None) -> None:
        super().begin(jobs, folder)
        self._run, self._member_of, self._to_retry, self._beaten_floors = (jobs, folder), {}, {}, set()
        if not any(job.settings.sealed for job in jobs):
            self.dismiss_partners()
        for partner in self._partners:
            partner.begin(jobs, folder)

    def precompile(self, jobs: Sequence[Job], share: DeviceShare | None = None, members: int = 1) -> None:
        sealed = [job for job in jobs if job.settings.sealed and not job.unsupported]
        self._share_out(sealed)
        shares = grouped(sealed, self._member)
        self._working = len(shares)
        self._to_retry = {member: {job_key(job): job for job in own} for member, own in shares.items()}
        self._memory = DeviceShare(room_for_large_calls(self._device) if len(shares) > 1 else 0)

        def head_start(member: DeviceRunner) -> None:
            try:
                self._head_start(member, shares[member])
            except OpbenchError:  # A device may admit no further process.
                if member is self:
                    raise
                member.close()
                self._member_of |= dict.fromkeys(map(_implementation, shares[member]), self)

        _side_by_side(head_start, list(shares))

    def run(self, jobs: Sequence[Job]) -> list[Result]:
        for member in [member for member in self._to_retry if member.was_killed]:
            self._head_start(member, list(self._to_retry.pop(member).values()))
        rows: dict[int, Result] = {}
        baselines_first = sorted(range(len(jobs)), key=lambda index: not jobs[index].trusted)
        shares = grouped(baselines_first, lambda index: self._member(jobs[index]))
        for member, places in shares.items():
            floor_binds = group_key(jobs[0]) not in self._beaten_floors
            own = [jobs[index] if floor_binds else evolve(jobs[index], floor_binds=False) for index in sorted(places)]
            for job in own:
                self._to_retry.get(member, {}).pop(job_key(job), None)
            rows |= zip(sorted(places), DeviceRunner.run(member, own), strict=True)
            if any(jobs[index].trusted and rows[index].floor_us == 0 for index in places):
                self._beaten_floors.add(group_key(jobs[0]))
        return [rows[index] for index in range(len(jobs))]

    def renew(self) -> None:
        for member in (self, *self._partners):
            DeviceRunner.renew(member)

    def release(self) -> None:
        _side_by_side(DeviceRunner.release, [self, *self._partners])

    def stop(self) -> None:
        for member in (self, *self._partners):
            DeviceRunner.stop(member)

    def dismiss_partners(self) -> None:
        """Ends their workers."""
        for partner in self._partners:
            partner.close()

    @functools.cached_property
    def _device(self) -> Device:
        return self.environment().device

    def _head_start(self, member: DeviceRunner, jobs: Sequence[Job]) -> None:
        with self._memory.present(member):
            DeviceRunner.precompile(member, jobs, self._memory, self._working)

    def _share_out(self, sealed: Sequence[Job]) -> None:
        """An implementation stays with its member, who has its process and knows its hazards' outcomes."""
        new = [job for job in sealed if _implementation(job) not in self._member_of]
        loads = dict.fromkeys(self._members(new), (0, 0))
        for own in sorted(grouped(new, _implementation).values(), key=lambda own: (own[0].trusted, -len(own))):
            self._member_of[_implementation(own[0])] = member = min(loads, key=loads.__getitem__)
            shares, jobs = loads[member]
            loads[member] = shares + 1, jobs + len(own)  # Shares come first, since each member has the same room.

    def _member(self, job: Job) -> DeviceRunner:
        return self._member_of.get(_implementation(job), self) if job.settings.sealed else self

    def _members(self, sealed: Sequence[Job]) -> list[DeviceRunner]:
        """As many as these jobs keep busy, and as the cores and the device's memory allow."""
        candidates = len({_implementation(job) for job in sealed if not job.trusted})
        size = min(_MOST_MEMBERS, candidates // _FEWEST_CANDIDATES_A_MEMBER, usable_cores() // _CORES_A_MEMBER)
        if size > 1:
            size = min(size, (self._device.memory_bytes or 0) // _BYTES_A_MEMBER)
        while len(self._partners) < size - 1:
            self._partners.append(partner := self._new_partner())
            partner.make_room = functools.partial(self._make_room_for, partner)
            partner.begin(*self._run)
            if self._stopped:
                partner.stop()
        return [self, *self._partners][: max(size, 1)]

    def _make_room_for(self, asking: DeviceRunner) -> bool:
        others = [member for member in (self, *self._partners) if member is not asking and member.is_started]
        for member in others:
            with contextlib.suppress(OpbenchError):
                member.ask("make_room")
        return bool(others)


def _implementation(job: Job) -> Hashable:
    """An op's baselines count as one, since they must run before all others of their case."""
    return job.op, None if job.trusted else backend_key(job)


def _side_by_side(function: Callable[[DeviceRunner], None], members: Sequence[DeviceRunner]) -> None:
    """In daemon threads, unlike a pool's, so that an exit need not wait for a batch."""
    errors: list[BaseException] = []

    def call(member: DeviceRunner) -> None:
        try:
            function(member)
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=call, args=(member,), daemon=True) for member in members]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
