"""Takes the jobs of one case through the steps together."""

import gc
from collections.abc import Callable, Iterable, Iterator, Mapping

from opbench.model.job import Job
from opbench.model.result import Result
from opbench.worker.job.job_state import JobContext, JobState, as_failure
from opbench.worker.job.target import Target

Report = Callable[[int, Result], None]
"""Gets a job's index and row as soon as the job has ended."""

NewTarget = Callable[[JobState], Target]
Step = Callable[["CaseRunner"], None]


class CaseRunner:
    """The jobs of one case that have not ended yet. `jobs` are by their index in the parent's request."""

    def __init__(self, context: JobContext, jobs: Mapping[int, Job], new_target: NewTarget, report: Report) -> None:
        self.context, self.new_target, self._report = context, new_target, report
        self._states = [JobState(index, job, context) for index, job in jobs.items()]
        for state in self._states:
            with state.attempt():
                state.target = new_target(state)

    def run(self, steps: Iterable[Step]) -> None:
        """Runs the steps in order, and reports every job. What escapes a step ends all the jobs."""
        for step in steps:
            self._report_failed()
            try:
                if self._states:
                    step(self)
            except (Exception, SystemExit) as error:
                failure = as_failure(error, self.context.platform)
                for state in self._states:
                    state.fail(failure)
        for state in self.jobs():
            state.close()
            self._report_row(state)
        if self.context.is_large:  # The next case must not find its memory waiting for a collection.
            self.context.inputs.forget()
            gc.collect()

    def jobs(self) -> Iterator[JobState]:
        """The jobs that are still going. One that fails on the way is reported before the next one's code runs."""
        self._report_failed()
        for state in list(self._states):
            yield state
            self._report_failed()

    def _report_row(self, state: JobState) -> None:
        assert state.index is not None
        self._report(state.index, state.result())

    def _report_failed(self) -> None:
        for state in [state for state in self._states if state.has_failed()]:
            self._states.remove(state)
            self._report_row(state)
