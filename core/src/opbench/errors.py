"""The exceptions that mean something to opbench. Any other one is a fault."""

from collections.abc import Iterable

_MOST_CHOICES_LISTED = 12
_LONGEST_QUOTE = 80


class OpbenchError(Exception):
    """A failure that a command reports as one message and an exit code, with no traceback."""

    exit_code = 1


class BadInput(OpbenchError, ValueError):
    """A flag, key or file that cannot be used as given."""

    exit_code = 2

    @classmethod
    def unknown(cls, kind: str, name: object, choices: Iterable[object]) -> "BadInput":
        """The error for a name that is not among `choices`, pointing at the nearest."""
        import difflib  # Not needed for `--help`.

        known = {str(choice).lower(): str(choice) for choice in choices}
        message = f"unknown {kind} {quoted(name)}"
        if not known:
            return cls(f"{message}; there are none to choose from")
        nearest = difflib.get_close_matches(str(name)[:200].lower(), known, n=1, cutoff=0)[0]
        message += f"; the nearest is {known[nearest]!r}"
        if 1 < len(known) <= _MOST_CHOICES_LISTED:
            message += f" (choices: {', '.join(sorted(known.values()))})"
        return cls(message)


class BadCase(BadInput):
    """Raised by `Op.resolve` for parameter values that the op does not define."""


class Unsupported(OpbenchError):
    """An implementation or platform cannot do what was asked. The message states the limit."""

    exit_code = 3


class Rejected(OpbenchError):
    """An implementation broke a rule, whatever values it gave."""


def quoted(value: object) -> str:
    """A user's value, short enough for a message."""
    text = repr(value)
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}…"


def describe(error: BaseException) -> str:
    """An exception as a row's reason."""
    if isinstance(error, OpbenchError):
        return str(error)
    return f"{type(error).__name__}: {error}".strip().removesuffix(":")
