"""Accounts for a step that can be repeated: it is timed, profiled and described in separate runs."""

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from attrs import evolve

from opbench.errors import BadInput, OpbenchError, Unsupported, describe
from opbench.model.source import Source
from opbench.model.values import user_path
from opbench.recording.captured import Capture
from opbench.recording.clock import platform_of, time_steps
from opbench.recording.device_record import profiling, with_shapes_of
from opbench.recording.recorder import Recorder
from opbench.worker.loaders import import_file

Step = Callable[[], object]

_CLOCK_SECONDS = 0.5
_PROFILES = 3
_MOST_BUSY = 1.1
"""Of the step by the clock. A CPU that seems busier was profiled while its machine was slow."""


def load_step(named: str) -> tuple[torch.nn.Module, Step]:
    """Calls the function that `FILE.py:FUNCTION` names, and gives the model and the step that it returns."""
    file, _, name = named.rpartition(":")
    if not (file and name.isidentifier()):
        raise BadInput(f"{named} must be FILE.py:FUNCTION, where the function returns (model, step)")
    if not (path := user_path(file)).is_file():
        raise BadInput(f"there is no script {path}")
    functions = vars(_run(str(path), lambda: import_file(path)))
    if not callable(functions.get(name)):
        raise BadInput.unknown(f"function in {path}", name, [key for key in functions if callable(functions[key])])
    match _run(named, functions[name]):
        case (torch.nn.Module() as model, step) if callable(step):
            return model, step
    raise BadInput(f"{named} must return (model, step): a torch module, and a function that runs one step of it")


def capture_step(
    model: torch.nn.Module,
    step: Step,
    sources: Sequence[Source] = (),
    *,
    keep_inputs: bool = False,
    rewind: Callable[[], object] = lambda: None,
) -> Capture:
    """What one warm step calls, with its account.

    Args:
        model: The model.
        step: Runs one step of it.
        sources: Further ops to match.
        keep_inputs: True to keep the inputs of each case's first call.
        rewind: Called before each profiled or described run, so that all see the same values.
    """
    capture = functools.partial(_capture_once, model, step, sources, keep_inputs, rewind)
    account = (captured := capture()).account
    assert account is not None
    is_disturbed = account.device == "cpu" and account.busy_us > _MOST_BUSY * (account.clock_us or 0)
    return capture() if is_disturbed else captured


def _capture_once(
    model: torch.nn.Module, step: Step, sources: Sequence[Source], keep_inputs: bool, rewind: Callable[[], object]
) -> Capture:
    def run() -> None:
        run_step(step)

    def warm_up() -> None:
        rewind()
        run()

    def profiled(*, shapes: bool) -> tuple[float, list[Any]]:
        warm_up()
        with profiling(shapes=shapes) as events:
            started = time.perf_counter()
            run()
            seconds = time.perf_counter() - started
        return seconds, events

    on_cpu = all(weight.is_cpu for weight in model.parameters())
    if on_cpu:
        platform_of(torch.device("cpu"))  # Freed memory is kept from here on.
    run()
    # Whatever else the machine does can only lengthen a step, so the quickest is the truest.
    _, profile = min((profiled(shapes=not on_cpu) for _ in range(_PROFILES)), key=lambda pair: pair[0])
    if on_cpu:
        # To record shapes keeps freed memory from reuse, and the faults of new pages would count as the ops' time.
        profile = with_shapes_of(profiled(shapes=True)[1], profile)
    warm_up()
    with Recorder(sources, keep_inputs).recording(model, profile) as captured:
        run()
    if captured.account is None:
        raise Unsupported("the step did no work on a device; it must run the model, in the thread that calls it")
    platform = platform_of(torch.device(captured.account.device))
    platform.after_profiling()
    (timing,) = time_steps(run, [contextlib.nullcontext], platform, budget=_CLOCK_SECONDS)
    captured.account = evolve(captured.account, clock_us=timing.median_us)
    return captured


def run_step(step: Step) -> Any:
    """Runs a step, and words any failure as the step's."""
    return _run("the step", step)


def _run(what: str, function: Callable[[], Any]) -> Any:
    try:
        return function()
    except (Exception, SystemExit) as error:
        raise OpbenchError(f"{what} failed: {describe(error)}") from error
