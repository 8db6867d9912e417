"""Repeats groups in fresh workers, so that intervals cover what differs from process to process."""

from collections.abc import Iterable, Iterator, Sequence

from attrs import evolve

from opbench.engine.device_runner import DeviceRunner
from opbench.model.job import Job
from opbench.model.result import Result
from opbench.stats.summary import is_noisy, with_samples


def run_rounds(runner: DeviceRunner, groups: Sequence[Sequence[Job]]) -> Iterator[list[Result]]:
    """The rows of each group, once its last round ends. The groups share each round's worker."""
    count = groups[0][0].settings.rounds
    history: list[list[list[Result]]] = [[[] for _ in group] for group in groups]
    for number in range(1, count + 1):
        if count > 1:
            runner.renew()
        going = [
            {index: group[index] for index, earlier in enumerate(rounds) if not earlier or earlier[-1].timing}
            for group, rounds in zip(groups, history, strict=True)
        ]
        runner.precompile([job if number == 1 else _without_hazards(job) for jobs in going for job in jobs.values()])
        for jobs, rounds in zip(going, history, strict=True):
            for index, row in zip(jobs, _run_round(runner, list(jobs.values()), number), strict=True):
                rounds[index].append(row)
            if number == count:
                yield [merge_rounds(rows) for rows in rounds]


def _run_round(runner: DeviceRunner, jobs: Sequence[Job], number: int) -> list[Result]:
    """The first round's hazards speak for the later ones."""
    if not jobs:
        return []
    if number == 1:
        return runner.run(jobs)
    rows = runner.run([*map(_without_hazards, jobs)])
    return [
        evolve(row, settings=job.settings, flags=tuple(flag for flag in row.flags if flag != "no_hazards"))
        for job, row in zip(jobs, rows, strict=True)
    ]


def _without_hazards(job: Job) -> Job:
    return evolve(job, settings=evolve(job.settings, hazards=False))


def merge_rounds(rounds: Sequence[Result]) -> Result:
    """One job's row from those of its rounds. A failure in any round is the job's."""
    first, last = rounds[0], rounds[-1]
    timings = [row.timing for row in rounds if row.timing]
    if len(rounds) == 1 or last.timing is None:
        return last
    throttle = [timing.throttle for timing in timings if timing.throttle is not None]
    timing = evolve(
        with_samples(timings[0], [timing.samples_us for timing in timings]),
        clock_end_mhz=timings[-1].clock_end_mhz,
        throttle=tuple(sorted({reason for reasons in throttle for reason in reasons})) if throttle else None,
    )
    noisy = is_noisy(timing)
    return evolve(
        first,
        time=last.time,
        flags=_merged_flags((row.flags for row in rounds), noisy=noisy),
        timing=evolve(timing, flags=_merged_flags((taken.flags for taken in timings), noisy=noisy)),
    )


def _merged_flags(rounds: Iterable[tuple[str, ...]], *, noisy: bool) -> tuple[str, ...]:
    """Those of any round, but `noisy` is the merged interval's: steady rounds may disagree with each other."""
    others = dict.fromkeys(flag for flags in rounds for flag in flags if flag != "noisy")
    return ("noisy", *others) if noisy else tuple(others)
