"""Standard output and standard error, which may be full, closed, narrow-encoded or a terminal."""

import contextlib
import io
import os
import signal
import sys
from collections.abc import Iterator
from typing import Any

import click

from opbench.errors import BadInput, OpbenchError
from opbench.printable import PLAIN_SIGNS, printable


class ClosedPipe(OpbenchError):
    """The program that read the output has ended, as `head` does once it has enough."""

    exit_code = 128 + signal.SIGPIPE


def echo(text: object = "", **style: Any) -> None:
    """Prints a line in which no name or message can redraw the terminal. `style` is as for `click.style`."""
    line = printable(str(text))
    click.echo(click.style(line, **style) if style else line)


def print_message(message: str) -> None:
    """Prints a line on standard error. If that fails there is nowhere to say so, and the command goes on."""
    with contextlib.suppress(OSError):
        print(printable(message), file=sys.stderr)


def prepare_streams() -> None:
    """Lets both streams take any text. Raises `BadInput` if standard output is closed."""
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115 - it lasts as long as the process.
    if sys.stdout is None:
        raise BadInput("standard output is closed; to discard it, send it to /dev/null")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=PLAIN_SIGNS)


@contextlib.contextmanager
def system_errors_reported() -> Iterator[None]:
    """Turns a failure of the system, such as a full disk, into an error whose exit code is not a wrong kernel's."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        raise ClosedPipe("the output was closed before all of it was written") from None
    except OSError as error:
        raise BadInput(f"{error.filename or 'input or output failed'}: {error.strerror or error}") from None


def discard_unwritable() -> None:
    """Drops what a stream cannot take. Python would try again as it exits, and replace the exit code with 120."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
