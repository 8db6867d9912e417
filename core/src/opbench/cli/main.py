"""The `opbench` command: gathers the subcommands, and turns errors into exit codes."""

import faulthandler
import logging
import signal
import sys
import traceback
from collections.abc import Sequence
from typing import Any

import click

import opbench
from opbench import plugins
from opbench.cli import streams
from opbench.cli.help import adopt_help, write_commands
from opbench.cli.witness import witnessed_loading
from opbench.errors import BadInput, OpbenchError

_NO_VERDICT = 3
_INTERRUPTED = 128 + signal.SIGINT


class _Root(click.Group):
    """The `opbench` group, which gives each command one engine for all that it plans and runs."""

    # Click's own handler, which comes before ours, exits 1 on a closed pipe.
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with streams.system_errors_reported():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with streams.system_errors_reported():
            return super().invoke(ctx)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        write_commands(self.commands, formatter)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in self.commands and not args[0].startswith("-"):
            raise BadInput.unknown("command", args[0], self.commands)
        if {"-h", "--help"}.isdisjoint(args):
            ctx.with_resource(opbench.Engine())
        return super().resolve_command(ctx, args)


def build() -> click.Group:
    """The `opbench` command, with every plugin's subcommands."""
    root = _Root(
        "opbench",
        help="Is an operator right, how fast is it really, and may it ship?",
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    click.version_option(package_name="opbench-core", prog_name="opbench")(root)
    owners: dict[object, object] = {}
    for plugin in plugins.load_group("commands"):
        if plugin.error:
            plugins.warn_broken(plugin, plugin.error)
        for command in plugin.supplied.get("commands", ()):
            _add(root, command, plugin, owners, "opbench")
    return root


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs a command line, and exits with its code."""
    _log_to_stderr()
    try:
        streams.prepare_streams()
        if sys.__stderr__ and not faulthandler.is_enabled():
            faulthandler.enable(sys.__stderr__)  # It shows where a plugin killed this very process.
        with witnessed_loading():
            code = build().main(arguments, prog_name="opbench", standalone_mode=False)
    except streams.ClosedPipe as error:
        code = error.exit_code
    except OpbenchError as error:
        streams.print_message(f"error: {error}")
        code = error.exit_code
    except click.exceptions.NoArgsIsHelpError as error:
        streams.print_message(error.format_message())
        code = error.exit_code
    except click.ClickException as error:
        streams.print_message(f"error: {error.format_message()}")
        code = BadInput.exit_code
    except click.Abort:
        streams.print_message("interrupted")
        code = _INTERRUPTED
    except Exception:  # Python would exit 1, which says that a kernel is wrong.
        streams.print_message(f"{traceback.format_exc()}error: opbench or a plugin failed, so there is no verdict")
        code = _NO_VERDICT
    streams.discard_unwritable()
    sys.exit(code or 0)


def _add(
    group: click.Group, command: click.Command, owner: plugins.LoadedPlugin, owners: dict[object, object], path: str
) -> None:
    """Groups of one name merge, so that several plugins can add to `opbench new`."""
    path = f"{path} {command.name}"
    existing = group.commands.get(command.name or "")
    if isinstance(existing, click.Group) and isinstance(command, click.Group):
        adopt_help(existing, command)
        for inner in command.commands.values():
            if inner is not existing.commands.get(inner.name or ""):
                _add(existing, inner, owner, owners, path)
        return
    plugins.claim(owners, path, owner, f"command `{path}`")
    if isinstance(command, click.Group):
        owners |= {f"{path} {name}": owner for name in command.commands}
    group.add_command(command)


class _Stderr(logging.Handler):
    """Prints log records to standard error. It looks the stream up each time, since a progress bar stands in for it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "note" if record.levelno < logging.WARNING else record.levelname.lower()
        streams.print_message(f"{prefix}: {record.getMessage()}")


def _log_to_stderr() -> None:
    logger = logging.getLogger("opbench")
    logger.setLevel(logging.INFO)
    if not any(isinstance(handler, _Stderr) for handler in logger.handlers):
        logger.addHandler(_Stderr())
