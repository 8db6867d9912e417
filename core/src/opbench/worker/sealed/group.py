"""Runs the sealed jobs of one case and mode, each in a cell of its own, so that none can slow or harm another."""

import functools
import os
import site
import sys
import tempfile
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from attrs import evolve

from opbench.errors import Rejected, Unsupported
from opbench.model.codec import to_json
from opbench.model.job import Job
from opbench.model.op import Implementation
from opbench.model.result import Timing
from opbench.worker.entrant import Entrant
from opbench.worker.group import Group
from opbench.worker.problem import Problem
from opbench.worker.registry import PLUGIN_LOADER, Supplied, registry
from opbench.worker.sealed import clock
from opbench.worker.sealed.cell import JUDGE, Cell
from opbench.worker.sealed.cells import Cells
from opbench.worker.sealed.hearing import Court, Hearing
from opbench.worker.sealed.messages import Ended, Order
from opbench.worker.sealed.problems import Problems

_MOST_TOGETHER = 8

_cells = functools.cache(Cells)


class SealedGroup(Group):
    """No job is ever announced to the parent: the judge keeps each cell's deadline itself, and outlives it."""

    _idle_answers: set[str] | None = None
    _floor_holds = True

    def run(self) -> None:
        self._cells = _cells(self._platform)
        owners = [owner for each in self._running if (owner := _owner(each.job))]
        self._cells.expect(self._op.name, owners, timed=not self._settings.check_only)
        self._problems = Problems(self._op, self._case, self._settings, self._platform, self._build_torch)
        self._firsts: dict[Entrant, Problem] = {}
        rivals = [each for each in self._running if not _is_trusted(each.job)]
        for entrant in [each for each in self._running if each not in rivals]:
            self._settle(entrant)
        for entrant in self._settle_together(rivals):
            self._settle(entrant)

    def _settle_together(self, entrants: list[Entrant]) -> list[Entrant]:
        """Where nothing is timed, the cells may work at once. Gives the jobs that must run alone."""
        width = min(_MOST_TOGETHER, len(entrants), (os.cpu_count() or 1) // 2)
        if width < 2 or not (self._settings.check_only and self._platform.asynchronous):
            return entrants
        with ThreadPoolExecutor(width, initializer=self._enter_device) as pool:
            settled = list(pool.map(functools.partial(self._settle, alone=False), entrants))
        return [entrant for entrant, done in zip(entrants, settled, strict=True) if not done]

    def _enter_device(self) -> None:
        """The current device, and its context, are each thread's own."""
        module = self._platform.module
        if hasattr(module, "set_device"):
            module.set_device(self._platform.torch_device)
        module.synchronize()

    def _settle(self, entrant: Entrant, *, alone: bool = True) -> bool:
        """Reports the job's row, unless another job may have taken its memory."""
        with JUDGE:
            fields: dict[str, Any] = {}
            with self._own_turn(entrant):
                try:
                    fields = self._hear(entrant)
                except Ended as ended:
                    entrant.end(**ended.fields)
            row = entrant.result(self._firsts.pop(entrant, None), work=self._work, **fields)
            if row.status == "oom" and not alone:
                entrant.outcome = None
                return False
            self._report(entrant.index, row)
            return True

    def _hear(self, entrant: Entrant) -> dict[str, Any]:
        job = entrant.job
        supplied = registry(job.sources).supplied_implementations[self._op.name][job.backend, job.candidate]
        entrant.implementation = supplied.item
        self._refuse_unsealable(supplied.item, trusted=_is_trusted(job))
        if lost := self._cells.lost.get(_owner(job)):
            raise Ended(lost["status"], f"not run, after an earlier case: {lost['reason']}", flags=("not_run",))
        self._firsts[entrant] = first = self._problems.fresh()
        self._work = self._op.work(first.case, first.inputs) if self._op.work else None
        scratch = tempfile.TemporaryDirectory(prefix="opbench-", ignore_cleanup_errors=True)
        try:
            with scratch, self._cells.lend(_owner(job)) as cell:
                return self._proceed(entrant, cell, self._order(job, supplied, scratch.name), first)
        except Ended as ended:
            if job.candidate and ended.fields["status"] in ("crash", "timeout"):
                self._cells.lost[_owner(job)] = ended.fields
            raise

    def _proceed(self, entrant: Entrant, cell: Cell, order: Order, first: Problem) -> dict[str, Any]:
        court = Court(
            op=self._op,
            platform=self._platform,
            problems=self._problems,
            work=self._work,
            folder=self._folder,
            keep_alive=lambda: self._announce(None),
        )
        trusted = _is_trusted(entrant.job)
        hearing = Hearing(court, entrant, entrant.implementation, cell, trusted=trusted)
        # An op that only moves data may rightly give zeros or its input.
        computes = self._op.checkable and self._job.mode == "fwd" and (self._work is None or self._work.flops != 0)
        hearing.check(order, first, try_idle_answers=computes and self._idle_answers is None)
        if hearing.idle_answers is not None:
            self._idle_answers = hearing.idle_answers
        timing, flags = None, self._why_untimed(entrant)
        extra: dict[str, Any] = {}
        if not flags:
            self._cells.await_quiet()
            series, timing = hearing.sample()
            extra["wall_us"] = series.wall_us()
            flags = () if timing else ("no_device_work",)
            extra["floor_us"] = self._hold_to_floor(entrant.job, timing)
            if not trusted:
                self._audit(series, hearing, order)
        if self._settings.allow_torch or not self._settings.check_only:
            hearing.check_again()
        if self._idle_answers:
            flags, extra["passed_by"] = (*flags, "bad_case"), sorted(self._idle_answers)
        return {"timing": timing, "extra": extra, "flags": flags + (() if self._op.checkable else ("unchecked",))}

    def _audit(self, series: clock.SealedSeries, hearing: Hearing, order: Order) -> None:
        packed, result_bytes = hearing.last
        with self._cells.lend(None) as house:

            def ask(step: Any, *arguments: Any, **keywords: Any) -> Any:
                self._announce(None)
                try:
                    return step(*arguments, **keywords)
                except Ended as ended:
                    house.close()
                    raise RuntimeError(f"an idle round failed: {ended}") from None

            ask(house.begin, evolve(order, backend=None, source=None))
            for manner in list(series.laps):
                idle = functools.partial(ask, house.call, packed, manner, idle_bytes=result_bytes)
                series.audit(manner, lambda idle=idle: idle().outside_us)  # type: ignore[misc]

    def _hold_to_floor(self, job: Job, timing: Timing | None) -> float:
        """Rejects a time far under the floor, and gives the floor."""
        work, source = self._work, registry(job.sources).supplied_ops[self._op.name].source
        if work and source and source.loader != PLUGIN_LOADER:
            work = evolve(work, flops=None)  # Counted by running a reference, whose algebra may be wasteful.
        least_us = clock.least_possible_us(job.result(status="ok", work=work), self._platform)
        took_us = timing.median_us or 0 if timing else 0
        if _is_trusted(job) and took_us < least_us:
            self._floor_holds = False  # The counts or the peaks are wrong.
        if self._floor_holds and clock.is_impossible(took_us, least_us, self._platform):
            raise Rejected(f"the call reported {took_us:.3g} µs for work that cannot take under {least_us:.3g} µs here")
        return round(least_us, 3) if self._floor_holds else 0

    def _refuse_unsealable(self, implementation: Implementation, *, trusted: bool) -> None:
        copied = self._settings.scope == "host_e2e_with_h2d_d2h" and self._platform.asynchronous
        obstacles = {
            "need Linux": sys.platform != "linux",
            "allow no untimed `prepare`, which this backend has": implementation.prepare and not trusted,
            "need new values for each call, which a file of `inputs` cannot give": self._settings.inputs,
            "pause between calls, so they cannot `sustain`": self._settings.sustain,
            "have no scope with copies to and from the host": copied,
        }
        for obstacle, present in obstacles.items():
            if present:
                raise Unsupported(f"sealed jobs {obstacle}")

    def _order(self, job: Job, supplied: Supplied, scratch: str) -> Order:
        files = [file for source in job.sources for file in source.files]
        files += [str(each) for each in self._folder.glob("*") if each.is_file()] if self._folder else []
        return Order(
            op=self._op.name,
            backend=job.backend,
            candidate=job.candidate,
            source=supplied.source,
            baseline_sources=job.sources if _is_trusted(job) else None,
            params={**self._op.params, **job.case},
            mode=job.mode,
            settings=evolve(job.settings, seed=None),
            differentiable=self._op.differentiable,
            mutates=self._op.mutates,
            outputs=self._op.outputs,
            scratch=scratch,
            protected=() if _is_trusted(job) else (*files, *site.getsitepackages()),
        )


def _is_trusted(job: Job) -> bool:
    return job.candidate is None and job.backend in (job.baseline, "torch", "torch-compile")


def _owner(job: Job) -> Hashable | None:
    return None if _is_trusted(job) else (job.backend, job.candidate, to_json(job.sources))
