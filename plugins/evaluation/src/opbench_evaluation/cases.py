"""The cases that candidates are graded on, as their baselines' jobs, and the candidates' own jobs on them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from attrs import evolve

import opbench
from opbench import BadInput, Device, Job, OpInfo, Source, sdk
from opbench_evaluation.code_files import read_code
from opbench_evaluation.records import BACKEND, HELD_OUT, Candidate, Protocol
from opbench_evaluation.signatures import overload_of
from opbench_evaluation.tasks import TaskSet
from opbench_kernel_files.definitions import sources as definitions
from opbench_kernel_files.sources import kernelbench_candidate

_HELD_OUT_PRESET = "odd"
_DEVICE_BUDGET = 0.03
"""Seconds of sampling. A device's own times scatter little, and each sample costs a reference."""
_HANG_SECONDS = {False: 5, True: 10}
"""By whether the device is a CPU, where an interpreter may be at work."""
_NO_BF16 = (
    "Triton's interpreter has no bf16, and no score rests on opbench's emulation of it; "
    "grade it on a GPU, or in another dtype with --set dtype=fp32"
)
_LEAST_SIZE = 8
"""A smaller whole number is more likely a dimension's index or a stride than a size."""

Cases = dict[str, list[Job]]
Plan = Callable[[dict[str, dict[str, Any]]], list[Job]]


def plan_cases(task_set: TaskSet, ops: Sequence[OpInfo], protocol: Protocol, device: Sequence[str | Device]) -> Cases:
    """The baselines' jobs for each op: the shown cases, which are timed, then the held-out ones, which are not."""
    rules = {"bench.sealed": True, "bench.allow_torch": protocol.allow_torch}
    for key in protocol.keys:
        if sdk.setting_name(key) in map(sdk.setting_name, rules):
            raise BadInput(f"{key} cannot be set: candidates always run sealed, and --allow-torch is a flag")

    def plan(templates: dict[str, dict[str, Any]], keys: dict[str, Any]) -> Iterator[Job]:
        entries = {
            name: {**template, "backend": _baselines(task_set.catalogue.op(name))}
            for name, template in templates.items()
        }
        sources = [source for source in task_set.sources if source.loader == "plugin"]
        sources += [op.source for op in ops if op.name in templates and op.source and op.source not in sources]
        jobs = opbench.plan(entries, keys=keys | rules, device=device, sources=sources) if entries else []
        return (evolve(job, is_yardstick=True) for job in jobs if job.backend == job.baseline)

    cases: Cases = defaultdict(list)
    for job in plan({op.name: {"preset": protocol.presets} for op in ops}, protocol.keys):
        quick = job.settings.budget is None and job.platform != "cpu"
        cases[job.op].append(evolve(job, settings=evolve(job.settings, budget=_DEVICE_BUDGET)) if quick else job)
    if len(models := {job.device for jobs in cases.values() for job in jobs}) > 1:
        raise BadInput(f"an evaluation is of one model of device, not {' and '.join(sorted(models))}")
    lacking = {op.name: {"preset": "smoke"} for op in ops if _lacking_overloads(op, cases[op.name])}
    for job in list(plan(lacking, {})) if not protocol.keys.get("overload") else ():
        op = task_set.catalogue.op(job.op)
        if cases[job.op] and job.case.get("overload") in _lacking_overloads(op, cases[job.op]):
            cases[job.op].append(_checked_like(job, cases[job.op][0]))
    if protocol.held_out:
        _add_held_out(cases, ops, protocol, lambda templates: list(plan(templates, {})))
    return cases


def candidate_jobs(task_set: TaskSet, root: Path, candidate: Candidate, cases: Sequence[Job]) -> list[Job]:
    """A candidate's jobs: one for each of its op's cases whose overload it defines."""
    op = task_set.catalogue.op(candidate.op)
    graded = [
        job for job in cases if not candidate.overloads or overload_of(op.signatures, job.case) in candidate.overloads
    ]
    if not graded:
        return []
    path, on_cpu = (root / candidate.file).resolve(), graded[0].platform == "cpu"
    interpreted = on_cpu and _has_triton_kernels(path)
    own = _source(task_set, op, path, candidate, interpreted=interpreted)
    has_baseline = any(backend.name == graded[0].backend for backend in op.backends)
    jobs = [
        evolve(
            job,
            backend=BACKEND,
            candidate=candidate.file,
            trusted=False,
            is_yardstick=False,
            sources=(op.source, own) if op.source else (own,),
            settings=evolve(job.settings, hang_timeout=job.settings.hang_timeout or _HANG_SECONDS[on_cpu]),
            unsupported=job.unsupported if has_baseline else None,
        )
        for job in graded
    ]
    return [_without_bf16(job) for job in jobs] if interpreted else jobs


