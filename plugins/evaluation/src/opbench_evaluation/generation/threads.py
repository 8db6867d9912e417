"""Runs one step for each op, several at a time."""

import queue
import threading
from collections.abc import Callable, Sequence


def for_each(ops: Sequence[str], step: Callable[[str], None], workers: int) -> None:
    """The first error ends it. The threads are daemons, so that Ctrl-C need not wait for a long request."""
    waiting = list(reversed(ops))
    endings: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
    lock = threading.Lock()

    def take() -> str | None:
        with lock:
            return waiting.pop() if waiting else None

    def work() -> None:
        try:
            for op in iter(take, None):
                step(op)
        except BaseException as error:
            with lock:
                waiting.clear()
            endings.put(error)
        else:
            endings.put(None)

    count = min(workers, len(ops))
    try:
        for _ in range(count):
            threading.Thread(target=work, daemon=True).start()
        # Steps under way are left to finish, since their tokens are already spent.
        if errors := [error for _ in range(count) if (error := endings.get())]:
            raise errors[0]
    finally:
        with lock:
            waiting.clear()
