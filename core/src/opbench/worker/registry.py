"""The ops and implementations that a worker knows: those installed, and those from sources."""

import functools
import glob
import json
import pkgutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from attrs import evolve, frozen

from opbench import plugins
from opbench.authoring.access import Access
from opbench.authoring.case import Case
from opbench.authoring.extensions import Dataset, Loader, Overlay
from opbench.authoring.features import refusing_what_it_lacks
from opbench.authoring.op import Implementation, Op
from opbench.errors import BadInput, OpbenchError, describe
from opbench.model.codec import from_data, to_json
from opbench.model.source import DATASET_LOADER, PLUGIN_LOADER, Source, dataset_of, dataset_source, is_installed
from opbench.worker.devices.torch_compile import build_compiled


class Supplied(NamedTuple):
    """An op, implementation, dataset or overlay, and where it came from."""

    item: Any
    owner: str
    source: Source | None = None
    package: str | None = None


class Registry:
    """Ops by name, each with its implementations."""

    def __init__(self, supplied: Iterable[Supplied]) -> None:
        self.supplied_ops: dict[str, Supplied] = {}
        self.supplied_implementations: dict[str, dict[tuple[str, str | None], Supplied]] = defaultdict(dict)
        supplied = list(supplied)
        overlays = [entry for entry in supplied if isinstance(entry.item, Overlay)]
        supplied = [entry for entry in supplied if isinstance(entry.item, Op | Implementation)]
        shadowed = {entry.item.name for entry in supplied if isinstance(entry.item, Op) and _may_shadow(entry.source)}
        owners: dict[object, object] = {}
        for entry in supplied:
            item = entry.item
            name = item.name if isinstance(item, Op) else item.op
            if name in shadowed and is_installed(entry.source):
                continue
            if isinstance(item, Op):
                plugins.claim(owners, name, entry.owner, f"op {name!r}")
                self.supplied_ops[name] = entry
            else:
                key = (item.backend, item.candidate)
                plugins.claim(owners, (name, key), entry.owner, f"backend {item.backend!r} of {name}")
                self.supplied_implementations[name][key] = entry
        for entry in self.supplied_ops.values():
            self._refuse_lacking_features(entry.item)
            self._add_torch_backends(entry)
            self._add_overlays(entry.item, overlays)

    @property
    def ops(self) -> dict[str, Op]:
        """The ops by name."""
        return {name: entry.item for name, entry in self.supplied_ops.items()}

    def op(self, name: str) -> Op:
        """The op with this name or alias."""
        if name in self.supplied_ops:
            found: Op = self.supplied_ops[name].item
            return found
        named = {alias: op for op in self.ops.values() for alias in op.aliases} | self.ops
        if name not in named:
            raise BadInput.unknown("op", name, named)
        return named[name]

    def implementations(self, op: str) -> list[Implementation]:
        """Those of an op, or those that wait for an op which another source defines."""
        known = self.supplied_implementations.get(op) or self.supplied_implementations[self.op(op).name]
        return [entry.item for entry in known.values()]

    def implementation(self, op: str, backend: str, candidate: str | None = None) -> Implementation:
        """One backend of an op."""
        known = self.supplied_implementations[self.op(op).name]
        if (backend, candidate) not in known:
            raise BadInput.unknown(f"backend of {op}", backend, [name for name, _ in known])
        found: Implementation = known[backend, candidate].item
        return found

    def _refuse_lacking_features(self, op: Op) -> None:
        known = self.supplied_implementations[op.name]
        for key, backend in known.items():
            if not _may_shadow(backend.source):  # A kernel file declares nothing, and is tried on what was asked.
                known[key] = backend._replace(item=refusing_what_it_lacks(op, backend.item))

    def _add_torch_backends(self, supplied: Supplied) -> None:
        op: Op = supplied.item
        known = self.supplied_implementations[op.name]
        if ("torch", None) not in known and op.reference:
            plain = Implementation(op=op.name, backend="torch", build=ReferenceBuild(op.reference))
            known["torch", None] = supplied._replace(item=plain)
        if eager := known.get(("torch", None)):
            build = functools.partial(build_compiled, eager.item.build)
            compiled = evolve(eager.item, backend="torch-compile", build=build, by_default=False)
            known.setdefault(("torch-compile", None), eager._replace(item=compiled))

    def _add_overlays(self, op: Op, overlays: Sequence[Supplied]) -> None:
        known = self.supplied_implementations[op.name]
        for entry in overlays:
            overlay: Overlay = entry.item
            if (eager := known.get(("torch", None))) and not set(overlay.datasets).isdisjoint(op.datasets):
                build = functools.partial(_build_overlaid, overlay, eager.item)
                item = evolve(eager.item, backend=overlay.backend, build=build, supports=overlay.supports)
                known.setdefault((overlay.backend, None), entry._replace(item=evolve(item, by_default=False)))


