"""A unit of work as plain data, so that it can cross to another process or machine."""

from typing import Any

from attrs import Factory, evolve, field, fields_dict, frozen

from opbench.model.hazards import HazardOutcome
from opbench.model.result import Result, Status, timestamp
from opbench.model.settings import Mode, Settings
from opbench.model.source import Source


def _is_baseline(job: "Job") -> bool:
    return job.candidate is None and job.backend in (job.baseline, "torch", "torch-compile")


def _check_trust(job: "Job", _: object, trusted: bool) -> None:
    """`evolve` would otherwise hand a baseline's trust to a candidate that is made from its job."""
    if trusted and job.candidate is not None:
        raise ValueError(f"the candidate {job.candidate} cannot be trusted; give its job trusted=False")


HELD_OUT = "held-out"
"""The `label` of the cases that code meets only after its op's others, so that no row of those can tell of them."""


@frozen
class Fault:
    """How a worker was lost, and in which of a hazard's trials."""

    status: Status
    reason: str
    trial: str = ""


@frozen(kw_only=True)
class Claim:
    """What a worker needs of a device that it shares: bytes of its memory, and whether all others must be idle."""

    memory: int = 0
    alone: bool = False


@frozen(kw_only=True)
class Job:
    """One backend on one case, in one mode, on one model of device. `plan` makes jobs, and each gets one row.

    Args:
        op: The name of the op.
        case: Its parameters, with the dtype.
        mode: `fwd`, `bwd` or `fwd_bwd`.
        backend: The name of the backend.
        device: The model's name, as in results.
        device_ids: The ids of the devices of that model that may take the job.
        platform: The name of the device's platform.
        settings: How it is checked and timed.
        spawn: True if the device needs workers that start afresh, not forked ones.
        candidate: Tells apart implementations under one backend name.
        config: Keyword arguments for the backend's callable, such as a block size. Jobs that differ in it run as
            rivals.
        label: The user's name for this variant.
        baseline: The backend that its speedup is over.
        axis: The parameter that charts follow.
        calls_by_suite: The setting `calls` as each suite file gave it, since several models may share a case.
        sources: The code that it needs and that is not installed.
        packages: The installed packages that supply its op and its backend, by the names that import them.
        flags: Flags that its row starts with.
        unsupported: Why the job cannot run, where planning already knows.
        trusted: True for code that a sealed run holds no rule against: by default, the baseline and torch.
        floor_binds: False once a baseline has beaten the least time that the case's work allows, which shows that time
            wrong.
        screening: True for a tuner's early rounds, in which a backend that is not sealed is checked only on the
            inputs that are timed.
        is_yardstick: True for a baseline that runs only for its rivals' sake. It is spared hazards that it cannot fail.
        hazard_faults: The hazards that killed earlier workers of this run: by the backend's fault, or with `None` by
            the op's own code.
        hazard_outcomes: What the hazards have shown of its backend so far in this run.
    """

    op: str
    case: dict[str, Any]
    mode: Mode
    backend: str
    device: str
    device_ids: tuple[str, ...]
    platform: str
    settings: Settings
    spawn: bool = False
    candidate: str | None = None
    config: dict[str, Any] = field(factory=dict)
    label: str | None = None
    baseline: str = "torch"
    axis: str | None = None
    calls_by_suite: dict[str, int] = field(factory=dict)
    sources: tuple[Source, ...] = ()
    packages: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    unsupported: str | None = None
    trusted: bool = field(default=Factory(_is_baseline, takes_self=True), validator=_check_trust)
    floor_binds: bool = True
    screening: bool = False
    is_yardstick: bool = False
    hazard_faults: dict[str, Fault | None] = field(factory=dict)
    hazard_outcomes: dict[str, HazardOutcome] = field(factory=dict)

    def result(self, **outcome: Any) -> Result:
        """This job's row.

        Args:
            **outcome: The `status`, and any other fields of `Result`.
        """
        outcome["flags"] = tuple(dict.fromkeys((*self.flags, *outcome.get("flags", ()))))
        outcome.setdefault("resolved_backend", self.backend)
        shared = {name: getattr(self, name) for name in _SHARED_WITH_RESULT}
        return Result(**shared, time=timestamp(), **outcome)

    def with_calls_of(self, earlier: "Job | None") -> "Job":
        """This job in place of an equal one, whose suites still count on it.

        Args:
            earlier: The job that it replaces, if any.
        """
        if not (earlier and earlier.calls_by_suite):
            return self
        return evolve(self, calls_by_suite=earlier.calls_by_suite | self.calls_by_suite)

    def unsupported_result(self) -> Result:
        """The row of a job that planning found cannot run."""
        return self.result(status="unsupported", reason=self.unsupported)


_SHARED_WITH_RESULT = (fields_dict(Job).keys() & fields_dict(Result).keys()) - {"flags"}


@frozen(kw_only=True)
class Probe:
    """An outside tool, such as a profiler, that watches one call of a job by starting the process that makes it."""

    command: tuple[str, ...]
    """The tool and its options. The command line of the process is added to it."""
    log: str
    """The file that gets all that the tool and the process print."""
    variables: dict[str, str] = field(factory=dict)
    """Added to the process's environment."""
    warm_up: bool = False
    """True to make a call before the one that is watched, so that compiling and tuning stay out of it."""
