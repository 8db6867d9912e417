// Adds to *total, which starts at zero.
__global__ void sum(const float* __restrict__ values, float* total, int N) {
  __shared__ float partial[256];
  float own = 0;
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < N; i += gridDim.x * blockDim.x) own += values[i];
  partial[threadIdx.x] = own;
  for (int half = 128; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) partial[threadIdx.x] += partial[threadIdx.x + half];
  }
  if (threadIdx.x == 0) atomicAdd(total, partial[0]);
}

extern "C" void solve(const float* values, float* total, int N) {
  sum<<<1024, 256>>>(values, total, N);
}
