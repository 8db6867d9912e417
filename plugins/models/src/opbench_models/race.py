"""Races the backends on a step's cases and layouts, and verifies those that are worth trying in the model."""

import tempfile
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from attrs import define, field, frozen
from torch import nn

import opbench
from opbench import Capture, Job, Result
from opbench.sdk import HAZARDS, Account, Region, Swap, job_key, keeping_helpers, registry
from opbench_models.choices import Kernel
from opbench_models.finder import Sighting
from opbench_models.proof import LEAST_GAIN
from opbench_models.sites import Site

_TORCH = "torch"
_MOST_GROUPS = 16
_FINALISTS = 2
_LEAST_SHARE = 0.02
"""Of the device's time, for a call that is one kernel of torch's already: a rival seldom saves a third of that."""
_SETTINGS = {"cache": "warm", "timeout": 90}
_SMALLER = 16
_LONGEST_CALL_US = 8000
_GUARDED_KINDS = ("layout", "address", "size", "stream")


@define(eq=False)
class Group:
    """The calls of a step that share a pattern, a case, a layout and a pass."""

    first: Region
    sites: dict[str, Site] = field(factory=dict)
    time_us: float = 0
    calls: int = 0

    @property
    def sighting(self) -> Sighting:
        sighting: Sighting = self.first.site
        return sighting


@frozen(kw_only=True)
class Racing:
    """Where and among whom races are run. The fields are `optimize`'s arguments."""

    account: Account
    backends: tuple[str, ...]
    plugin: Any
    folder: Path | None

    def run(self, jobs: Sequence[Job]) -> dict[Hashable, Result]:
        """The row of each job, by its `job_key`."""
        rows = opbench.execute(jobs, self.folder, resume=bool(self.folder and any(self.folder.glob("*.jsonl"))))
        return {job_key(row): row for row in rows}

    def plan(
        self, group: Group, backends: Iterable[str], sizes: dict[str, int] | None = None, **keys: Any
    ) -> list[Job]:
        """The jobs of a group in its own layout, or at other `sizes` in the op's."""
        case, strides = group.first.case, None if sizes else group.first.strides
        keys = {
            f"bench.{name}": value
            for name, value in (_SETTINGS | keys | {"strides": strides}).items()
            if value not in (None, "")
        }
        return opbench.plan(
            {case.op: case.case | (sizes or {}) | keys},
            backend=[*backends],
            mode="fwd_bwd" if group.sighting.differentiated else "fwd",
            device=self.account.device,
            plugin=self.plugin,
        )


class Raced(NamedTuple):
    """Each group's verified kernels, the most promising first; those of them that beat torch; and the wrong ones."""

    rivals: list[list[Kernel]]
    winners: list[Kernel]
    wrong: list[Swap]


def groups_of(model: nn.Module, captured: Capture, account: Account) -> list[Group]:
    """The groups that are worth a race, the longest first. A step may call other models too, which stay as they are."""
    modules = dict(model.named_modules())
    groups: dict[Hashable, Group] = {}
    for region in captured.regions:
        if isinstance(seen := region.site, Sighting) and modules.get(seen.site.module) is seen.module:
            key = (seen.site.pattern, region.case, region.strides, seen.training, seen.autocast, seen.differentiated)
            group = groups.setdefault(key, Group(region))
            group.sites[seen.site.module] = seen.site
            group.time_us, group.calls = group.time_us + region.time_us, group.calls + 1
    least = _LEAST_SHARE * account.busy_us
    worthwhile = (group for group in groups.values() if group.time_us >= least or not group.sighting.is_torchs_own)
    return sorted(worthwhile, key=lambda group: -group.time_us)[:_MOST_GROUPS]


def race(groups: Sequence[Group], racing: Racing) -> Raced:
    """Races each group's backends. Hazards take the longest, so only those get them that could be chosen."""
    with tempfile.TemporaryDirectory(prefix="opbench-") as scratch, keeping_helpers():
        return _race(groups, racing, racing.folder or Path(scratch))


def _race(groups: Sequence[Group], racing: Racing, files: Path) -> Raced:
    named = [_TORCH, *racing.backends] if racing.backends else []
    planned = {group: racing.plan(group, named, hazards=False) for group in groups}
    planned = {group: jobs for group, jobs in planned.items() if _entrants(group, jobs, racing)}
    rows = racing.run([job for jobs in planned.values() for job in jobs if not job.unsupported])
    left_out, checks = [], defaultdict[Group, list[tuple[Job, bool, list[Job]]]](list)
    for group, jobs in planned.items():
        entrants = [(job, rows[job_key(job)]) for job in _entrants(group, jobs, racing)]
        left_out += [_swap(group, job, row.reason) for job, row in entrants if row.failed]
        baseline = next((rows.get(job_key(job)) for job in jobs if job.backend == _TORCH), None)
        for job, has_won in _finalists(group, entrants, baseline, racing.account):
            checks[group].append((job, has_won, _checks(group, job, racing, files)))
    baselines = {group: racing.plan(group, [_TORCH], check_only=True)[0] for group in checks}
    rows = racing.run([*baselines.values(), *(each for own in checks.values() for *_, jobs in own for each in jobs)])
    verified, winners = list[list[Kernel]](), list[Kernel]()
    for group, finalists in checks.items():
        verified.append([])
        for job, has_won, jobs in finalists:
            checked, usual = [rows[job_key(each)] for each in jobs], rows[job_key(baselines[group])].limits
            limits = {name: why for name, why in checked[0].limits.items() if name not in usual}
            if reason := _objection(checked, limits):
                left_out.append(_swap(group, job, reason))
            else:
                verified[-1].append(kernel := _kernel(group, job, checked, tuple(limits)))
                winners += [kernel] if has_won else []
    return Raced([kernels for kernels in verified if kernels], winners, left_out)


