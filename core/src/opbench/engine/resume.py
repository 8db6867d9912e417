"""Which rows of a run folder a resumed run keeps."""

from collections.abc import Collection, Hashable, Mapping

from attrs import evolve

from opbench.engine.code_hashes import CodeHashes
from opbench.logs import log
from opbench.model.identity import job_key
from opbench.model.job import Job
from opbench.model.result import Result
from opbench.model.strictness import weaker_check
from opbench.results.run_writer import RunWriter


def kept_rows(
    writer: RunWriter, planned: Mapping[Hashable, Job], hashes: CodeHashes, retried: Collection[str]
) -> dict[Hashable, Result]:
    """The stored rows that still answer their planned jobs, by job.

    Rows of other code are flagged in the folder first, so that they count for nothing if no new row follows.
    """
    stored = {**writer.jobs, **planned}
    rows = {key: row for row in writer.earlier if (key := job_key(row)) in stored}
    outdated = {key: row for key, row in rows.items() if row.outdated or row.code != hashes.of(stored[key]).sha256}
    writer.add_results(row.as_outdated() for row in outdated.values() if not row.outdated)
    if rerun := [row for key, row in outdated.items() if key in planned]:
        why = "has changed" if any(row.run for row in rerun) else "was not recorded"
        log.info("{count:,} jobs run again, since their code {why}", count=len(rerun), why=why)
    if left := len(outdated) - len(rerun):
        log.warning(
            "{count:,} other rows are of older code, and no longer count; --resume alone reruns them", count=left
        )
    current = {key: row for key, row in rows.items() if key in planned and key not in outdated}
    weaker = {key for key, row in current.items() if weaker_check(row, _as_planned(row, planned[key]))}
    if weaker:
        log.info("{count:,} jobs run again, since their check is now stricter", count=len(weaker))
    return {
        key: row
        for key, row in current.items()
        if key not in weaker and not any(name in retried for name in (row.status, *row.flags))
    }


def _as_planned(row: Result, job: Job) -> Result:
    """The row as if it had been checked as the job asks."""
    flags = row.flags if job.is_yardstick else tuple(flag for flag in row.flags if flag != "no_hazards")
    return evolve(row, settings=job.settings, flags=flags)
