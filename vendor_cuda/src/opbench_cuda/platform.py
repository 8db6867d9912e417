"""NVIDIA GPUs as a platform."""

import contextlib
import functools
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

import torch
from attrs import evolve

from opbench import BadInput, Device, OpbenchError, Platform, Scope, Telemetry, Timer, Unsupported, hookimpl
from opbench.sdk import log
from opbench_cuda import graphs, sealed_jobs, triton_start
from opbench_cuda.cache import Flush
from opbench_cuda.cupti_records import Recorder
from opbench_cuda.driver import Driver
from opbench_cuda.nvml import Monitor, driver_cuda
from opbench_cuda.sealed_jobs import opbench_access as opbench_access
from opbench_cuda.timer import TraceTimer
from opbench_cuda.tracers import CuptiTracer, ProfilerTracer, Tracer

_PROBES, _LATE_PROBES, _LATE_SECONDS = 8, 3, 300e-6
_TIMERS = ("cupti", "torch-profiler", "events")
_UNTRACED_SCOPES: tuple[Scope, ...] = ("device_e2e_no_h2d_d2h", "host_e2e_with_h2d_d2h")
# Several other vendors' builds of torch call their devices `cuda` too.
_NVIDIA_NAME = re.compile("NVIDIA|Tesla|Quadro|GeForce|TITAN|GRID|Orin|Xavier")

_OUT_OF_MEMORY = re.compile(
    r"""(?m)^(?!\s).*(CUDA.*: out of memory|\bCU\w+_(OUT_OF_MEMORY|ALLOC(ATION)?_FAILED)(?!["'\u2019]))"""
)
"""How a shortage reads outside torch's allocator. A compiler quotes such names, and indents the source it shows."""


