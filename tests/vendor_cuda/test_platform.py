import pytest
import torch

from opbench_cuda.platform import Nvidia


@pytest.mark.parametrize(
    ("error", "is_shortage"),
    [
        (torch.OutOfMemoryError(), True),
        (RuntimeError("CUDA error: out of memory\nSearch for `cudaErrorMemoryAllocation'"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), True),
        (RuntimeError("Triton Error [CUDA]: out of memory"), True),
        (RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED"), True),
        (RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"), True),
        (RuntimeError("cuFFT error: CUFFT_ALLOC_FAILED"), True),
        (RuntimeError("cuModuleLoadData failed with error: CUDA_ERROR_OUT_OF_MEMORY"), True),
        (RuntimeError("out of resource: shared memory, Required: 262144, Hardware limit: 232448"), False),
        (RuntimeError('k.cu(3): error: expected a ";"\n  puts("out of memory")'), False),
        (RuntimeError('k.cu(3): error: identifier "CUDA_ERROR_OUT_OF_MEMORY" is undefined'), False),
        (RuntimeError('k.cu(2): error: identifier "s" is undefined\n  if (s == CUBLAS_STATUS_ALLOC_FAILED)'), False),
        (NameError("name 'CUDA_ERROR_OUT_OF_MEMORY' is not defined"), False),
        (RuntimeError("backend='inductor' raised:\nRuntimeError: Triton Error [CUDA]: out of memory"), True),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), False),
    ],
)
def test_a_shortage_of_memory_is_told_from_a_fault(error, is_shortage):
    assert Nvidia().is_out_of_memory(error) == is_shortage
