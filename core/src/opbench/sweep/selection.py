"""Holds a request against the catalogue: which ops, grids, modes and backends it means."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from attrs import frozen

from opbench.errors import BadInput
from opbench.logs import log
from opbench.model import values
from opbench.model.catalogue import BackendInfo, Catalogue, OpInfo
from opbench.model.device import Device
from opbench.model.settings import MODES, Mode
from opbench.sweep.grid import MOST_JOBS, Grid, Key, known_keys, meaning, parts
from opbench.sweep.request import Entry, Request, names

_DEFAULT_PRESETS = ("smoke", "standard")
_DTYPE = Key("setting", "dtype")


@frozen(kw_only=True)
class Block:
    """The jobs of one grid on one model of device, not yet expanded."""

    op: OpInfo
    grid: Grid
    modes: tuple[Mode, ...]
    backends: tuple[BackendInfo | str, ...]
    """A bare name is a backend that was asked for and that the op does not have."""
    devices: tuple[Device, ...]
    suite: str | None = None

    @property
    def size(self) -> int:
        return self.grid.size * len(self.modes) * len(self.backends)


def select(
    requests: Sequence[Request],
    overrides: Mapping[str, Any],
    catalogue: Catalogue,
    models: Sequence[tuple[Device, ...]],
) -> list[Block]:
    """The requests' blocks. `overrides` win over an entry's keys, which win over its request's."""
    chosen = [(request, entry, catalogue.op(entry.op)) for request in requests for entry in request.entries]
    ops = list({op.name: op for _, _, op in chosen}.values())
    for keys in (*(request.keys for request in requests), overrides):
        _check_pass_name(keys, ops)
        _require_known_keys(keys, ops)
    blocks = []
    for request, entry, op in chosen:
        _check_pass_name(entry.keys, [op])
        shared, forced = (Grid.of(op, _known_to(op, keys)) for keys in (request.keys, overrides))
        given = shared.under(Grid.of(op, entry.keys)).under(forced)
        modes = tuple(dict.fromkeys(values.choice("mode", mode, MODES) for mode in entry.modes or request.modes))
        for devices in models:
            backends = _backends(op, entry.backends or request.backends, devices[0].platform, catalogue)
            blocks += [
                Block(
                    op=op,
                    grid=grid.under(given),
                    modes=modes or op.default_modes,
                    backends=backends,
                    devices=devices,
                    suite=request.suite,
                )
                for grid in _preset_grids(op, entry, request, given, devices[0], ops)
            ]
    if (size := sum(block.size for block in blocks)) > MOST_JOBS:
        raise BadInput(f"this sweep has {size:,} jobs, and the limit is {MOST_JOBS:,}; split it or drop an axis")
    _require_offered_dtypes(blocks)
    for name in sorted({key.name for block in blocks for key in block.grid.keys if key.kind == "ignored"}):
        log.warning("{name} has no effect in opbench", name=name)
    return blocks


def _check_pass_name(keys: Mapping[str, Any], ops: Sequence[OpInfo]) -> None:
    """A `mode` that names no pass has stayed a key, in case an op has such a parameter."""
    for key, value in keys.items():
        if key.lower() == "mode" and not any(meaning(op, key) for op in ops):
            for name in names(value):
                values.choice("mode", name, MODES)


def _require_known_keys(keys: Iterable[str], ops: Sequence[OpInfo]) -> None:
    for key in keys:
        if not any(_known_to(op, {key: None}) for op in ops):
            unknown = (part for part in parts(key) if not any(meaning(op, part) for op in ops))
            raise BadInput.unknown("key", next(unknown, key), [name for op in ops for name in known_keys(op)])


def _known_to(op: OpInfo, keys: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if all(meaning(op, part) for part in parts(key))}


def _preset_grids(
    op: OpInfo, entry: Entry, request: Request, given: Grid, device: Device, ops: Sequence[OpInfo]
) -> list[Grid]:
    presets = entry.presets or request.presets
    if not presets:
        if any(key.kind == "parameter" for key in given.keys):
            return [Grid()]
        presets = ("smoke" if device.platform == "cpu" else "standard",)
    offered = [*_DEFAULT_PRESETS, *(name for other in ([op] if entry.presets else ops) for name in other.presets)]
    grids = []
    for typed in presets:
        name = values.choice("preset", typed, offered)
        if name in op.presets:
            grids += [Grid.of(op, template) for template in op.presets[name]]
        elif name in _DEFAULT_PRESETS:
            grids.append(Grid())
        else:
            log.warning("{op} has no preset {preset}, and is left out", op=op.name, preset=name)
    return grids


def _backends(op: OpInfo, named: Sequence[str], platform: str, catalogue: Catalogue) -> tuple[BackendInfo | str, ...]:
    if not named:
        usual = [backend for backend in op.backends if backend.by_default]
        # With none that runs here, unsupported rows say why.
        return tuple([backend for backend in usual if backend.runs_on(platform)] or usual)
    known = {name for other in catalogue.ops for name in (*(b.name for b in other.backends), *other.install_hints)}
    chosen: list[BackendInfo | str] = []
    for typed in named:
        name = typed if typed in known else values.choice("backend", typed, sorted(known))
        chosen += [backend for backend in op.backends if backend.name == name] or [name]
    return tuple(chosen)


def _require_offered_dtypes(blocks: Sequence[Block]) -> None:
    offered = {dtype for block in blocks for dtype in block.op.dtypes}
    for block in blocks:
        asked = (point[_DTYPE] for axis in block.grid.axes for point in axis if _DTYPE in point)
        if unused := next((dtype for dtype in asked if dtype not in offered), None):
            raise BadInput.unknown(f"dtype for {block.op.name}", unused, block.op.dtypes)