class Nvidia(Platform):
    """The platform of NVIDIA GPUs."""

    name = "nvidia"
    library_kernels = sealed_jobs.LIBRARY_KERNELS
    flat_memory = has_streams = True
    truth_device = random_device = None

    def detect(self) -> Sequence[Device]:
        if torch.version.cuda is None or not torch.cuda.is_available():
            raise Unsupported(_why_no_gpu())
        scopes = _UNTRACED_SCOPES if _timer_name() == "events" else ("kernel_only", *_UNTRACED_SCOPES)
        devices = [self._describe(index, scopes) for index in range(torch.cuda.device_count())]
        if own := [device for device in devices if _NVIDIA_NAME.search(device.name)]:
            return own
        raise Unsupported(f"{devices[0].name} is not an NVIDIA GPU")

    def is_busy(self, device: Device) -> bool:
        return Monitor(device.details["uuid"]).is_busy()

    def activate(self, device: Device) -> None:
        super().activate(device)
        torch.cuda.synchronize()  # Creates the context, and makes it this thread's.

    def versions(self) -> dict[str, str]:
        found = {
            "driver": self._monitor.driver_version,
            "cuda": torch.version.cuda,
            "cudnn": torch.backends.cudnn.version(),
        }
        return {name: str(version) for name, version in found.items() if version}

    def synchronize(self) -> None:
        self._driver.synchronize()

    def timer(self, scope: Scope) -> Timer:
        if scope == "host_e2e_with_h2d_d2h" or "kernel_only" not in self.device.scopes:
            return super().timer(scope)
        return TraceTimer(self._tracer, self._driver, self.clear_cache, with_gaps=scope != "kernel_only")

    def clear_cache(self) -> None:
        self._flush()

    def telemetry(self) -> Telemetry:
        return evolve(self._monitor.telemetry(), contended=self._is_contended())

    def is_out_of_memory(self, error: BaseException) -> bool:
        return super().is_out_of_memory(error) or bool(_OUT_OF_MEMORY.search(str(error)))

    def free_memory(self) -> int:
        return torch.cuda.mem_get_info(self.torch_device)[0]

    def shared_memory(self, size: int, handle: str | None = None) -> tuple[torch.Tensor, str] | None:
        return sealed_jobs.shared_memory(self.torch_device, size, handle)

    def preload(self) -> None:
        triton_start.preload()

    def side_stream(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._side_stream)

    def capture(self, call: Callable[[], object], before: Callable[[], object]) -> Callable[[], object]:
        return graphs.capture(call, before)

    def profiled(self) -> AbstractContextManager[object]:
        return torch.cuda.profiler.profile()

    def after_profiling(self) -> None:
        """While torch's profiler leaves CUPTI attached, each launch takes up to 40% longer."""
        if os.environ.get("TEARDOWN_CUPTI") == "0":  # torch sets it where CUDA graphs would not survive.
            return
        with contextlib.suppress(OpbenchError, OSError):
            for index in range(torch.cuda.device_count()):
                if torch.cuda.memory_reserved(index):  # Any other would get a context just for this.
                    torch.cuda.synchronize(index)
            Recorder().detach()

    def spin(self, microseconds: float) -> Callable[[], object]:
        return self._driver.kernel("opbench_spin", round(1000 * microseconds))

    def _is_contended(self) -> bool:
        """An empty kernel returns in microseconds, unless it must wait out another program's time slice."""
        empty, late = self.spin(0), 0
        self.synchronize()
        for _ in range(_PROBES):
            started = time.perf_counter()
            empty()
            self.synchronize()
            late += time.perf_counter() - started > _LATE_SECONDS
        return late >= _LATE_PROBES

    def _describe(self, index: int, scopes: tuple[Scope, ...]) -> Device:
        properties = torch.cuda.get_device_properties(index)
        return Device(
            id=f"cuda:{index}",
            name=properties.name,
            platform=self.name,
            scopes=scopes,
            cache_bytes=properties.L2_cache_size,
            memory_bytes=properties.total_memory,
            details={
                "capability": f"{properties.major}.{properties.minor}",
                "cores": properties.multi_processor_count,
                "uuid": str(properties.uuid),
            },
        )

    @functools.cached_property
    def _side_stream(self) -> torch.cuda.Stream:
        return torch.cuda.get_stream_from_external(self._driver.new_stream(), self.torch_device)

    @functools.cached_property
    def _driver(self) -> Driver:
        return Driver()

    @functools.cached_property
    def _flush(self) -> Flush:
        assert self.device.cache_bytes
        return Flush(self._driver, self.torch_device, self.device.cache_bytes)

    @functools.cached_property
    def _monitor(self) -> Monitor:
        return Monitor(self.device.details["uuid"])

    @functools.cached_property
    def _tracer(self) -> Tracer:
        if _timer_name() == "cupti":
            try:
                tracer = CuptiTracer()
                with tracer.recording():
                    return tracer
            except Exception as error:
                log.warning("CUPTI cannot be called directly, so torch's profiler stands in", error=str(error))
        return ProfilerTracer()


def _why_no_gpu() -> str:
    """Names the build of torch to install, where the one that is there does not suit the driver."""
    built, driver, release = torch.version.cuda, driver_cuda(), torch.__version__.partition("+")[0]
    if driver and (built is None or int(built.partition(".")[0]) > driver[0]):
        own = "is not a CUDA build" if built is None else f"is built for CUDA {built}"
        advice = f"install PyTorch's build of torch {release} for CUDA {driver[0]}"
        return f"torch {torch.__version__} {own}, and the driver is for CUDA {driver[0]}.{driver[1]}: {advice}"
    if built is None:
        return f"torch {torch.__version__} is not a CUDA build"
    return "torch sees no GPU: check `nvidia-smi` and CUDA_VISIBLE_DEVICES"


def _timer_name() -> str:
    if chosen := os.environ.get("OPBENCH_CUDA_TIMER", "").lower():
        if chosen not in _TIMERS:
            raise BadInput.unknown("OPBENCH_CUDA_TIMER", chosen, _TIMERS)
        return chosen
    # A torch that can profile CUDA has loaded CUPTI.
    return "cupti" if torch.profiler.ProfilerActivity.CUDA in torch.profiler.supported_activities() else "events"


@hookimpl
def opbench_platforms() -> Iterator[Platform]:
    """Supplies the platforms of this module."""
    yield Nvidia()
