"""A worker's cells: kept from case to case, and started ahead, since a start costs more than judging a small case."""

import contextlib
from collections.abc import Collection, Hashable, Iterator
from typing import Any

from opbench.errors import OpbenchError
from opbench.worker.platform import Platform
from opbench.worker.sealed.cell import Cell
from opbench.worker.sealed.messages import Ended

_MOST_KEPT = 16
_MOST_SPARE = 8
_MEMORY_A_KEPT_CELL = 4 * 2**30
"""A device keeps one idle cell for each such part of its memory. A cell's context takes about an eighth of that."""


class Cells:
    """Each implementation gets a fresh cell, and keeps it for as long as the same op is being judged.

    The owner `None` has the house cell, where only baselines and idle rounds run.
    """

    def __init__(self, platform: Platform) -> None:
        self._platform = platform
        self._kept: dict[Hashable, Cell] = {}
        self._spare: list[Cell] = []
        self._house: Cell | None = None
        self._room = min(_MOST_KEPT, (platform.device.memory_bytes or 0) // _MEMORY_A_KEPT_CELL)
        self._op: str | None = None
        self.lost: dict[Hashable, dict[str, Any]] = {}
        """The candidates of this op that have crashed or timed out, and how."""

    def expect(self, op: str, owners: Collection[Hashable], *, timed: bool) -> None:
        """Starts the cells that a group needs, all at once. An untimed group leaves time to start the next op's."""
        if op != self._op:
            for cell in self._kept.values():
                cell.close()
            self._op, self._kept, self.lost = op, {}, {}
        if self._platform.asynchronous:  # On a host they would only compete with the job for its cores.
            wanted = [each for each in owners if not timed or (each not in self._kept and each not in self.lost)]
            while len(self._spare) < min(len(wanted), _MOST_SPARE, self._room):
                self._spare.append(Cell(self._platform, spare=True))

    def await_quiet(self) -> None:
        """A cell that is still starting uses the device."""
        for cell in self._spare:
            with contextlib.suppress(OpbenchError):
                cell.await_start()

    @contextlib.contextmanager
    def lend(self, owner: Hashable | None) -> Iterator[Cell]:
        cell = self._house if owner is None else self._kept.pop(owner, None)
        while cell is None or cell.closed:
            cell = self._spare.pop(0) if self._spare and owner is not None else Cell(self._platform)
        try:
            yield cell
        except Ended as ended:
            if ended.is_fatal:
                cell.close()
            raise
        finally:
            if owner is not None and len(self._kept) >= self._room:
                cell.close()
            cell.end()
            if owner is None:
                self._house = cell
            elif not cell.closed:
                self._kept[owner] = cell
