"""Rewrites the looser ways of typing `opbench run` into ones that Click can parse."""

from collections.abc import Collection, Sequence

_MAPPING_FLAGS = ("--op", "--config")


def normalise(arguments: Sequence[str], flags: Collection[str]) -> list[str]:
    """Joins an unquoted mapping into one argument, and turns `--NAME VALUE` for an unknown flag into a key."""
    rest = list(arguments)
    normal: list[str] = []
    while rest:
        argument = rest.pop(0)
        flag, equals, value = argument.partition("=")
        if argument == "--":
            return [*normal, argument, *rest]
        if flag in _MAPPING_FLAGS:
            words = [value] if equals else []
            while rest and not rest[0].startswith("--") and (not words or _is_open(" ".join(words))):
                words.append(rest.pop(0))
            normal += [flag, " ".join(words)] if words else [flag]
        elif flag.startswith("--") and flag not in flags:
            if not equals:
                value = rest.pop(0) if rest and not rest[0].startswith("--") else "true"
            normal += ["--key-flag", f"{flag.removeprefix('--')}={value}"]
        else:
            normal.append(argument)
    return normal


def _is_open(text: str) -> bool:
    return text.count("{") > text.count("}")
