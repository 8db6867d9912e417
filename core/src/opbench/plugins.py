"""Finds plugins through entry points. pluggy's untyped results stay in this file."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING, Any, NamedTuple

import pluggy

from opbench import hookspecs
from opbench.errors import BadInput, describe

if TYPE_CHECKING:
    from opbench.model.catalogue import PluginInfo

PARENT_KINDS = ("metrics", "reporters", "commands", "importers", "executors")


class Loaded(NamedTuple):
    """What one plugin supplied, by hook, or why it supplied nothing."""

    name: str
    entry_point: EntryPoint
    supplied: dict[str, list[Any]]
    error: str | None = None

    def __str__(self) -> str:
        """The plugin as messages name it. Slow, since it parses the package's metadata."""
        distribution = self.entry_point.dist
        return f"{self.name} ({distribution.name})" if distribution else self.name


def call_hooks(plugin: object, kinds: Iterable[str]) -> dict[str, list[Any]]:
    """What one module yields from each `opbench_<kind>` hook."""
    manager = pluggy.PluginManager("opbench")
    manager.add_hookspecs(hookspecs)
    manager.register(plugin)
    manager.check_pending()
    answers = {kind: getattr(manager.hook, f"opbench_{kind}")() for kind in kinds}
    return {kind: [item for items in answer for item in items] for kind, answer in answers.items()}


@functools.cache
def load_group(group: str, *kinds: str) -> tuple[Loaded, ...]:
    """Every plugin of `opbench.<group>`. One that fails keeps its reason, and the rest go on."""
    loaded = []
    for entry_point in sorted(_entry_points().select(group=f"opbench.{group}"), key=lambda each: each.name):
        try:
            supplied = call_hooks(entry_point.load(), kinds or (group,))
        except (Exception, SystemExit) as error:
            loaded.append(Loaded(entry_point.name, entry_point, {}, describe(error)))
        else:
            loaded.append(Loaded(entry_point.name, entry_point, supplied))
    return tuple(loaded)


@functools.cache
def extensions(kind: str) -> dict[str, Any]:
    """The installed `metrics`, `reporters`, `loaders`, `importers` or `executors`, by name."""
    found: dict[str, Any] = {}
    owners: dict[object, object] = {}
    for plugin in load_group(kind):
        if plugin.error:
            warn_broken(plugin, plugin.error)
        for item in plugin.supplied.get(kind, ()):
            claim(owners, item.name, plugin, f"{kind.removesuffix('s')} {item.name!r}")
            found[item.name] = item
    return found


def extension(kind: str, name: str) -> Any:
    """One of `extensions(kind)`, or the error that names the nearest."""
    known = extensions(kind)
    if name not in known:
        raise BadInput.unknown(kind.removesuffix("s"), name, known)
    return known[name]


def claim(owners: dict[object, object], key: object, owner: object, what: str) -> None:
    """Records who supplies `key`, and refuses a second supplier."""
    if key in owners:
        raise BadInput(f"two plugins supply the {what}: {owners[key]} and {owner}; remove one")
    owners[key] = owner


def plugin_info(plugin: Loaded) -> PluginInfo:
    from opbench.model.catalogue import PluginInfo  # attrs is not needed for `--help`.

    distribution = plugin.entry_point.dist
    return PluginInfo(
        name=plugin.name,
        group=plugin.entry_point.group,
        distribution=distribution.name if distribution else None,
        version=distribution.version if distribution else None,
        error=plugin.error,
    )


def warn_broken(owner: object, error: str) -> None:
    from opbench.logs import log  # structlog takes a third of the time allowed for `--help`.

    log.warning(f"the plugin {owner} failed to load: {error}")


@functools.cache
def _entry_points() -> Any:
    """One scan of the installed packages serves every group."""
    return entry_points()
