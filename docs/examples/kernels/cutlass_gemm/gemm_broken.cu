// C = A @ B on tensor cores, row-major. N and K are multiples of 8.
#include <cutlass/gemm/device/gemm.h>

using Half = cutlass::half_t;
using Rows = cutlass::layout::RowMajor;
using Gemm = cutlass::gemm::device::Gemm<Half, Rows, Half, Rows, Half, Rows, float,
                                         cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80>;

extern "C" void solve(const Half* A, const Half* B, Half* C, int M, int N, int K) {
  // The bug: the last 8 terms of each sum are left out.
  Gemm()({{M, N, K - 8}, {A, K}, {B, N}, {C, N}, {C, N}, {1.0f, 0.0f}});
}
