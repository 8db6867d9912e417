"""`generation.json`: who wrote a folder's candidates, and what each attempt cost."""

from collections.abc import Collection
from pathlib import Path

from attrs import frozen

from opbench_evaluation.records import FORMAT, Cost, read_record

LEDGER_FILE = "generation.json"


@frozen(kw_only=True)
class Attempt:
    """One reply, or one run of an agent. One without a `file` was paid for, but is no sample."""

    op: str
    round: int
    file: str | None = None
    problem: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    tokens_estimated: bool = False
    seconds: float

    @property
    def tokens(self) -> int:
        return (self.input_tokens or 0) + (self.output_tokens or 0)


@frozen(kw_only=True)
class Ledger:
    format: int = FORMAT
    track: str
    model: str
    attempts: tuple[Attempt, ...] = ()

    def cost(self, ops: Collection[str]) -> Cost:
        attempts = [each for each in self.attempts if each.op in ops]
        counted = [each for each in attempts if each.output_tokens is not None]
        return Cost(
            tokens=sum(each.tokens for each in counted) if counted else None,
            tokens_estimated=bool(counted)
            and any(each.tokens_estimated or each.output_tokens is None for each in attempts),
            seconds=round(sum(each.seconds for each in attempts), 3),
        )


def read_ledger(folder: Path) -> Ledger | None:
    return read_record(folder / LEDGER_FILE, Ledger) if (folder / LEDGER_FILE).is_file() else None
