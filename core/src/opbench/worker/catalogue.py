"""Answers the parent's questions about ops, which live only in workers."""

from collections.abc import Mapping, Sequence
from typing import Any

from attrs import evolve

from opbench.authoring.op import Op
from opbench.errors import BadCase, BadInput, OpbenchError, describe
from opbench.model.catalogue import BackendInfo, Catalogue, OpInfo
from opbench.model.parameters import as_stored, as_used
from opbench.model.settings import MODES
from opbench.model.source import Source
from opbench.plugins import plugin_info
from opbench.worker.devices import discovery
from opbench.worker.functions.arguments import keyword_names
from opbench.worker.registry import Registry, datasets, installed_plugins, registry


def catalogue(sources: Sequence[Source]) -> Catalogue:
    """What is installed and what `sources` supply, as plain data."""
    known = registry(sources)
    for name, implementations in known.supplied_implementations.items():
        if name not in known.supplied_ops and (
            stray := next((entry for entry in implementations.values() if entry.source), None)
        ):
            raise BadInput(f"{stray.owner} implements an {BadInput.unknown('op', name, known.supplied_ops)}")
    ops = tuple(_op_info(known, name) for name in known.supplied_ops)
    described = {name: entry.item.description for name, entry in datasets().items()}
    return evolve(device_catalogue(), ops=ops, datasets=described, plugins=tuple(map(plugin_info, installed_plugins())))


def device_catalogue() -> Catalogue:
    """The devices alone, for which no op pack is loaded."""
    devices, absent = discovery.detect()
    return Catalogue(
        devices=devices,
        absent_platforms=absent,
        busy_devices=tuple(device.id for device in devices if discovery.platforms()[device.platform].is_busy(device)),
    )


def resolve(op: Op, case: Mapping[str, Any]) -> dict[str, Any]:
    """A case as rows store it: derived defaults filled in, later parameters left out at their default."""
    try:
        resolved = as_stored({**case, **op.resolve(as_used(case))} if op.resolve else case)
    except BadCase as error:
        raise BadCase(f"{op.name}: {error}") from None
    except OpbenchError:
        raise
    except Exception as error:
        raise BadCase(f"{op.name} cannot resolve the case {dict(case)}: {describe(error)}") from error
    return {
        name: value
        for name, value in resolved.items()
        if name not in op.added_params or value != as_stored(op.params[name])
    }


def _op_info(known: Registry, name: str) -> OpInfo:
    op, owner, source, package = known.supplied_ops[name]
    backends = [
        BackendInfo(
            name=item.backend,
            plugin=supplier,
            platforms=item.platforms,
            platform_hint=item.platform_hint,
            missing=item.missing,
            supports=item.supports,
            by_default=item.by_default,
            candidate=item.candidate,
            space=as_stored(item.space),
            source=origin,
            package=backend_package,
        )
        for item, supplier, origin, backend_package in known.supplied_implementations[name].values()
    ]
    return OpInfo(
        name=name,
        plugin=owner,
        description=op.description,
        signatures=dict(op.signatures),
        arguments=tuple(keyword_names(op.reference)) if op.reference and not op.signatures else (),
        params=as_stored(op.params),
        dtypes=op.dtypes,
        modes=MODES if op.differentiable else ("fwd",),
        default_modes=("fwd", "bwd") if op.differentiable and op.both_passes else ("fwd",),
        choices=as_stored(op.choices),
        signed=op.signed,
        presets={
            key: as_stored([preset] if isinstance(preset, Mapping) else preset) for key, preset in op.presets.items()
        },
        axis=op.axis,
        aliases=op.aliases,
        key_aliases=dict(op.key_aliases),
        ignored_keys=op.ignored_keys,
        datasets=op.datasets,
        baseline=op.baseline,
        install_hints=dict(op.install_hints),
        backends=tuple(
            sorted(backends, key=lambda info: (info.name != op.baseline, not info.name.startswith("torch")))
        ),
        source=source,
        package=package,
    )
