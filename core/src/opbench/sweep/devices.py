"""Which devices `--device` means."""

from collections.abc import Iterable, Sequence

from opbench.errors import BadInput, Unsupported
from opbench.files.locks import is_locked, reserve
from opbench.model.catalogue import Catalogue
from opbench.model.device import Device
from opbench.sweep.request import names


def choose_devices(catalogue: Catalogue, named: Sequence[str | Device]) -> list[tuple[Device, ...]]:
    """The named devices, by model: each model gets the whole sweep, and its devices share it."""
    models: dict[str, dict[str, Device]] = {}
    for name in named or ["auto"]:
        for device in [name] if isinstance(name, Device) else _matching(catalogue, name.lower()):
            models.setdefault(device.name, {})[device.id] = device
    return [tuple(devices.values()) for devices in models.values()]


def device_names(given: str | Device | Iterable[str | Device] | None) -> list[str | Device]:
    """Names from texts such as `0,1`. A `Device`, which may be another machine's, stands for itself."""
    parts = [given] if isinstance(given, str | Device) or not isinstance(given, Iterable) else given
    return [name for part in parts for name in ([part] if isinstance(part, Device) else names(part))]


def _matching(catalogue: Catalogue, name: str) -> list[Device]:
    present = catalogue.devices
    best = [device for device in present if device.platform == present[0].platform]
    if name in ("all", "auto"):
        return best if name == "all" else [_idlest(best, catalogue.busy_devices)]
    if name.isdecimal():
        name = f"{best[0].id.partition(':')[0]}:{name}"
    # A platform's own name goes first, since a simulated device may have the host's id.
    for device in sorted(present, key=lambda device: device.platform != name):
        if name in (device.id, device.platform, device.id.partition(":")[0], f"{device.id}:0"):
            return [device]
    if reason := catalogue.absent_platforms.get(name):
        raise Unsupported(f"there is no {name} device: {reason}")
    error = BadInput.unknown("device", name, [device.id for device in present])
    raise BadInput(f"{error}; `opbench doctor` says why others are absent")


def _idlest(devices: Sequence[Device], busy: Sequence[str]) -> Device:
    """Always of the first one's model, since results from another would match no baseline."""
    alike = [device for device in devices if device.name == devices[0].name]
    if len(alike) == 1:
        return alike[0]
    alike.sort(key=lambda device: (is_locked(device), device.id in busy))
    return next((device for device in alike if device.id not in busy and reserve(device)), alike[0])
