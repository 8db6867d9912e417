"""The code of a sealed process: it builds one implementation, calls it on what arrives, and sends back what it left."""

import contextlib
import faulthandler
import functools
import gc
import os
import pkgutil
import time
from collections.abc import Callable
from typing import Any

import torch
from attrs import evolve

from opbench import plugins
from opbench.authoring.case import Case
from opbench.authoring.op import Implementation
from opbench.authoring.timers import Action, WallTimer
from opbench.errors import BadInput, Rejected
from opbench.model.codec import from_data
from opbench.processes.channel import Channel
from opbench.worker import result_shapes
from opbench.worker.check.bound_call import BoundCall, configured, own_gradient
from opbench.worker.check.tensors import tensors
from opbench.worker.devices import discovery, heap, torch_compile, torch_flags
from opbench.worker.hazards.conditions import TAKE_GIGABYTES, Condition
from opbench.worker.job.failures import DeviceFault, failure_of
from opbench.worker.job.untimed_calls import UntimedCalls
from opbench.worker.sealed.candidate.dispatch_trace import Trace, operator_namespaces
from opbench.worker.sealed.candidate.implementations import find_implementation
from opbench.worker.sealed.candidate.rehearsal import rehearse
from opbench.worker.sealed.candidate.tamper_checks import ClockWatch, FileGuard, Instruments, ThreadGate
from opbench.worker.sealed.protocol import shared_buffer
from opbench.worker.sealed.protocol.confinement import STACK_SIGNAL
from opbench.worker.sealed.protocol.messages import (
    MOST_HELD_BYTES,
    BuildRequest,
    CallReport,
    ReleaseReport,
    SealedCallKind,
)
from opbench.worker.sealed.protocol.tensor_codec import CannotCross, Packed, TensorLayout, Unpacker

Unpack = Callable[[TensorLayout, torch.Tensor], list[Any]]

_NO_BUFFER = torch.empty(0, dtype=torch.uint8)


