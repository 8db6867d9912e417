"""`opbench run`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import opbench
from opbench import sdk
from opbench.cli.help import shown_in_help, write_settings
from opbench.cli.inspection import inspection_options, print_rows
from opbench.cli.key_flags import KeyFlagCommand
from opbench.cli.options import PATH, filter_option, json_option, run_options, unconfined_option
from opbench.cli.streams import echo
from opbench.errors import BadInput

_MOST_JOBS_LISTED = 200
_MAPPING_FLAGS = ("--op", "--config")


class _Run(KeyFlagCommand):
    """Also joins a mapping that was typed without quotes, such as `--op {OP: {KEY: 16}}`, into one argument."""

    def rewritten(self, ctx: click.Context, args: Sequence[str]) -> list[str]:
        words: list[str] = []
        for word in super().rewritten(ctx, args):
            is_open = len(words) > 1 and words[-2] in _MAPPING_FLAGS and words[-1].count("{") > words[-1].count("}")
            if is_open and not word.startswith("--"):
                words[-1] += f" {word}"
            else:
                words.append(word)
        return words

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        super().format_options(ctx, formatter)
        write_settings(formatter)


@shown_in_help(
    "opbench run rms_norm --rows 4096,16384 --cols 4096 --mode fwd,bwd",
    "opbench run --like baseline.json --out current",
    task="Check and time kernels",
)
@click.command("run", cls=_Run)
@click.argument("ops", nargs=-1, metavar="[OP]...")
@click.option("--backend", "--backends", "backend", multiple=True, metavar="A,B", help="By default all that run here.")
@click.option("--mode", multiple=True, metavar="fwd,bwd,fwd_bwd", help="The passes; for most ops, fwd by default.")
@click.option("--preset", multiple=True, metavar="NAME", help="A named sweep, such as smoke or standard.")
@click.option("--dataset", multiple=True, metavar="NAME", help="Every op of a dataset.")
@click.option("--suite", multiple=True, type=PATH, metavar="FILE", help="A sweep in TOML, YAML or JSON.")
@click.option(
    "--op", "--operator", "mappings", multiple=True, metavar="MAP", help="Ops and their keys: {OP: {KEY: 16}}."
)
@click.option("--config", multiple=True, metavar="MAP", help="Keys for every op: {seqlen: [4096, 8192]}.")
@click.option("--like", type=PATH, metavar="BASELINE", help="Repeat the jobs of a baseline or run.")
@filter_option
@run_options
@unconfined_option
@click.option("--resume", is_flag=True, help="Run only the jobs that have no row in --out, or whose code has changed.")
@click.option("--retry", multiple=True, metavar="STATUS_OR_FLAG,...", help="Resume, and rerun the rows that ended so.")
@click.option("--executor", default="local", metavar="NAME", help="Where jobs run: local, ray or in-process.")
@click.option("--tune", is_flag=True, help="Give each backend that declares a space its fastest configuration.")
@inspection_options
@click.option("--dry-run", is_flag=True, help="List the jobs and run nothing.")
@json_option
def command(
    out: Path | None,
    resume: bool,
    retry: tuple[str, ...],
    executor: str,
    tune: bool,
    sanitize: bool,
    profile: bool,
    dry_run: bool,
    as_json: bool,
    **sweep: Any,
) -> int:
    """Check and time operators.

    With no OP, runs every installed one. Any key may also be given as a flag: --rows 4096.
    """
    continuing = resume or bool(retry)
    if continuing and out is None:
        raise BadInput("--resume and --retry need --out, the folder of the run to continue")
    if out and not continuing and not dry_run:
        sdk.require_unused(out)
    if (sanitize or profile) and executor not in ("local", "in-process"):
        raise BadInput(f"--sanitize and --profile run on this machine, so they do not go with --executor {executor}")
    left_out: list[str] = []
    jobs = (_stored_jobs(out, **sweep) if out and continuing else None) or _plan(executor, left_out, **sweep)
    if dry_run:
        _list(jobs, as_json)
        return 4 if left_out else 0
    if tune:
        from opbench.engine.tuning import with_declared_spaces

        jobs = with_declared_spaces(jobs, executor=executor)
    results, folder = opbench.execute_with_progress(jobs, out, resume=resume, retry=retry, executor=executor)
    inspections = sdk.inspect_backends(results, jobs, folder, sanitize=sanitize, profile=profile)
    print_rows(results, inspections, as_json=as_json)
    sdk.log.info("results are in {folder}", folder=folder)
    if left_out:
        sdk.log.warning("part of the suite was left out, as the warnings at the start say")
    codes = {opbench.exit_code(results), sdk.inspection_exit_code(inspections), 4 if left_out else 0}
    return min(codes - {0}, default=0)


def _stored_jobs(out: Path, keys: dict[str, list[Any]], **choices: Any) -> list[opbench.Job]:
    """The jobs that the run was started with, unless the command chooses more than new limits on their time."""
    from attrs import evolve

    from opbench.model.settings import Role, read_settings, setting_name, settings_with
    from opbench.results.run_folder import read_jobs

    names = {*map(setting_name, keys)}
    if any(choices.values()) or not names.issubset(settings_with(Role.TIME_LIMIT)):
        return []
    given = read_settings(keys, settings_with(Role.TIME_LIMIT))
    limits = {name: getattr(given, name) for name in names}
    return [evolve(job, settings=evolve(job.settings, **limits)) for job in read_jobs(out)]


def _plan(
    executor: str,
    left_out: list[str],
    ops: tuple[str, ...],
    mappings: tuple[str, ...],
    config: tuple[str, ...],
    keys: dict[str, list[Any]],
    like: Path | None,
    only: tuple[str, ...],
    **choices: Any,
) -> list[opbench.Job]:
    from opbench.sweep.syntax import parse_mapping

    named = [parse_mapping(text, "--op") if set(text) & set("{}") else text for text in mappings]
    shared = {key: value for text in config for key, value in parse_mapping(text, "--config").items()}
    choices["device"] = sdk.devices_of(executor, choices["device"])
    if like:
        from opbench.engine.like import plan_like

        return plan_like(like, *ops, *named, keys=shared | keys, only=only, **choices)
    if only:
        raise BadInput("--filter chooses among the rows of --like; without that, name the ops and use --set")
    return opbench.plan(*ops, *named, keys=keys, config=shared, on_left_out=left_out.append, **choices)


def _list(jobs: list[opbench.Job], as_json: bool) -> None:
    if as_json:
        shown = ("op", "case", "mode", "backend", "candidate", "config", "device", "label", "settings", "unsupported")
        lines = ",\n".join(sdk.to_json({name: getattr(job, name) for name in shown}) for job in jobs)
        echo(f"[\n{lines}\n]")
        return
    for job in jobs[:_MOST_JOBS_LISTED]:
        obstacle = f"  (unsupported: {job.unsupported})" if job.unsupported else ""
        echo(f"{job.op} {job.mode} {job.backend}  {sdk.format_case(job.case)}{obstacle}")
    echo(sdk.count_of(len(jobs), "job") + ("; --json lists them all" if len(jobs) > _MOST_JOBS_LISTED else ""))
