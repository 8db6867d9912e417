"""The orders in which a loader asks for its batches."""

import numpy as np

PATTERNS = ("uniform", "zipf", "sweep")


def trace(pattern: str, rows: int, batch_size: int, length: int, *, skew: float, seed: int) -> list[int]:
    """Batch numbers. `uniform` favours no row, so a short last batch is drawn less often."""
    sizes = np.diff([*range(0, rows, batch_size), rows])
    if pattern == "sweep":
        return [step % len(sizes) for step in range(length)]
    generator = np.random.default_rng(seed)
    # The popular batches are scattered over the file, so that they share no row group.
    weights = sizes if pattern == "uniform" else (1.0 + generator.permutation(len(sizes))) ** -skew
    drawn: list[int] = generator.choice(len(sizes), size=length, p=weights / weights.sum()).tolist()
    return drawn