class Server:
    """The state of a sealed process, with a public method for each request.

    Args:
        channel: Leads to the judge.
        progress: The pipe on which the judge learns that the process is compiling or tuning, and does not hang.
        platform: The name of the platform.
        device: The id of the device to activate.
        preload: True to do at once what most kernels' first call would wait for.
        is_spare: True if it has time to do that for the checks and the timer too.
    """

    _function: Callable[..., Any] | None
    _implementation: Implementation | None
    _unsent: tuple[Packed, BoundCall | None] | None
    _peak_memory: int | None
    _measures_memory = False

    def __init__(
        self, channel: Channel, progress: int, platform: str, device: str, preload: bool, is_spare: bool
    ) -> None:
        self._channel, self._platform = channel, discovery.activate(platform, device)
        if preload:
            self._platform.preload()
            plugins.load_group("loaders")
        self._timer = functools.cache(self._platform.timer)
        if is_spare:
            with contextlib.suppress(Exception):  # Its first job will say why.
                rehearse(self._platform)
                self._timer(self._platform.device.scopes[0])
        faulthandler.register(STACK_SIGNAL, progress, all_threads=False)
        result_shapes.ask_judge = self._result_shapes
        self._clocks = ClockWatch(self._platform, progress)
        self._instruments, self._gate = Instruments(self._platform), ThreadGate()
        self._files = FileGuard(self._instruments.note_new_code)
        self._libraries = operator_namespaces()
        self._buffer = _NO_BUFFER
        self._forget_job()

    def serve(self) -> None:
        """Answers the judge's requests until the channel closes or the device is lost."""
        channel = self._channel
        channel.send(pid=os.getpid())
        while True:
            request = channel.receive()
            ticket = request.pop("ticket")
            try:
                channel.send(ticket=ticket, **self.answer(**request))
            except DeviceFault as fault:
                channel.send(ticket=ticket, failure={"status": "crash", "reason": str(fault)})
                return

    def answer(self, request: str, **arguments: Any) -> dict[str, Any]:
        """The reply to a request, which is a failure if the code has tampered with anything."""
        try:
            try:
                answer = getattr(self, request)(**arguments)
            finally:
                self._instruments.check_unchanged()
                if self._files.refused:
                    raise Rejected(self._files.refused, code="tampering")
        except (Exception, SystemExit) as error:
            return {"failure": failure_of(error, self._platform).fields}
        return {"answer": answer}

    def build(self, job: dict[str, Any]) -> None:
        """Starts a job."""
        self._job = request = from_data(job, BuildRequest)
        os.chdir(request.scratch)
        # Candidates give their extensions the same names, and one killed in a build leaves a lock behind.
        os.environ["TORCH_EXTENSIONS_DIR"] = request.scratch
        self._files.protect(request.protected)
        torch_compile.start_case(request.scratch)
        platform = self._platform
        self._case = Case(request.params, device=platform.torch_device, mode=request.mode, platform=platform.name)
        self._pin_flags()
        if request.backend is not None:
            implementation = find_implementation(request, request.backend)
            if implementation.interpreted and request.baseline_sources is None:
                torch.set_num_threads(1)  # It is never timed, and idle threads would spin on its neighbours' cores.
            self._function, self._reset = (
                configured(implementation.build(self._case), request.config),
                implementation.reset,
            )
            self._implementation = evolve(implementation, reset=None)
            self._clocks.watch_interpreter()
        platform.synchronize()

    def open_buffer(self, address: dict[str, Any]) -> None:
        """Takes new shared memory."""
        given = from_data(address, shared_buffer.Address)
        self._buffer = shared_buffer.open_at(self._platform, given, self._channel.receive_descriptor)

    def close_buffer(self) -> None:
        """Lets go of the shared memory."""
        self._unsent, self._buffer = None, _NO_BUFFER

    def reset(self) -> None:
        """Runs the implementation's `reset`. As a request of its own, it ends before the next values exist."""
        if self._reset:
            self._reset()

    def call(
        self,
        layout: dict[str, Any],
        kind: SealedCallKind,
        condition: Any,
        move: bool,
        idle_bytes: int | None,
        large: bool,
    ) -> CallReport:
        """Makes one call. With `idle_bytes` it computes nothing and sends that much back, to time an exchange.

        A `large` call that makes its own copies of the inputs takes them straight from the buffer, and keeps nothing.
        """
        platform, self._unsent = self._platform, None
        is_flat = platform.flat_memory or platform.torch_device.type == "cpu"
        if large and (condition or kind == "guarded"):
            self.make_room()
            once = Unpacker(platform.torch_device)
            report = self._call(once.view if is_flat else once.unpack, layout, kind, condition, idle_bytes)
            if report.layout.size <= len(self._buffer):
                del once
                self.make_room()
            return report
        unpack = functools.partial(self._unpacker.unpack, move=move, shift=large and is_flat)
        with self._room() if kind in ("plain", "wall", "timed") and not condition else contextlib.nullcontext():
            report = self._call(unpack, layout, kind, condition, idle_bytes)
        if large and kind == "traced":
            platform.release_memory()  # The trace made copies.
        return report

    def make_room(self) -> None:
        """Frees all that is left of the last call."""
        self._unsent, self._unpacker = None, Unpacker(self._platform.torch_device)
        self._platform.release_memory()

    def _call(
        self, unpack: Unpack, layout: dict[str, Any], kind: SealedCallKind, condition: Any, idle_bytes: int | None
    ) -> CallReport:
        self._pin_flags()
        self._gate.shut()
        gc.disable()
        try:
            (arguments, gradients), _ = unpack(from_data(layout, TensorLayout), self._buffer)
            bind = functools.partial(self._bind, gradients, idle_bytes, is_timed=kind in ("wall", "timed"))
            account: dict[str, Any] = {}
            if condition:
                call = self._untimed.under(from_data(condition, Condition), bind, arguments)
                if condition["name"] in TAKE_GIGABYTES:
                    self._platform.release_memory()
            elif kind == "guarded":
                call = self._untimed.guarded(bind, arguments)
            else:
                call = bind(arguments)
                account = self._timed(call, kind) if kind in ("wall", "timed") else self._checked(call, kind)
            self._instruments.check_unchanged()
            packed = _pack(call)
            self._unsent = packed, call
            if packed.layout.size <= len(self._buffer):
                self.send_results()
        finally:
            gc.enable()
            self._gate.open()
        return CallReport(layout=packed.layout, recorded=self._case.recorded, **account)

    def evaluate(self, function: str, arguments: dict[str, Any], protected: list[str]) -> CallReport:
        """Calls a function that is no backend, for `call_sealed`."""
        self._files.protect(protected)
        try:
            packed = Packed(whole=pkgutil.resolve_name(function)(self._platform.torch_device, **arguments))
        except CannotCross as what:
            raise BadInput(f"a {what} cannot come out of a sealed process") from None
        self._unsent = packed, None
        if packed.layout.size <= len(self._buffer):
            self.send_results()
        return CallReport(layout=packed.layout)

    def send_results(self) -> None:
        """Copies the last results into the shared memory. The judge asks for it only if they needed more of that."""
        assert self._unsent is not None
        packed, call = self._unsent
        packed.write(self._buffer)
        if call:
            call.discard_results()
        self._platform.synchronize()

    def start_timer(self) -> None:
        """Does now what the first timed call would wait for."""
        self._timer(self._job.settings.scope)
        if self._job.settings.cache == "cold":
            self._platform.clear_cache()
        self._platform.synchronize()

    def release(self, keep_buffer: bool) -> ReleaseReport:
        """Ends a job. A little memory stays cached, since handing it back takes longer than judging a small case."""
        self._forget_job()
        if not keep_buffer:
            self._buffer = _NO_BUFFER
        if not keep_buffer or self._held_bytes() > MOST_HELD_BYTES:
            gc.collect()
            self._platform.release_memory()
        self._platform.synchronize()
        return ReleaseReport(held_bytes=self._held_bytes(), has_read_a_clock=self._clocks.read)

    def _result_shapes(self) -> result_shapes.Shapes:
        self._channel.send(question="result_shapes")
        shapes: result_shapes.Shapes = self._channel.receive()["shapes"]
        return shapes

    def _held_bytes(self) -> int:
        return int(getattr(self._platform.module, "memory_reserved", int)())

    def _forget_job(self) -> None:
        self._unpacker, self._room = Unpacker(self._platform.torch_device), heap.OwnRoom()
        self._untimed = UntimedCalls(self._platform, self._enter_measuring_memory)
        self._unsent = self._function = self._implementation = self._peak_memory = None

    def _pin_flags(self) -> None:
        torch_flags.pin(self._job.params.get("dtype"), self._job.mode)

    def _bind(
        self,
        gradients: dict[str, torch.Tensor],
        idle_bytes: int | None,
        arguments: dict[str, Any],
        *,
        is_timed: bool,
        **options: Any,
    ) -> BoundCall:
        def idle(**_: Any) -> torch.Tensor:
            return torch.empty(idle_bytes or 0, dtype=torch.uint8, device=self._platform.torch_device)

        return BoundCall(
            self._job.roles,
            self._job.mode,
            self._function or idle,
            arguments,
            lambda name, output: gradients[name] if name in gradients else torch.ones_like(output),
            implementation=self._implementation,
            # They arrive afresh for each call, and a copy would be timed.
            place_gradient=(lambda _, gradient: gradient) if is_timed else own_gradient,
            **options,
        )

    def _timed(self, call: BoundCall, kind: SealedCallKind) -> dict[str, Any]:
        settings, gate, clock = self._job.settings, self._gate, time.perf_counter_ns
        account: dict[str, Any] = {}

        def prepare() -> None:
            if self._job.mode == "bwd":
                started = clock()
                self._enter(call.reset)
                self._platform.synchronize()
                account["forward_us"] = (clock() - started) / 1000
            if settings.cache == "cold":
                self._platform.clear_cache()

        def run() -> None:
            started = clock()
            gate.open()
            try:
                call.run()
            finally:
                gate.shut()
            account["host_us"] = (clock() - started) / 1000

        call.poison_buffers()
        timer = self._timer(settings.scope) if kind == "timed" else WallTimer(self._platform.synchronize)
        return {"sample": timer.sample(prepare, run, 1)[0], **account}

    def _checked(self, call: BoundCall, kind: SealedCallKind) -> dict[str, Any]:
        if kind != "traced":
            self._measures_memory = True
            try:
                self._untimed.plain(call, probed=kind == "probed")
            finally:
                self._measures_memory = False
            return {"peak_memory_bytes": self._peak_memory}
        call.poison_buffers()
        trace = Trace(
            self._platform, self._libraries, call.outputs.arguments, allow_torch=self._job.settings.allow_torch
        )
        self._untimed.plain(call, watching=trace.recording())
        return {"torch_use": trace.torch_use(call.outputs.named())}

    def _enter(self, code: Action) -> None:
        self._gate.open()
        try:
            code()
        finally:
            self._gate.shut()

    def _enter_measuring_memory(self, code: Action) -> None:
        if self._measures_memory:  # That takes longer than most calls.
            self._peak_memory = self._platform.peak_memory(lambda: self._enter(code))
        else:
            self._enter(code)


def _pack(call: BoundCall) -> Packed:
    outputs = call.outputs
    try:
        return Packed(whole=tensors(outputs.arguments), rest=[outputs.result, outputs.gradients])
    except CannotCross as what:
        reason = f"the call gave a {what}; results must be plain tensors and numbers, which cannot compute later"
        raise Rejected(reason, code="tampering") from None
