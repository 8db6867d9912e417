import pytest
import torch

from opbench_cuda.platform import Nvidia


@pytest.mark.parametrize(
    ("error", "is_shortage"),
    [
        (torch.OutOfMemoryError(), True),
        (RuntimeError("CUDA error: out of memory\nSearch for `cudaErrorMemoryAllocation'"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), True),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), False),
    ],
)
def test_a_shortage_of_memory_is_told_from_a_fault(error, is_shortage):
    assert Nvidia().is_out_of_memory(error) == is_shortage
