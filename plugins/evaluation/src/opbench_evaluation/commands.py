"""`opbench eval`, `score`, `generate` and `serve`. They import little until they are called."""

from __future__ import annotations

import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click
from attrs import fields_dict

import opbench
from opbench import BadInput, hookimpl, sdk
from opbench_evaluation.generation import kernelgenbench

if TYPE_CHECKING:
    from opbench_evaluation.scores import Scores

Command = TypeVar("Command", bound=Callable[..., Any])

_NO_VERDICT = 3
_STOPPED_EARLY = 4
_POSITIVE = click.IntRange(min=1)
_MODEL_ONLY = ("api", "base_url", "rounds", "all_rounds", "feedback", "temperature", "max_tokens", "token_budget")


def _together(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def add(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return add


_judge_options = _together(
    click.option("--dataset", multiple=True, metavar="NAME", help="Every op of a dataset."),
    click.option("--op", "--op-name", "ops", multiple=True, metavar="A,B", help="These ops only."),
    click.option("--problems", type=click.Path(path_type=Path), metavar="DIR", help="A folder of problems."),
    click.option("--allow-torch", is_flag=True, help="Accept work handed to torch or a vendor library."),
    click.option("--preset", multiple=True, metavar="NAME", help="The timed cases; standard, or smoke on a CPU."),
    click.option("--no-held-out", "held_out", flag_value=False, default=True, help="Grade on the shown cases only."),
    opbench.run_options,
    sdk.unconfined_option,
)
"""The arguments of `Judge`."""
_scoring_options = _together(
    click.option("--resume", is_flag=True, help="Go on from what --out already holds."), sdk.json_option
)
_executor_option = click.option("--executor", default="local", metavar="NAME", help="Where jobs run: local or ray.")


def show(runs: Sequence[Scores], *, as_json: bool) -> int:
    """Prints the scores, and gives the exit code: failing candidates are data, but one without a verdict is not."""
    from opbench_evaluation.report import scores_json, scores_text

    click.echo(scores_json(runs) if as_json else scores_text(runs))
    passed = [verdict for run in runs for op in run.operators for verdict in op.candidates if verdict.passed]
    lacking = {
        "the cases on which their op's own code fails": [
            verdict for verdict in passed if verdict.ungraded_cases > verdict.ungraded_bf16_cases
        ],
        "the bf16 cases, which Triton's interpreter only emulates": [
            verdict for verdict in passed if verdict.ungraded_bf16_cases
        ],
        "trials of large cases and races, which need a device and not an interpreter": [
            verdict for verdict in passed if verdict.interpreted
        ],
    }
    for cases, partly in lacking.items():
        if partly:
            message = "{count} passed without {cases}; the first is {file}"
            sdk.log.warning(
                message, count=sdk.count_of(len(partly), "candidate"), cases=cases, file=sdk.one_line(partly[0].file)
            )
    if unjudged := [verdict for run in runs for verdict in run.unjudged]:
        first = sdk.one_line(f"{unjudged[0].file}: {unjudged[0].reason}")
        sdk.log.warning(
            "{count} got no verdict, which counts as failing; the first is {first}",
            count=sdk.count_of(len(unjudged), "candidate"),
            first=first,
        )
        return _NO_VERDICT
    return 0


@sdk.shown_in_help("opbench eval candidates/ --dataset aten --out scores", task="Judge other people's kernels")
@click.command("eval")
@click.argument("folder", type=click.Path(path_type=Path), metavar="DIR")
@_judge_options
@_scoring_options
@click.option("--model", metavar="NAME", help="Who wrote the candidates; by default the name of DIR.")
@click.option("--retry", multiple=True, metavar="STATUS_OR_FLAG,...", help="Resume, and rerun the rows that ended so.")
@_executor_option
def evaluate_command(
    folder: Path,
    out: Path | None,
    model: str | None,
    resume: bool,
    retry: tuple[str, ...],
    as_json: bool,
    **config: Any,
) -> int:
    """Grade and score a folder of machine-written kernels.

    DIR holds round_<i>/<ns>::<op>.py, <ns>__<op>.py, <ns>__<op>_<n>.py or the solutions of --problems. Each runs in a
    sealed and confined process.
    """
    from opbench_evaluation.judge import Judge

    with Judge(**config) as judge:
        scores, out = judge.evaluate(folder, out, model=model, resume=resume, retry=retry)
    code = show([scores], as_json=as_json)
    sdk.log.info("scores.json, scores.md and the rows are in {folder}", folder=out)
    return code


@sdk.shown_in_help("opbench score runs --out scores", task="Judge other people's kernels")
@click.command("score")
@click.argument("folders", nargs=-1, required=True, type=click.Path(path_type=Path), metavar="DIR...")
@click.option("--out", type=click.Path(path_type=Path), metavar="DIR", help="Write scores.json and scores.md here.")
@sdk.json_option
def score_command(folders: tuple[Path, ...], out: Path | None, as_json: bool) -> int:
    """Set evaluations side by side, by model and device."""
    from opbench_evaluation.report import write_scores
    from opbench_evaluation.scores import score_folders

    runs = score_folders(folders)
    if len({str(run.protocol) for run in runs}) > 1:
        sdk.log.warning("these runs followed different rules, which the Protocol table lists")
    if len({frozenset(outcome.op for outcome in run.operators) for run in runs}) > 1:
        sdk.log.warning("these runs were asked different ops, so their shares and speedups are of different sets")
    if out:
        write_scores(runs, out)
    return show(runs, as_json=as_json)


@sdk.shown_in_help(
    "opbench generate --model NAME --base-url http://127.0.0.1:8000/v1 --op aten::cos --out tries",
    task="Judge other people's kernels",
)
@click.command("generate", cls=kernelgenbench.Command)
@click.option("--model", "--model-name", "model", metavar="NAME", help="The model to ask; with --agent, a name for it.")
@click.option("--agent", metavar="COMMAND", help="A shell command to run for each op, in place of asking a model.")
@click.option(
    "--api",
    "--server-type",
    "api",
    type=click.Choice(["openai", "anthropic"], case_sensitive=False),
    default="openai",
    help="The protocol of the endpoint; openai by default.",
)
@click.option("--base-url", metavar="URL", help="The endpoint; by default OPENAI_BASE_URL or ANTHROPIC_BASE_URL.")
@click.option("--rounds", "--max-rounds", "rounds", type=_POSITIVE, default=1, metavar="N", help="Tries for each op.")
@click.option("--all-rounds", is_flag=True, help="Sample solved ops again too, as unbiased pass@k needs.")
@click.option("--feedback", "--reflection", "feedback", is_flag=True, help="Show the model its last file and failure.")
@click.option(
    "--temperature", type=kernelgenbench.TEMPERATURE, metavar="T", help="0 to 2, or `default`: the endpoint's."
)
@click.option("--max-tokens", type=_POSITIVE, default=16384, metavar="N", help="For one reply; 16384 by default.")
@click.option("--token-budget", type=_POSITIVE, metavar="N", help="Ask no more once this many tokens are spent.")
@click.option("--retries", type=click.IntRange(0, 100), default=4, metavar="N", help="For each request; 4 by default.")
@click.option(
    "--workers", "--num-workers", "workers", type=click.IntRange(1, 1024), metavar="N", help="8 requests, or 1 agent."
)
@click.option("--time-limit", type=_POSITIVE, default=1800, metavar="SECONDS", help="For one request or agent.")
@_judge_options
@_scoring_options
@_together(*kernelgenbench.OPTIONS)
def generate_command(model: str | None, agent: str | None, as_json: bool, **flags: Any) -> int:
    """Have a model or an agent write kernels, and score them.

    Keys come from OPENAI_API_KEY or ANTHROPIC_API_KEY. A command with a flag that only KernelGenBench has, such as
    --server-type, gets KernelGenBench's defaults.
    """
    from opbench_evaluation.generation.agents import run_agents
    from opbench_evaluation.generation.endpoints import connect
    from opbench_evaluation.generation.rounds import run_rounds
    from opbench_evaluation.generation.session import GenerateOptions, open_session
    from opbench_evaluation.judge import Judge

    choice = kernelgenbench.translate(flags)
    options = GenerateOptions(**{name: flags.pop(name) for name in fields_dict(GenerateOptions)})
    out, resume = flags.pop("out"), flags.pop("resume")
    if agent is not None:
        if not agent.strip():
            raise BadInput("--agent needs a command")
        for name in _MODEL_ONLY:
            if click.get_current_context().get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE:
                raise BadInput(f"--{name.replace('_', '-')} is for a model, and has no effect with --agent")
        track, model, endpoint = "agent", model or "agent", None
    elif model := model or choice.model:
        limits = {"retries": options.retries, "time_limit": options.time_limit}
        address = options.base_url or choice.base_url
        track, endpoint = "llm", connect(options.api, address, model, temperature=options.temperature, **limits)
    else:
        raise BadInput("give --model NAME for a model behind an endpoint, or --agent COMMAND")
    with Judge(**flags) as judge:
        session = open_session(judge, choice.ops(judge, out), out, track, model, resume=resume)
        if endpoint:
            run_rounds(session, endpoint, options)
        else:
            run_agents(session, str(agent), workers=options.workers or 1, time_limit=options.time_limit)
    code = show([session.scores], as_json=as_json) if session.scores else _NO_VERDICT
    if session.unfinished:
        sdk.log.warning("{why}; --resume goes on", why=session.unfinished)
    sdk.log.info("the candidates and their scores are in {folder}", folder=session.folder)
    return code or (_STOPPED_EARLY if session.unfinished else 0)


@sdk.shown_in_help("opbench serve --port 8765 --out verdicts", task="Judge other people's kernels")
@click.command("serve")
@click.option("--port", type=click.IntRange(0, 65535), default=8765, metavar="N", help="8765 by default; 0 takes any.")
@click.option("--host", default="127.0.0.1", metavar="ADDRESS", help="Where to listen; by default on loopback only.")
@click.option("--queue-size", type=_POSITIVE, default=256, metavar="N", help="How many may wait; 256 by default.")
@_judge_options
@_executor_option
def serve_command(port: int, host: str, out: Path | None, device: tuple[str, ...], **config: Any) -> int:
    """Grade kernels that arrive over HTTP, on all devices.

    POST /grade takes {"op", "source"}, and needs a bearer token: OPBENCH_TOKEN, or one that is made and printed.
    """
    from opbench_evaluation.judge import Judge
    from opbench_evaluation.judging import service

    if not host.strip():  # The system would take that for every address.
        raise BadInput("--host needs an address")
    given = os.environ.get("OPBENCH_TOKEN", "").strip()
    token = given or secrets.token_urlsafe(32)
    with service.listen(host, port) as listener:
        out = out or sdk.new_run_folder()
        judge = Judge(device=device or "all", out=out, **config)
        try:
            sdk.log.info("sources and rows go to {folder}; a restart with --out there answers from them", folder=out)
            if not given:
                click.echo(f"token: {token}")
            click.echo(f"listening on http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}")
            service.serve(judge, token, listener, config["queue_size"])
        finally:
            judge.close(wait=False)
    return 0


@hookimpl
def opbench_commands() -> Iterator[click.Command]:
    """Supplies `opbench eval`, `score`, `generate` and `serve`."""
    yield from (evaluate_command, score_command, generate_command, serve_command)
