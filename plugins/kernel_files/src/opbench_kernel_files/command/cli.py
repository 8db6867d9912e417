"""`opbench kernel`: its flags."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import click

from opbench import BadInput, OpbenchError, hookimpl, run_options
from opbench.sdk import KeyFlagCommand, inspection_options, json_option, shown_in_help, unconfined_option

_SOURCE_SUFFIXES = (".py", ".cu", ".cuh", ".h", ".hpp")
_FILE = click.Path(path_type=Path)


class _KernelCommand(KeyFlagCommand):
    """Takes any `--NAME=VALUE` as a size, and keeps `--json-out` true whatever goes wrong."""

    def is_value(self, word: str) -> bool:
        return super().is_value(word) and not (word.lower().endswith(_SOURCE_SUFFIXES) or ".py:" in word)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        words = self.rewritten(ctx, args)
        if ctx.resilient_parsing or {"-h", "--help"} & set(words):
            return super().parse_args(ctx, words)
        target = _json_target(words)
        _write_failure(target, "the run did not finish", None)
        try:
            return super().parse_args(ctx, words)
        except (click.ClickException, OpbenchError) as error:
            _write_failure(target, getattr(error, "format_message", error.__str__)(), BadInput.exit_code)
            raise


@shown_in_help(
    "opbench kernel gemm.cu --ref gemm_ref.py --M=4096 --N=4096 --K=4096",
    "opbench kernel rope.py:rope --ref rope.py:reference --inputs rope.py:make --n=128,16384",
    task="Check and time kernels",
)
@click.command("kernel", cls=_KernelCommand)
@click.argument("files", nargs=-1, required=True, type=_FILE, metavar="FILE... [--NAME=VALUE]...")
@click.option("--ref", type=_FILE, metavar="FILE", help="A reference, challenge.py, or a problem's file.")
@click.option(
    "--inputs", multiple=True, metavar="FILE.py:NAME", help="For a function: makes its arguments from the sizes."
)
@click.option("--space", multiple=True, metavar="KEY=V1,V2", help="For a function: tune it over these keywords.")
@click.option("--no-ref", is_flag=True, help="Look for no reference: time the kernel unchecked.")
@click.option("--against", metavar="OP", help="Take an installed op's inputs, truth and backends.")
@click.option(
    "--rivals", multiple=True, metavar="A,B", help="Other functions; or backends of --against, by default all."
)
@click.option("--mode", multiple=True, metavar="fwd,bwd,fwd_bwd", help="For a function, or with --against: the passes.")
@click.option("--preset", multiple=True, metavar="NAME", help="With --against: a named sweep of the op.")
@click.option("--shape", "shapes", multiple=True, metavar="A=M,K", help="A buffer's shape, from the sizes.")
@click.option("--role", "roles", multiple=True, metavar="C=ROLE", help="in, out, zeroed, inout or scratch.")
@click.option("--range", "ranges", multiple=True, metavar="A=LOW,HIGH", help="Uniform values for a buffer.")
@click.option("--bind", multiple=True, metavar="n=rows*cols", help="What a parameter of the kernel is given.")
@click.option("--ptr-size", type=click.IntRange(min=0), default=0, metavar="N", help="Elements in each other buffer.")
@click.option("--backend", default="auto", metavar="NAME", help="auto, cuda, cutlass or triton.")
@click.option("--arch", metavar="sm_XY", help="By default the device's.")
@click.option("--nvcc-bin", metavar="PATH", help="The compiler.")
@click.option("--nvcc-flags", "--nvcc-flag", multiple=True, metavar="FLAGS", help="More flags for the compiler.")
@click.option("--compile-only", is_flag=True, help="Parse and compile; needs no GPU.")
@click.option("--warmup", metavar="N", help="Calls before timing, or auto; 10 by default.")
@click.option("--repeat", metavar="N", help="Timed calls, or auto; 20 by default.")
@click.option("--seed", metavar="N", help="Of the inputs; 42 by default.")
@click.option("--atol", metavar="X", help="An absolute tolerance, in place of the automatic one.")
@click.option("--rtol", metavar="X", help="A relative tolerance, in place of the automatic one.")
@click.option("--gpu", type=click.IntRange(min=0), metavar="INDEX", help="The same as --device INDEX.")
@inspection_options
@click.option("--json-out", type=_FILE, metavar="FILE", help="Write a summary here, on failure too.")
@json_option
@run_options
@unconfined_option
def command(**options: Any) -> int:
    """Compile, check and time kernel files.

    A file is CUDA or CUTLASS with `solve`, Python with `setup` and `run_kernel`, or a KernelBench solution. Several
    are timed side by side. Any other --NAME=VALUE is a size or a setting, and a list sweeps: --N=1024,4096.

    Any Python function can be named as FILE.py:NAME, with its --ref and --inputs named in the same way.
    """
    from opbench.sdk import keep_server
    from opbench_kernel_files.command.run import run_command

    exit_code = run_command(options)
    keep_server()  # An edit and another run are likely to follow.
    return exit_code


@hookimpl
def opbench_commands() -> Iterator[click.Command]:
    """Registers `opbench kernel`."""
    yield command


def _json_target(words: Sequence[str]) -> Path | None:
    named = [Path(value) for flag, value in pairwise(words) if flag == "--json-out"]
    if named and named[-1].suffix.lower() in _SOURCE_SUFFIXES:
        raise BadInput(f"--json-out would write over {named[-1]}, which is named like a source file")
    return named[-1] if named else None


def _write_failure(target: Path | None, message: str, exit_code: int | None) -> None:
    if target is not None:
        from opbench_kernel_files.command.summary import failure, write_summary

        write_summary(target, failure(message, exit_code))
