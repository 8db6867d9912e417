"""Which devices `--device` means."""

from collections.abc import Sequence

from opbench.errors import BadInput, Unsupported
from opbench.model.catalogue import Catalogue
from opbench.model.device import Device


def choose_devices(catalogue: Catalogue, named: Sequence[str]) -> list[tuple[Device, ...]]:
    """The named devices, by model: each model gets the whole sweep, and its devices share it."""
    models: dict[str, dict[str, Device]] = {}
    for name in named or ["auto"]:
        for device in _matching(catalogue, name.lower()):
            models.setdefault(device.name, {})[device.id] = device
    return [tuple(devices.values()) for devices in models.values()]


def _matching(catalogue: Catalogue, name: str) -> list[Device]:
    present = catalogue.devices
    best = [device for device in present if device.platform == present[0].platform]
    if name in ("all", "auto"):
        return best if name == "all" else best[:1]
    if name.isdecimal():
        name = f"{best[0].id.partition(':')[0]}:{name}"
    for device in present:
        if name in (device.id, device.platform, device.id.partition(":")[0], f"{device.id}:0"):
            return [device]
    if reason := catalogue.absent_platforms.get(name):
        raise Unsupported(f"there is no {name} device: {reason}")
    error = BadInput.unknown("device", name, [device.id for device in present])
    raise BadInput(f"{error}; `opbench doctor` says why others are absent")
