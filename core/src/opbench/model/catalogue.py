"""What is installed, as plain data that a worker reports to the parent."""

from collections.abc import Iterable
from typing import Any

from attrs import field, frozen

from opbench.errors import BadInput
from opbench.model.device import Device
from opbench.model.settings import Mode
from opbench.model.source import Source
from opbench.model.values import choice


@frozen(kw_only=True)
class BackendInfo:
    """An `Implementation` without its code."""

    name: str
    plugin: str
    platforms: tuple[str, ...] = ()
    platform_hint: str = ""
    missing: str = ""
    supports: str = ""
    by_default: bool = True
    candidate: str | None = None
    space: Any = None
    source: Source | None = None
    package: str | None = None

    def runs_on(self, platform: str) -> bool:
        """Whether it can run on a platform."""
        return not self.platforms or platform in self.platforms


@frozen(kw_only=True)
class OpInfo:
    """An `Op` without its code, and with its backends. The fields that are not listed here are those of `Op`.

    Args:
        plugin: The plugin that supplies it.
        arguments: The keywords that its reference names, and so those that a backend gets.
        modes: The passes that it has.
        default_modes: Those that run where none is named.
        backends: Its implementations, without their code.
        source: Where it comes from, if it is not installed.
        package: The name that imports its plugin's package, if it is installed.
    """

    name: str
    plugin: str
    description: str = ""
    signatures: dict[str, str] = field(factory=dict)
    arguments: tuple[str, ...] = ()
    params: dict[str, Any] = field(factory=dict)
    dtypes: tuple[str, ...] = ()
    modes: tuple[Mode, ...] = ("fwd",)
    default_modes: tuple[Mode, ...] = ("fwd",)
    choices: dict[str, list[Any]] = field(factory=dict)
    signed: tuple[str, ...] = ()
    presets: dict[str, list[dict[str, Any]]] = field(factory=dict)
    axis: str | None = None
    aliases: tuple[str, ...] = ()
    key_aliases: dict[str, str] = field(factory=dict)
    ignored_keys: tuple[str, ...] = ()
    datasets: tuple[str, ...] = ()
    baseline: str = "torch"
    install_hints: dict[str, str] = field(factory=dict)
    backends: tuple[BackendInfo, ...] = ()
    source: Source | None = None
    package: str | None = None


@frozen(kw_only=True)
class PluginInfo:
    """One entry point. `error` says why it did not load."""

    name: str
    group: str
    distribution: str | None = None
    version: str | None = None
    error: str | None = None


@frozen(kw_only=True)
class Catalogue:
    """The ops, plugins and devices that workers on this machine see. The best device comes first.

    Args:
        ops: The ops, with their backends.
        datasets: The description of each dataset whose ops are listed only when it is asked for, by name.
        plugins: The entry points, loaded or not.
        devices: The devices present.
        absent_platforms: Why each installed platform that found no device found none.
        busy_devices: The ids of the devices that other programs are using.
    """

    ops: tuple[OpInfo, ...] = ()
    datasets: dict[str, str] = field(factory=dict)
    plugins: tuple[PluginInfo, ...] = ()
    devices: tuple[Device, ...] = ()
    absent_platforms: dict[str, str] = field(factory=dict)
    busy_devices: tuple[str, ...] = ()

    @property
    def broken_plugins(self) -> dict[str, str]:
        """Why each plugin that did not load failed, by its name and distribution."""
        return {f"{plugin.name} ({plugin.distribution})": plugin.error for plugin in self.plugins if plugin.error}

    @property
    def dataset_names(self) -> list[str]:
        """The names of all datasets, loaded or not."""
        return sorted({*self.datasets, *(name for op in self.ops for name in op.datasets)})

    def in_datasets(self, names: Iterable[str]) -> list[OpInfo]:
        """The ops of these datasets.

        Args:
            names: Their names, in any letter case.
        """
        wanted = {choice("dataset", name, self.dataset_names) for name in names}
        return [op for op in self.ops if wanted.intersection(op.datasets)]

    def op(self, name: str) -> OpInfo:
        """The op with this name or alias, in any letter case."""
        named = {alias: op for op in self.ops for alias in op.aliases} | {op.name: op for op in self.ops}
        found = named.get(name) or {key.lower(): op for key, op in named.items()}.get(name.lower())
        if found is None:
            raise BadInput.unknown("op", name, named)
        return found
