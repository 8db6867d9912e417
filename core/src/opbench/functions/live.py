"""Plans the jobs of functions that this process holds, and gets them to where they run."""

import contextlib
import hashlib
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from attrs import frozen

from opbench.engine.code_hashes import last_written, library_files
from opbench.engine.engine import IN_PROCESS, ask_worker, lasting_engine
from opbench.errors import BadInput, OpbenchError, describe
from opbench.functions.sweep import function_jobs, modes_of, one_device, settings_grid, sweep_points
from opbench.logs import log
from opbench.model.codec import to_data
from opbench.model.device import Device
from opbench.model.functions import KERNEL, REFERENCE, FunctionSpec
from opbench.model.job import Job
from opbench.model.source import FUNCTIONS_LOADER, Source, file_digest
from opbench.model.values import Names
from opbench.processes.child import start_server
from opbench.sweep.points import Points
from opbench.worker.catalogue import device_catalogue
from opbench.worker.check import tensors
from opbench.worker.devices.heap import reuse_temporaries
from opbench.worker.devices.triton_interpreter import interpreting_triton
from opbench.worker.functions import payload
from opbench.worker.functions.bundle import Bundle
from opbench.worker.functions.fingerprint import Fingerprint, is_users
from opbench.worker.functions.inputs import generators_kept
from opbench.worker.functions.survey import survey

Function = Callable[..., Any]


@frozen(eq=False)
class Call:
    """The arguments that `check` and `tune` share."""

    kernel: Function
    reference: Function
    arguments: tuple[Any, ...]
    inputs: Function | None
    sweep: Points | None
    mode: Names
    rivals: Mapping[str, Function] | None
    limits: Mapping[str, str] | None
    name: str | None
    device: str | torch.device | None
    tf32: bool
    settings: Mapping[str, Any]
    autotuner: Any = None


@contextlib.contextmanager
def planned(call: Call) -> Iterator[tuple[list[Job], str | None]]:
    """The call's jobs and the executor for them, which can run them within the block."""
    bundle = _bundle(call)
    start_server()
    (points, dtype_keys), grid, modes = sweep_points(call.sweep), settings_grid(call.settings), modes_of(call.mode)
    found = payload.fingerprint_of(bundle)
    packages = {name.partition(".")[0] for name, module in found.modules.items() if payload.is_importable(module)}
    imported = [file for name in sorted(found.libraries | packages) for file in library_files(name)]
    spec = FunctionSpec(
        name=call.name or _name(call),
        rivals=tuple(call.rivals or ()),
        limits={str(hazard): str(why) for hazard, why in (call.limits or {}).items()},
        code=hashlib.sha256(found.sha256.encode() + b"".join(map(file_digest, imported))).hexdigest(),
        keys=tuple(points[0]),
        dtype_keys=dtype_keys,
    )
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))  # Its tensors would show neither changes nor gradients.
        engine = stack.enter_context(lasting_engine())
        engine.close_if_older(last_written(imported))
        devices = _devices(call)
        device = torch.device(devices[0].id)
        if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
            raise BadInput("`torch.autocast` around a check does not reach its jobs; use it within the functions")
        if device.type == "cpu":  # As in the worker, or what wins there may lose in the caller's program.
            reuse_temporaries()
        stack.enter_context(generators_kept(device))
        path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="opbench-"))) / "functions.pt"
        # Before the reference runs here, and perhaps fills a cache of its own.
        is_sent = engine.executor().name != IN_PROCESS and _send(bundle, path, found, spec.name, devices[0])
        spec, cases = survey(bundle, spec, points, devices[0].id, tf32=call.tf32)
        if "bwd" in "".join(modes) and _has_weights(call.kernel) and not bundle.shared_weights():
            log.warning("the gradients of parameters are not checked: not every module has those of the reference")
        stack.enter_context(_as_for_workers(devices[0]) if is_sent else payload.held_payload(bundle, path))
        source = Source(FUNCTIONS_LOADER, to_data(spec), found.files, payload=str(path))
        yield function_jobs(source, cases, modes, grid, devices), None if is_sent else IN_PROCESS


def _bundle(call: Call) -> Bundle:
    rivals = call.rivals or {}
    if not isinstance(rivals, Mapping) or not all(isinstance(name, str) and name for name in rivals):
        raise BadInput("`rivals` takes a dict from names to functions")
    if taken := {KERNEL, REFERENCE} & rivals.keys():
        raise BadInput(
            f"a rival cannot be called {min(taken)}: the kernel's rows are `kernel`, the reference's `torch`"
        )
    if not isinstance(call.limits or {}, Mapping):
        raise BadInput("`limits` takes a dict from hazards to why the kernel does not withstand them")
    if (call.inputs is None) != bool(call.arguments):
        raise BadInput("give either the arguments, after the reference, or a function that makes them as `inputs`")
    if call.inputs is None and call.sweep is not None:
        raise BadInput("`sweep` needs `inputs`, a function that makes the arguments from its keys")
    callables = {REFERENCE: call.reference, KERNEL: call.kernel, **rivals}
    return Bundle(callables=callables, arguments=call.arguments, make=call.inputs, autotuner=call.autotuner)


def _name(call: Call) -> str:
    for function in (call.kernel, call.reference):
        function = getattr(function, "func", function)
        owner = getattr(function, "__self__", None)
        name = owner.__name__ if isinstance(owner, type) else getattr(function, "__name__", type(function).__name__)
        if name.isidentifier():
            return str(name)
    return "function"


def _has_weights(function: Function) -> bool:
    return isinstance(function, torch.nn.Module) and any(weight.requires_grad for weight in function.parameters())


def _devices(call: Call) -> tuple[Device, ...]:
    """Those that were asked for, or that the given tensors are on, or else the best one present."""
    places = [tensor.device for tensor in tensors.tensors(call.arguments).values()]
    device = call.device or min(places, key=lambda place: place.type == "cpu", default=None)
    return one_device(device_catalogue(), None if device is None else str(device))


def _as_for_workers(device: Device) -> contextlib.AbstractContextManager[Any]:
    """The environment that workers start in."""
    return interpreting_triton(when=device.platform == "cpu")


def _send(bundle: Bundle, path: Path, found: Fingerprint, name: str, device: Device) -> bool:
    """Writes the bundle for a worker. False, with a warning, if a worker would not run what this process holds."""
    with _as_for_workers(device):
        obstacle = _save(bundle, path, found) or _try_in_worker(path, found)
    if obstacle:
        log.warning("{name} runs in this process, which a fault would end: {why}", name=name, why=obstacle)
    return not obstacle


def _save(bundle: Bundle, path: Path, found: Fingerprint) -> str | None:
    try:
        payload.save_payload(bundle, path, found.modules.values())
    except Exception as error:
        return f"it cannot be pickled ({describe(error)})"
    return None


def _try_in_worker(path: Path, found: Fingerprint) -> str | None:
    """Why a worker would not run the code that this process holds, if it would not."""
    ours, loaded = found.state(), list(filter(is_users, found.late_imports))
    try:
        theirs = ask_worker("opbench.worker.functions.payload:payload_state", path=str(path), modules=loaded)
    except OpbenchError as error:
        return f"a worker cannot load it ({error})"
    is_same = all(theirs.get(place, digest) == digest for place, digest in ours.items())
    return None if is_same else "a worker would import other code or values than it has here"
