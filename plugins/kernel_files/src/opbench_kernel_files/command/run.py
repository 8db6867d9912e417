"""Carries out `opbench kernel`."""

from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import click
from attrs import evolve

from opbench import BadInput, Job, OpbenchError, Result, Source, Unsupported, execute_with_progress
from opbench.sdk import inspect_row, interpreting_triton, job_key, load_runs, log, names_function, to_json, usable_cores
from opbench_kernel_files.command import summary
from opbench_kernel_files.command.functions import run_functions
from opbench_kernel_files.command.head_start import give_head_start
from opbench_kernel_files.command.outcome import Compiled, KernelOutcome
from opbench_kernel_files.command.plan import KernelPlan, find_reference, plan_jobs, read_kernels
from opbench_kernel_files.command.report import print_report
from opbench_kernel_files.command.request import KernelRequest
from opbench_kernel_files.command.rerun_command import default_flags, rerun_command
from opbench_kernel_files.model import Kernel
from opbench_kernel_files.python_text import uses_triton
from opbench_kernel_files.sources import PROBLEM_LOADER
from opbench_kernel_files.toolchain import toolchain_for


def run_command(options: Mapping[str, Any]) -> int:
    """Runs `opbench kernel` with its parsed flags, reports on it, and gives the exit code."""
    outcome = None
    try:
        if any(map(names_function, options["files"])):
            return run_functions(options)
        outcome = KernelOutcome(KernelRequest.from_options(options))
        _carry_out(outcome)
        outcome.command = rerun_command(outcome)
    except OpbenchError as error:
        _publish(summary.failure(str(error), error.exit_code, outcome), options)
        raise
    _publish(summary.summarise(outcome), options)
    if not options["as_json"]:
        print_report(outcome)
    if outcome.unchecked:
        log.warning("this is no pass: with no reference, nothing says that the results are right (see --ref)")
    return outcome.exit_code


def _publish(document: Mapping[str, Any], options: Mapping[str, Any]) -> None:
    if options["json_out"]:
        summary.write_summary(options["json_out"], document)
    if options["as_json"]:
        click.echo(to_json(document, indent=2))


def _carry_out(outcome: KernelOutcome) -> None:
    request = outcome.request
    outcome.kernels = read_kernels(request)
    if not (request.compile_only or request.is_sealed):
        give_head_start(outcome.kernels.values(), request.build)
    # Planning refuses strange sizes, but starts a worker, which a bare `--compile-only` can do without.
    if not request.compile_only or request.keys or request.ref or request.against or request.buffers.shapes:
        outcome.reference = find_reference(request, list(outcome.kernels.values()))
        outcome.plan = plan_jobs(request, outcome.kernels, outcome.reference)
    if outcome.plan and not request.compile_only:
        _run(outcome, outcome.plan)
    else:
        _compile(outcome)


def _run(outcome: KernelOutcome, plan: KernelPlan) -> None:
    own = [job for job in plan.jobs if job.candidate in outcome.kernels]
    if all(job.unsupported for job in own):
        # With no GPU, whether it compiles is still worth knowing.
        if own[0].platform == "cpu":
            _compile(outcome)
        if not any(compiled.error for compiled in outcome.compiled.values()):
            raise Unsupported(f"{own[0].candidate} cannot run here: {own[0].unsupported}")
    else:
        if defaults := default_flags(plan, outcome.request):
            log.info("using the defaults {flags}", flags=" ".join(defaults))
        on_cpu = all(job.platform == "cpu" for job in own)
        kernels = [kernel for kernel in outcome.kernels.values() if kernel.is_python]
        triton = any(kernel.backend == "triton" or uses_triton(kernel.path) for kernel in kernels)
        with interpreting_triton(when=on_cpu and triton):
            outcome.rows, outcome.folder = execute_with_progress(plan.jobs, outcome.request.out)
        outcome.info = load_runs(outcome.folder)[0].info
        _run_tools(outcome, own)


def _compile(outcome: KernelOutcome) -> None:
    def compiled(kernel: Kernel) -> Compiled:
        if kernel.is_python:
            return Compiled(None, fresh=False)
        try:
            return Compiled(*toolchain_for(kernel.path).compile(kernel, outcome.request.build))
        except (BadInput, Unsupported):
            raise
        except OpbenchError as error:
            return Compiled(outcome.request.build.arch, fresh=True, error=str(error))

    with ThreadPoolExecutor(usable_cores()) as pool:
        outcome.compiled = dict(zip(outcome.kernels, pool.map(compiled, outcome.kernels.values()), strict=True))


def _run_tools(outcome: KernelOutcome, jobs: Collection[Job]) -> None:
    request = outcome.request
    for name in outcome.kernels if request.sanitize or request.profile else ():
        row = outcome.main_row(name)
        assert row is not None
        assert outcome.folder is not None
        outcome.inspections[name] = inspect_row(
            row, _job_of(row, jobs), outcome.folder, name, sanitize=request.sanitize, profile=request.profile
        )


def _job_of(row: Result, jobs: Collection[Job]) -> Job:
    """The row's job as a tool runs it: with the roles known, so that no reference runs."""
    job = next(job for job in jobs if job_key(job) == job_key(row))
    roles = {argument["name"]: argument["role"] for argument in row.extra.get("arguments", ()) if "role" in argument}

    def for_tool(source: Source) -> Source:
        if source.loader == PROBLEM_LOADER:
            buffers = source.args["buffers"] | ({"roles": roles} if roles else {})
            return evolve(source, args=source.args | {"buffers": buffers, "watched": True})
        return source

    return evolve(job, sources=tuple(map(for_tool, job.sources)))
