"""A unit of work as plain data, so that it can cross to another process or machine."""

from collections.abc import Iterable
from typing import Any

from attrs import field, frozen

from opbench.model.result import Result, timestamp
from opbench.model.settings import Mode, Settings


def _texts(paths: Iterable[object]) -> tuple[str, ...]:
    return tuple(map(str, paths))


@frozen
class Source:
    """Ops or implementations that are not installed: the named loader makes them in a worker."""

    loader: str
    args: dict[str, Any] = field(factory=dict)
    """Plain JSON values."""
    files: tuple[str, ...] = field(default=(), converter=_texts)
    """Absolute paths. Loaders read files through these alone, since executors may move them."""


@frozen(kw_only=True)
class Job:
    """One backend on one case, in one mode, on one model of device."""

    op: str
    case: dict[str, Any]
    mode: Mode
    backend: str
    device: str
    """The model's name, as in results."""
    device_ids: tuple[str, ...]
    """The devices of that model that may take the job, such as `cuda:0`."""
    platform: str
    settings: Settings
    spawn: bool = False
    """True if the device needs workers that start afresh, not forked ones."""
    candidate: str | None = None
    label: str | None = None
    baseline: str = "torch"
    axis: str | None = None
    sources: tuple[Source, ...] = ()
    flags: tuple[str, ...] = ()
    unsupported: str | None = None
    """Why the job cannot run, where planning already knows."""

    def result(self, **outcome: Any) -> Result:
        """This job's row, given its `status` and any other fields of `Result`."""
        outcome["flags"] = tuple(dict.fromkeys((*self.flags, *outcome.get("flags", ()))))
        outcome.setdefault("resolved_backend", self.backend)
        return Result(
            op=self.op,
            case=self.case,
            mode=self.mode,
            backend=self.backend,
            device=self.device,
            platform=self.platform,
            candidate=self.candidate,
            label=self.label,
            baseline=self.baseline,
            axis=self.axis,
            time=timestamp(),
            settings=self.settings,
            **outcome,
        )


def is_trusted(job: Job) -> bool:
    """A baseline, which a sealed run holds no rule against."""
    return job.candidate is None and job.backend in (job.baseline, "torch", "torch-compile")
