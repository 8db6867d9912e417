"""`opbench list`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import opbench
from opbench import sdk
from opbench.cli.help import shown_in_help
from opbench.cli.options import json_option, plugin_option
from opbench.cli.streams import echo


@shown_in_help("opbench list", "opbench list matmul", task="Check and time kernels")
@click.command("list")
@click.argument("op", required=False)
@click.option("--dataset", multiple=True, metavar="NAME", help="Show the ops of a dataset.")
@plugin_option
@json_option
def command(op: str | None, dataset: tuple[str, ...], plugin: tuple[Path, ...], as_json: bool) -> None:
    """Show the ops, backends, plugins and devices; the ops of a dataset; or one op in full."""
    from attrs import evolve

    from opbench.model.source import dataset_of
    from opbench.sweep.request import names

    found = opbench.catalogue(plugin=plugin, dataset=[*dataset, op or "", dataset_of(op or "")])
    if op and op.lower() in found.dataset_names and all(op != known.name for known in found.ops):
        dataset, op = (*dataset, op), None
    if dataset:
        found = evolve(found, ops=tuple(found.in_datasets(names(dataset))))
    if as_json:
        echo(sdk.to_json(found.op(op) if op else _everything(found), indent=2))
    elif op:
        _show_op(found.op(op))
    elif dataset:
        _show_dataset(found.ops)
    else:
        _show_all(found)


def _everything(found: opbench.Catalogue) -> dict[str, Any]:
    ops: dict[str, list[str]] = {}
    for op in found.ops:
        for name in dict.fromkeys(backend.name for backend in op.backends):
            ops.setdefault(name, []).append(op.name)
    backends = [{"name": name, "ops": implemented} for name, implemented in ops.items()]
    return {
        "ops": found.ops,
        "datasets": found.dataset_names,
        "backends": backends,
        "plugins": found.plugins,
        "devices": found.devices,
    }


def _show_all(found: opbench.Catalogue) -> None:
    usual = [op for op in found.ops if not op.datasets]
    _section("ops", [(op.name, ", ".join(dict.fromkeys(backend.name for backend in op.backends))) for op in usual])
    sizes = {name: f"{sum(name in op.datasets for op in found.ops)} ops" for name in found.dataset_names}
    _section("datasets", list((sizes | found.datasets).items()))
    _section("devices", [(device.id, f"{device.name} ({device.platform})") for device in found.devices])
    versions = {(plugin.distribution or plugin.name, plugin.version or "") for plugin in found.plugins}
    _section("plugins", sorted(versions))
    _section("failed to load", list(found.broken_plugins.items()))


def _show_dataset(ops: Sequence[opbench.OpInfo]) -> None:
    lines = [
        (op.name, " ".join(op.modes), " ".join(op.dtypes), " ".join(dict.fromkeys(each.name for each in op.backends)))
        for op in ops
    ]
    echo(sdk.Table(("op", "modes", "dtypes", "backends"), lines).text())
    echo(sdk.count_of(len(ops), "op"))


def _show_op(op: opbench.OpInfo) -> None:
    also = f" (also {', '.join(op.aliases)})" if op.aliases else ""
    echo(f"{op.name}{also}: {op.description}\n")
    _section("signatures", [(signature, "") for signature in op.signatures.values()])
    _section("a backend's arguments", [(", ".join(op.arguments), "")] if op.arguments else [])
    parameters = []
    for name, default in op.params.items():
        notes = ["the axis, also set by seqlen"] * (name == op.axis)
        notes += [f"one of {', '.join(map(sdk.format_value, op.choices[name]))}"] if name in op.choices else []
        shown = "unset" if default is None else sdk.format_value(default)
        parameters.append((name, f"{shown}  ({'; '.join(notes)})" if notes else shown))
    _section("parameters", [*parameters, *([("dtype", ", ".join(op.dtypes))] if op.dtypes else [])])
    _section("modes", [(", ".join(op.modes), "")])
    templates = [(name, template) for name, preset in op.presets.items() for template in preset]
    _section("presets", [(name, sdk.format_case(template) or "the defaults") for name, template in templates])
    backends = []
    for backend in op.backends:
        notes = [f"on {', '.join(backend.platforms) or 'any platform'}", *filter(None, [backend.supports])]
        notes += [backend.missing] if backend.missing else ["only when named"] * (not backend.by_default)
        backends.append((backend.name, "; ".join(notes)))
    installed = {backend.name for backend in op.backends}
    absent = [(name, f"not installed: {hint}") for name, hint in op.install_hints.items() if name not in installed]
    _section("backends", backends + absent)


def _section(title: str, rows: list[tuple[str, str]]) -> None:
    if rows:
        width = max(len(name) for name, _ in rows)
        echo(title, bold=True)
        echo("".join(f"  {name:{width}}  {text}".rstrip() + "\n" for name, text in rows))