def _without_bf16(job: Job) -> Job:
    if job.unsupported or "bf16" not in job.case.values():
        return job
    return evolve(job, unsupported=_NO_BF16, flags=(*job.flags, "interpreted"))


def _source(task_set: TaskSet, op: OpInfo, path: Path, candidate: Candidate, *, interpreted: bool) -> Source:
    if task_set.is_defined(op.name):
        return definitions.solution_source(path, op.name, backend=BACKEND, candidate=candidate.file)
    if op.name in task_set.problems:
        return kernelbench_candidate(path, op.name, backend=BACKEND, candidate=candidate.file)
    args: dict[str, Any] = {"op": op.name, "signatures": op.signatures}
    args |= {"candidate": candidate.file, "sha256": candidate.sha256}
    if task_set.their_calls:
        args["their_calls"] = True
    return Source("candidate", {**args, "interpreted": interpreted}, (str(path),))


def _has_triton_kernels(path: Path) -> bool:
    code = b"".join(read_code(file) for file in definitions.solution_files(path) if file.is_file())
    return b"triton" in code and re.search(rb"\bjit\b", code) is not None


def _baselines(op: OpInfo) -> list[str]:
    """Both, since `torch` stands in where the op's own cannot run."""
    return list({"torch", *(backend.name for backend in op.backends if backend.name == op.baseline)})


def _lacking_overloads(op: OpInfo, cases: Sequence[Job]) -> set[str]:
    return op.signatures.keys() - {overload_of(op.signatures, job.case) for job in cases}


def _checked_like(job: Job, shown: Job) -> Job:
    return evolve(job, settings=evolve(shown.settings, check_only=True), label=shown.label)


def _add_held_out(cases: Cases, ops: Sequence[OpInfo], protocol: Protocol, plan: Plan) -> None:
    """Gives each op the cases of its first template that has any which are valid and are not shown."""
    waiting = {op.name: op for op in ops if cases[op.name]}
    chosen = {name for name, op in waiting.items() if any(sdk.sets_dtype(op, key) for key in protocol.keys)}
    attempts = {name: _held_out_templates(op, tuple(cases[name]), name in chosen) for name, op in waiting.items()}
    while templates := {name: template for name in waiting if (template := next(attempts[name], None))}:
        for job in _planned_where_valid(templates, plan):
            known = cases[job.op]
            wanted = job.op not in chosen or any(job.case.get("dtype") == other.case.get("dtype") for other in known)
            if wanted and all((job.case, job.mode) != (other.case, other.mode) for other in known):
                known.append(evolve(_checked_like(job, known[0]), label=HELD_OUT))
                waiting.pop(job.op, None)
    if waiting:
        sdk.log.warning("{count:,} ops have no held-out case; the first is {op}", count=len(waiting), op=min(waiting))


def _held_out_templates(op: OpInfo, shown: Sequence[Job], same_dtypes: bool) -> Iterator[dict[str, Any]]:
    """The op's awkward cases, or else a shown one at another size, in the passes of the shown cases."""
    modes = {"modes": sorted({job.mode for job in shown})}
    dtypes = {"dtype": sorted({job.case["dtype"] for job in shown})} if same_dtypes else {}
    if _HELD_OUT_PRESET in op.presets:
        yield {"preset": _HELD_OUT_PRESET, **modes, **dtypes}
        if dtypes:  # Some may not exist in the chosen dtype, while others are in it already.
            yield {"preset": _HELD_OUT_PRESET, **modes}
    for job in shown:
        sizes = {name: value for name, value in job.case.items() if type(value) is int and name in op.params}
        fitting = [name for name in sizes if sizes[name] >= _LEAST_SIZE and name not in op.choices]
        if name := next((name for name in (op.axis, "batch_size", *fitting) if name in sizes), None):
            size = (sizes[name] // 2) | 1
            resized = job.case | {name: size if size < sizes[name] else size + 2}
            yield {key: [value] for key, value in resized.items()} | modes | dtypes


def _planned_where_valid(templates: dict[str, dict[str, Any]], plan: Plan) -> list[Job]:
    """An op need not be defined at a size that was made up for it."""
    try:
        return plan(templates)
    except BadInput as error:
        if len(templates) == 1:
            sdk.log.debug("{op} refuses a held-out case: {error}", op=next(iter(templates)), error=error)
            return []
        items = list(templates.items())
        halves = (items[: len(items) // 2], items[len(items) // 2 :])
        return [job for half in halves for job in _planned_where_valid(dict(half), plan)]
