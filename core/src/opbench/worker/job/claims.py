"""A worker's claims on a device that it shares with others, while they compile ahead."""

import contextlib
import functools
import math
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from attrs import evolve

from opbench.authoring.platform import Platform
from opbench.model.job import Claim

_WORTH_RELEASING = 2**30
"""Freeing memory, and getting it again, stalls every process on the device."""


class Claims:
    """What a worker holds of its device. `ask` returns once the parent has granted a claim.

    Outside `shared`, the worker has the whole device, and nothing is asked for.
    """

    def __init__(self, platform: Platform, ask: Callable[[Claim], None]) -> None:
        self._platform, self._ask = platform, ask
        self._held: Claim | None = None
        self._is_watching = self._is_changing = False
        self._lock = threading.RLock()  # An autotuner may time in threads of its own.

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        """Within it, code that is about to time something first waits until it has the device to itself."""
        if not self._is_watching:
            self._is_watching = True
            # An autotuner records an event, or waits for the device before it reads the host's clock.
            module = self._platform.module
            waits = [(owner, "synchronize") for owner in (module, torch.accelerator, getattr(module, "Stream", None))]
            for owner, name in [(getattr(module, "Event", None), "record"), *waits]:
                if hasattr(owner, name):
                    setattr(owner, name, self._alone(getattr(owner, name)))
        self._held = Claim()
        try:
            yield
        finally:
            with self._lock:
                self._held = None

    @contextlib.contextmanager
    def memory(self, size: int) -> Iterator[None]:
        """Claims so many further bytes for a block, and after a large claim hands what is free back to the device."""
        before = self._held
        if before and size:
            self._change(Claim(memory=before.memory + size))
        yield
        if size >= _WORTH_RELEASING and self._unused_bytes() >= _WORTH_RELEASING:  # A sealed process may have taken it.
            self._platform.release_memory()
        if before and size:
            self._change(Claim(memory=before.memory))

    def give_way(self) -> None:
        """Marks a point between calls, at which others may take the device for themselves."""
        with self._lock:
            if self._held:
                self._change(evolve(self._held, alone=False))

    def _alone(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def once_alone(*arguments: Any, **keywords: Any) -> Any:
            with self._lock:
                # A platform may wait through the very function that is watched.
                if self._held and not (self._held.alone or self._is_changing):
                    self._change(evolve(self._held, alone=True))
                    self._give_way_at_next_compile()
            return function(*arguments, **keywords)

        return once_alone

    def _give_way_at_next_compile(self) -> None:
        """After torch.compile has tuned a forward pass, the others need not wait while it compiles the backward one."""
        if (
            dynamo := sys.modules.get("torch._dynamo")
        ) and self._on_compile not in dynamo.callback_handler.start_callbacks:
            dynamo.callback_handler.register_start_callback(self._on_compile)

    def _on_compile(self, *_: object) -> None:
        if self._held and self._held.alone:
            self.give_way()

    def _change(self, claim: Claim) -> None:
        with self._lock:
            self._is_changing = True
            try:
                # During a graph's capture the device refuses to be waited for, and nothing is running on it.
                if not self._is_capturing():
                    self._platform.synchronize()
                self._ask(claim)
                self._held = claim
            finally:
                self._is_changing = False

    def _unused_bytes(self) -> float:
        """What the allocator holds beyond its tensors. Where it cannot say, that may be any amount."""
        module = self._platform.module
        return module.memory_reserved() - module.memory_allocated() if hasattr(module, "memory_reserved") else math.inf

    def _is_capturing(self) -> bool:
        module = self._platform.module
        return hasattr(module, "is_current_stream_capturing") and bool(module.is_current_stream_capturing())
