// C = alpha * A @ B + beta * C, row-major, summed in fp32.
#include <cuda_fp16.h>

constexpr int TILE = 16;

__global__ void gemm(const half* A, const half* B, half* C, int M, int N, int K, float alpha, float beta) {
  __shared__ float a[TILE][TILE], b[TILE][TILE];
  int x = threadIdx.x, y = threadIdx.y;
  int row = blockIdx.y * TILE + y, col = blockIdx.x * TILE + x;
  float sum = 0;
  for (int k = 0; k < K; k += TILE) {
    a[y][x] = row < M && k + x < K ? __half2float(A[row * K + k + x]) : 0;
    b[y][x] = col < N && k + y < K ? __half2float(B[(k + y) * N + col]) : 0;
    __syncthreads();
    for (int i = 0; i < TILE; ++i) sum += a[y][i] * b[i][x];
    __syncthreads();
  }
  if (row < M && col < N) C[row * N + col] = __float2half(alpha * sum + beta * __half2float(C[row * N + col]));
}

extern "C" void solve(const half* A, const half* B, half* C,
                      int M, int N, int K, float alpha, float beta) {
  dim3 blocks((N + TILE - 1) / TILE, (M + TILE - 1) / TILE);
  gemm<<<blocks, dim3(TILE, TILE)>>>(A, B, C, M, N, K, alpha, beta);
}
