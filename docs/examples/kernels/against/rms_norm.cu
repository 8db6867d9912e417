// A block for each row. `opbench kernel rms_norm.cu --against rms_norm --role grad_weight=zeroed --mode fwd,bwd`
#include <cub/block/block_reduce.cuh>

constexpr int THREADS = 256;

template <class Term>
__device__ float row_mean(int cols, Term term) {
  using Reduce = cub::BlockReduce<float, THREADS>;
  __shared__ typename Reduce::TempStorage storage;
  __shared__ float mean;
  float own = 0;
  for (int i = threadIdx.x; i < cols; i += THREADS) own += term(i);
  own = Reduce(storage).Sum(own);
  if (threadIdx.x == 0) mean = own / cols;
  __syncthreads();
  return mean;
}

__global__ void forward(const float* x, const float* weight, float* out, int cols, float eps) {
  size_t row = size_t(blockIdx.x) * cols;
  float scale = rsqrtf(row_mean(cols, [&](int i) { return x[row + i] * x[row + i]; }) + eps);
  for (int i = threadIdx.x; i < cols; i += THREADS) out[row + i] = x[row + i] * scale * weight[i];
}

__global__ void backward(const float* x, const float* weight, const float* grad_out, float* grad_x,
                         float* grad_weight, int cols, float eps) {
  size_t row = size_t(blockIdx.x) * cols;
  float scale = rsqrtf(row_mean(cols, [&](int i) { return x[row + i] * x[row + i]; }) + eps);
  float along = row_mean(cols, [&](int i) { return grad_out[row + i] * weight[i] * x[row + i] * scale; });
  for (int i = threadIdx.x; i < cols; i += THREADS) {
    float normalised = x[row + i] * scale;
    grad_x[row + i] = scale * (grad_out[row + i] * weight[i] - normalised * along);
    atomicAdd(grad_weight + i, grad_out[row + i] * normalised);
  }
}

extern "C" void solve(const float* x, const float* weight, float* out, int rows, int cols, float eps) {
  forward<<<rows, THREADS>>>(x, weight, out, cols, eps);
}

extern "C" void solve_backward(const float* x, const float* weight, const float* grad_out, float* grad_x,
                               float* grad_weight, int rows, int cols, float eps) {
  backward<<<rows, THREADS>>>(x, weight, grad_out, grad_x, grad_weight, cols, eps);
}
