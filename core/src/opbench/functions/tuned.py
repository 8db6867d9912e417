"""What `tune` gives."""

from collections.abc import Iterable
from typing import Any

from opbench.errors import BadInput
from opbench.files.outputs import OutputKind
from opbench.functions.results import Results
from opbench.functions.sweep import sweep_points
from opbench.model.codec import to_json
from opbench.model.functions import KERNEL
from opbench.model.identity import hashable
from opbench.model.parameters import format_case
from opbench.model.result import Result
from opbench.model.values import PathLike, user_path

_HEAD = '"""Configurations that opbench chose.'
_DATA = OutputKind("a file of tuned configurations", start=r'\{\s*"kernel": .*"choices": \[')
_CODE = OutputKind("a module of tuned configurations", start=_HEAD)
_LAUNCH_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")


class Tuned(Results):
    """The rows of the winners' full check, with the reference and the rivals beside them.

    Args:
        rows: Those rows.
        trials: Each configuration's row for each case. There are none if every choice was stored.
    """

    def __init__(self, rows: Iterable[Result], trials: Iterable[Result] = ()) -> None:
        super().__init__(rows)
        self.trials = Results(trials)
        self._winners = [row for row in self if row.backend == KERNEL]

    def config(self, **keys: Any) -> dict[str, Any]:
        """The configuration that won a case. The keys are those of the sweep, and `mode`: as many as tell it apart."""
        [wanted], _ = sweep_points(
            [{key: tuple(value) if isinstance(value, list) else value for key, value in keys.items()}]
        )
        known = [_keys(row) for row in self._winners]
        if odd := next((key for key in wanted if key not in known[0]), None):
            raise BadInput.unknown("key", odd, known[0])
        matching = [row for row in self._winners if all(_keys(row)[key] == value for key, value in wanted.items())]
        if not matching:
            tuned = dict.fromkeys(format_case({key: own[key] for key in wanted}) for own in known)
            raise BadInput(f"{format_case(wanted)} was not tuned; these were: {', '.join(tuned)}")
        if any(row.config != matching[0].config for row in matching):
            open_keys = [key for key in known[0] if len({hashable(_keys(row)[key]) for row in matching}) > 1]
            raise BadInput(f"several configurations won; say for which {' and '.join(open_keys) or 'setting'}")
        return dict(matching[0].config)

    def save(self, path: PathLike) -> None:
        """Writes the choices for a program that does not import opbench: as JSON, or to a `.py` file for Triton."""
        file, first = user_path(path), self._winners[0]
        if file.suffix == ".py":
            _CODE.write(file, self._module())
        elif file.suffix == ".json":
            choices = [{"case": row.case, "mode": row.mode, "config": row.config} for row in self._winners]
            _DATA.write(
                file, to_json({"kernel": first.op, "device": first.device, "choices": choices}, indent=2) + "\n"
            )
        else:
            raise BadInput(f"choices are saved to a .json or a .py file, not to {file.name}")

    def _module(self) -> str:
        configs = list(dict.fromkeys(_triton_config(row.config) for row in self._winners))
        choices = [f"({_keys(row)!r}, CONFIGS[{configs.index(_triton_config(row.config))}])" for row in self._winners]
        lines = [f'{_HEAD}"""', "", "import triton", "", f"DEVICE = {self._winners[0].device!r}"]
        for name, items in (("CONFIGS", configs), ("CHOICES", choices)):
            lines += [f"{name} = [", *(f"    {item}," for item in items), "]"]
        return "\n".join([*lines, ""])


def _keys(row: Result) -> dict[str, Any]:
    return {**row.case, "bench.mode" if "mode" in row.case else "mode": row.mode}


def _triton_config(config: dict[str, Any]) -> str:
    constants = {key: value for key, value in config.items() if key not in _LAUNCH_OPTIONS}
    options = [f"{key}={config[key]!r}" for key in _LAUNCH_OPTIONS if key in config]
    return f"triton.Config({', '.join([repr(constants), *options])})"
