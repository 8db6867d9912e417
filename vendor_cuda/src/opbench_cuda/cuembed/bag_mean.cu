// The forward embedding bag. A row's place is known only from its id, so no prefetcher helps: the kernel is fast
// because every thread asks for several rows before it waits for the first. That idea is cuEmbed's; the code is not.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>

#ifndef IN_FLIGHT
#define IN_FLIGHT 8
#endif
#ifndef RESIDENTS
#define RESIDENTS 1
#endif
#ifndef THREADS
#define THREADS 128
#endif

namespace {

using Value = VALUE;  // The build defines VALUE, WIDTH (the values in one load) and may define IN_FLIGHT.

struct alignas(sizeof(Value) * WIDTH) Piece {
  Value values[WIDTH];
};

// A thread owns one piece of one bag's mean, so neighbours read a row together and never need to exchange sums.
__global__ void __launch_bounds__(THREADS, RESIDENTS) bag_mean(const Piece* __restrict__ weight, const int64_t* __restrict__ ids,
                                                    Piece* __restrict__ means, int64_t bags, int64_t bag_size,
                                                    int64_t pieces) {
  const int64_t index = int64_t{blockIdx.x} * THREADS + threadIdx.x;
  if (index >= bags * pieces) return;
  const int64_t bag = index / pieces;
  weight += index - bag * pieces;
  ids += bag * bag_size;

  float total[WIDTH] = {};
  int64_t count = 0;
  for (int64_t first = 0; first < bag_size; first += IN_FLIGHT) {
    int64_t rows[IN_FLIGHT];
    Piece loaded[IN_FLIGHT] = {};
#pragma unroll
    for (int slot = 0; slot < IN_FLIGHT; ++slot) rows[slot] = first + slot < bag_size ? ids[first + slot] : 0;
#pragma unroll
    for (int slot = 0; slot < IN_FLIGHT; ++slot)
      if (rows[slot] != 0) loaded[slot] = weight[rows[slot] * pieces];
#pragma unroll
    for (int slot = 0; slot < IN_FLIGHT; ++slot) {
      count += rows[slot] != 0;
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) total[i] += static_cast<float>(loaded[slot].values[i]);
    }
  }

  const float scale = count == 0 ? 0.0f : 1.0f / count;
  Piece mean;
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) mean.values[i] = static_cast<Value>(total[i] * scale);
  means[index] = mean;
}

}  // namespace

// Returns null, or what went wrong.
extern "C" const char* launch(const void* weight, const int64_t* ids, void* means, int64_t bags, int64_t bag_size,
                              int64_t dim, cudaStream_t stream) {
  const int64_t pieces = dim / WIDTH, blocks = (bags * pieces + THREADS - 1) / THREADS;
  if (blocks == 0) return nullptr;
  bag_mean<<<blocks, THREADS, 0, stream>>>(static_cast<const Piece*>(weight), ids, static_cast<Piece*>(means), bags,
                                           bag_size, pieces);
  const cudaError_t error = cudaGetLastError();
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}