def _build_overlaid(overlay: Overlay, eager: Implementation, case: Case) -> Callable[..., Any]:
    return overlay.wrap(case, eager.build(case))


@frozen
class ReferenceBuild:
    """The `build` of a `torch` backend that is just the op's reference."""

    reference: Callable[..., Any]

    def __call__(self, case: Case) -> Callable[..., Any]:
        return self.reference


def registry(sources: Sequence[Source] = ()) -> Registry:
    """What is installed, with what `sources` supply."""
    return _registry(tuple(map(to_json, sources)))


@functools.cache
def datasets() -> dict[str, Supplied]:
    """The installed datasets that are loaded on demand, by name."""
    found = [entry for entry in _installed() if isinstance(entry.item, Dataset)]
    owners: dict[object, object] = {}
    for entry in found:
        plugins.claim(owners, entry.item.name, entry.owner, f"dataset {entry.item.name!r}")
    return {entry.item.name: entry for entry in found}


def installed_plugins() -> tuple[plugins.LoadedPlugin, ...]:
    """The op packs and the vendors' packages."""
    return (*plugins.load_group("ops", "ops", "implementations"), *vendor_plugins())


def vendor_plugins() -> tuple[plugins.LoadedPlugin, ...]:
    """The vendors' packages."""
    return plugins.load_group("vendors", "implementations", "platforms")


def declared_access(platform: str) -> list[Access]:
    """What the vendors' packages say that processes need on a platform."""
    return [access for access in _declared() if access.platform == platform]


def platforms_with_device_files() -> set[str]:
    """The platforms that seem to have a device, told without starting their runtime."""
    return {access.platform for access in _declared() if any(map(glob.glob, access.devices))}


def preloads(platform: str) -> list[Callable[[], object]]:
    """The slow starts of a platform's compilers, which need no device."""
    return [pkgutil.resolve_name(access.preload) for access in declared_access(platform) if access.preload]


def _declared() -> list[Access]:
    return [each for plugin in plugins.load_group("vendors", "access") for each in plugin.supplied.get("access", ())]


@functools.lru_cache(maxsize=32)
def _registry(sources: tuple[str, ...]) -> Registry:
    implemented = (entry.item for source in sources for entry in _load(source))
    needed = {dataset_of(item.op) for item in implemented if isinstance(item, Implementation)} & datasets().keys()
    sources += tuple(to_json(dataset_source(name)) for name in sorted(needed))
    return Registry([*_installed(), *(entry for source in dict.fromkeys(sources) for entry in _load(source))])


@functools.cache
def _installed() -> list[Supplied]:
    return [
        Supplied(item, owner, package=plugin.entry_point.module.partition(".")[0])
        for plugin, owner in ((entry, str(entry)) for entry in installed_plugins())
        for kind in ("ops", "implementations")
        for item in plugin.supplied.get(kind, ())
    ]


@functools.lru_cache(maxsize=1024)
def _load(described: str) -> list[Supplied]:
    source = from_data(json.loads(described), Source)
    if source.loader != DATASET_LOADER:
        owner = source.files[0] if source.files else f"the {source.loader} loader"
        items = _loaded(owner, functools.partial(plugins.extension(Loader, source.loader).load, source))
        return [Supplied(item, owner, source) for item in items]
    if (name := source.args["name"]) not in datasets():
        raise BadInput.unknown("dataset", name, datasets())
    dataset = datasets()[name]
    return [dataset._replace(item=item, source=source) for item in _loaded(dataset.owner, dataset.item.load)]


def _loaded(owner: str, load: Callable[[], Iterable[Any]]) -> list[Any]:
    try:
        with plugins.loading(owner):
            items = list(load())
    except OpbenchError:
        raise
    except (Exception, SystemExit) as error:
        raise BadInput(f"{owner} failed to load: {describe(error)}") from error
    if odd := [item for item in items if not isinstance(item, Op | Implementation | Overlay)]:
        raise BadInput(f"{owner} gave a {type(odd[0]).__name__}, which is neither an Op nor an Implementation")
    return items


def _may_shadow(source: Source | None) -> bool:
    """A kernel file called softmax.py is not a second plugin claiming the op `softmax`."""
    return source is not None and source.loader not in (PLUGIN_LOADER, DATASET_LOADER)