def _entrants(group: Group, jobs: Sequence[Job], racing: Racing) -> list[Job]:
    """The jobs whose backend could replace the model's code. One that needs resetting between calls cannot."""
    may_be_torch = not group.sighting.is_torchs_own and (not racing.backends or _TORCH in racing.backends)
    return [
        job
        for job in jobs
        if not job.unsupported
        and (may_be_torch or job.backend != _TORCH)
        and not registry(job.sources).implementation(job.op, job.backend, job.candidate).reset
    ]


def _finalists(
    group: Group, entrants: Sequence[tuple[Job, Result]], baseline: Result | None, account: Account
) -> list[tuple[Job, bool]]:
    """The quickest, each with whether it beat torch."""

    def cost(row: Result) -> float:
        launching = row.timing.eager_us if row.timing and account.host_bound else None
        return max(row.time_us or float("inf"), launching or 0)

    to_beat = cost(baseline) - LEAST_GAIN * account.busy_us / group.calls if baseline else float("inf")
    ranked = sorted((pair for pair in entrants if pair[1].correct and pair[1].time_us), key=lambda pair: cost(pair[1]))
    # Code that is written out is itself the baseline, and only the clock knows what its many launches cost.
    kept = [(job, cost(row)) for job, row in ranked if cost(row) < to_beat or not group.sighting.is_torchs_own]
    return [(job, own < to_beat < float("inf")) for job, own in kept[:_FINALISTS]]


def _checks(group: Group, job: Job, racing: Racing, files: Path) -> list[Job]:
    """The case with hazards; then the smallest sizes, odd ones, and the largest; then any padding on the left."""
    pattern, case = group.sighting.site.pattern, job.case
    larger = 2 if group.time_us / group.calls * 4 ** len(pattern.sizes) > _LONGEST_CALL_US else 4
    smallest = {name: max(case[name] // _SMALLER, 1) for name in pattern.sizes}
    others = [
        smallest | ({pattern.batch: 1} if pattern.batch else {}),
        {name: case[name] * 2 // 3 | 1 for name in pattern.sizes},
        {name: case[name] * larger for name in pattern.sizes},
    ]
    jobs = racing.plan(group, [job.backend], check_only=True)
    for sizes in others:
        jobs += racing.plan(group, [job.backend], sizes, check_only=True, hazards=False)
    if case.get("mask") == "explicit":
        jobs += racing.plan(group, [job.backend], check_only=True, hazards=False, inputs=_left_padding(case, files))
    return [each for each in jobs if each.candidate == job.candidate]


def _left_padding(case: dict[str, Any], folder: Path) -> str:
    """A file with a mask that the op never draws: some rows see no key, and others only late ones."""
    batch, rows, keys = case["batch_size"], case["q_len"], case["kv_len"]
    padding = torch.arange(batch, 0, -1, device="cpu") * 3 * keys // (4 * batch)
    causal = torch.ones(rows, keys, dtype=torch.bool, device="cpu").tril(keys - rows)
    path = folder / f"left-padding-{batch}x{rows}x{keys}.pt"
    if not path.exists():
        torch.save({"attn_mask": causal & (torch.arange(keys, device="cpu") >= padding[:, None, None, None])}, path)
    return str(path)


def _objection(checked: Sequence[Result], limits: dict[str, str]) -> str | None:
    """Why a backend may not go into a model. To refuse another size, or to lack the memory for it, is no reason."""
    wrong = [row for row in checked[1:4] if row.failed and row.status not in ("oom", "timeout", "error")]
    if failed := next((row for row in [checked[0], *wrong, *checked[4:]] if not row.correct), None):
        return "with padding on the left, " * bool(failed.settings.inputs) + (
            failed.reason or "it could not be checked"
        )
    for name, why in limits.items():
        if name == "gradient_layout" or name not in HAZARDS or HAZARDS[name].kind not in _GUARDED_KINDS:
            return f"no guard can keep calls clear of its limit {name}: {why}"
    return None


def _kernel(group: Group, job: Job, checked: Sequence[Result], limits: tuple[str, ...]) -> Kernel:
    pattern, (own, _, odd, *_) = group.sighting.site.pattern, checked
    is_choosy = not odd.correct or any(HAZARDS[name].kind == "size" and name != "empty" for name in limits)
    values = {
        name: [row.case[name] for row in checked if row.correct]
        for name in (() if is_choosy else filter(None, (*pattern.sizes, pattern.batch)))
    }
    return Kernel(
        job=job,
        code=own.code,
        sites=tuple(group.sites.values()),
        training=group.sighting.training,
        autocast=group.sighting.autocast,
        sizes={name: (min(sizes), max(sizes)) for name, sizes in values.items()},
        limits=limits,
    )


def _swap(group: Group, job: Job, reason: str | None) -> Swap:
    return Swap(op=job.op, backend=job.backend, case=job.case, mode=job.mode, modules=(*group.sites,), reason=reason)
