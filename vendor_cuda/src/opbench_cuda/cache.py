"""Empties the L2 cache."""

import torch

from opbench_cuda.driver import Driver
from opbench_cuda.timeline import CLEARS

_THREADS, _BYTES_A_BLOCK = 256, 32 * 1024


class Flush:
    """Reads twice the cache's size, more quickly than torch can: a short call's sample is mostly this wait."""

    def __init__(self, driver: Driver, device: torch.device, cache_bytes: int) -> None:
        blocks = -(-2 * cache_bytes // _BYTES_A_BLOCK)
        self._ones = torch.ones(blocks * _BYTES_A_BLOCK // 4, dtype=torch.float32, device=device)
        self._release = driver.release_persisting_lines
        self._read = driver.kernel(CLEARS, self._ones.data_ptr(), blocks=blocks, threads=_THREADS)

    def __call__(self) -> None:
        self._release()
        self._read()
