"""The command that repeats a run, with every default filled in."""

import json
import os
import shlex
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from opbench_kernel_files.model import TAKEN_BY_SWEEPS
from opbench_kernel_files.outcome import Outcome
from opbench_kernel_files.planning import Plan
from opbench_kernel_files.request import SETTING_FLAGS, Request

_ALWAYS_SHOWN = ("scope", "cache")


def defaults(plan: Plan, request: Request) -> list[str]:
    """The sizes that the user left to us, as flags."""
    typed = {name for key in request.keys for name in plan.set_by(key)}
    left = {name: value for name, value in _shared_sizes(plan).items() if name not in typed}
    return [f"--{name}={_spelled([value])}" for name, value in left.items() if name != "dtype" or not plan.form]


def command(outcome: Outcome, flags: Collection[str]) -> str:
    request, kernels = outcome.request, outcome.kernels.values()
    words = ["opbench", "kernel", *(_short(each.path) for each in kernels)]
    backends = {each.backend for each in kernels}
    words += ["--backend", backends.pop() if len(backends) == 1 else request.backend]
    if outcome.reference:
        words += ["--ref", _short(outcome.reference.path)]
    if request.against:
        words += [
            "--against",
            request.against,
            *(word for each in request.plugin for word in ("--plugin", _short(each))),
        ]
    elif not (outcome.reference or request.compile_only):
        words.append("--no-ref")
    buffers, build = request.buffers, request.build
    assigned: dict[str, Mapping[str, str]] = {
        "--shape": buffers.shapes,
        "--role": buffers.roles,
        "--range": buffers.ranges,
        "--bind": request.bind,
    }
    words += [word for flag, given in assigned.items() for item in given.items() for word in (flag, "=".join(item))]
    archs = {each.arch for each in outcome.compiled.values()} | {row.extra.get("arch") for row in outcome.rows}
    archs.discard(None)
    valued = {
        "--ptr-size": buffers.length,
        "--arch": archs.pop() if len(archs) == 1 else build.arch,
        "--nvcc-bin": build.nvcc,
        "--nvcc-flags": shlex.join(build.flags),
        "--json-out": request.json_out,
    }
    if outcome.plan and not request.compile_only:
        words += _sweep(outcome.plan, request, flags)
    words += [f"{flag}={value}" for flag, value in valued.items() if value]
    switches = {"--compile-only": request.compile_only, "--sanitize": request.sanitize, "--profile": request.profile}
    return shlex.join([*words, *(flag for flag, on in switches.items() if on)])


def _sweep(plan: Plan, request: Request, flags: Collection[str]) -> list[str]:
    jobs = plan.jobs
    typed = {key: plan.set_by(key) for key in request.keys}
    swept = {key: request.keys[key] for key, names in typed.items() if names and request.keys[key][1:]}
    varied = {name for key in swept for name in typed[key]}
    keys = {_unambiguous(name): [value] for name, value in _shared_sizes(plan).items() if name not in varied} | swept
    keys |= {key: request.keys[key] for key, names in typed.items() if not names and _folded(key) not in SETTING_FLAGS}
    for name in _ALWAYS_SHOWN:
        if name not in map(_folded, keys) and not any("scope_fallback" in job.flags for job in jobs):
            keys[name] = _distinct(getattr(job.settings, name) for job in jobs)
    words = []
    for key, values in keys.items():
        assignment = f"{key}={_spelled(values)}"
        words += ["--set", assignment] if f"--{key}" in flags else [f"--{assignment}"]
    for name in SETTING_FLAGS:
        values = _distinct(getattr(job.settings, name) for job in jobs)
        if len(values) > 1:
            words += ["--set", f"bench.{name}={_spelled(values)}"]
        elif values != [None] or name in ("warmup", "repeat"):
            words.append(f"--{name}={'auto' if values == [None] else values[0]}")
    if request.against:
        rivals = _distinct(job.backend for job in jobs if job.candidate is None)
        words += [f"--rivals={','.join(rivals)}"] * bool(rivals)
        words.append(f"--mode={','.join(_distinct(job.mode for job in jobs))}")
        # With no size given, the op's usual sweep ran; naming sizes would replace it.
        usual = ("smoke" if jobs[0].platform == "cpu" else "standard",)
        sized = any(name != "dtype" for names in typed.values() for name in names)
        if presets := request.preset or (() if sized else usual):
            words.append(f"--preset={','.join(presets)}")
    return [*words, f"--device={','.join(_distinct(each for job in jobs for each in job.device_ids))}"]


def _shared_sizes(plan: Plan) -> dict[str, Any]:
    first = plan.jobs[0].case
    shared = {name: value for name, value in first.items() if all(job.case.get(name) == value for job in plan.jobs)}
    return {name: value for name, value in shared.items() if value is not None}


def _unambiguous(name: str) -> str:
    return f"arg_{name}" if name.lower() in TAKEN_BY_SWEEPS else name


def _folded(key: str) -> str:
    return key.lower().replace("-", "_").removeprefix("bench.")


def _spelled(values: Iterable[Any]) -> str:
    """As `--set` reads them back."""

    def one(value: Any) -> str:
        if isinstance(value, str) and value and not set(value) & set(",[]{}'\""):
            return value
        if isinstance(value, list | tuple):
            return f"[{_spelled(value)}]"
        return json.dumps(dict(value) if isinstance(value, Mapping) else value, ensure_ascii=False)

    return ",".join(map(one, values))


def _distinct(values: Iterable[Any]) -> list[Any]:
    return list(dict.fromkeys(values))


def _short(path: Path) -> str:
    relative = os.path.relpath(path)
    return str(path) if relative.startswith(("..", "-")) else relative
