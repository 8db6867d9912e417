"""Times calls from the device's own records of them."""

from collections.abc import Callable

from opbench import Sample, Timer
from opbench_cuda.driver import Driver
from opbench_cuda.timeline import BEGINS, ENDS, split_calls, to_sample
from opbench_cuda.tracers import Tracer


class TraceTimer(Timer):
    """Brackets each call with marker kernels on an idle device, so that only its own work lies between them."""

    tick_us = 0.032

    def __init__(self, tracer: Tracer, driver: Driver, *, with_gaps: bool) -> None:
        self.name, self.batch = tracer.name, tracer.batch
        self._tracer, self._with_gaps = tracer, with_gaps
        self._synchronize, self._begin, self._end = driver.synchronize, driver.kernel(BEGINS), driver.kernel(ENDS)

    def sample(self, prepare: Callable[[], object], call: Callable[[], object], count: int) -> list[Sample]:
        self._synchronize()
        with self._tracer.recording() as trace:
            for _ in range(count):
                for step in (prepare, self._begin, call, self._end):
                    step()
                    self._synchronize()
        return [to_sample(each, with_gaps=self._with_gaps) for each in split_calls(trace, count)]
