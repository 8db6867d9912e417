// The forward embedding bag. A row's place is known only from its id, so no prefetcher helps: the kernel is fast
// because every thread asks for several rows before it waits for the first. That idea is cuEmbed's; the code is not.
//
// The build defines VALUE (the type), DIM, BAG_SIZE, and WIDTH (the values in one load).

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

namespace {

constexpr int kThreads = 64;
constexpr int kResidentBlocks = 16;  // Leaves 64 registers a thread, half of them for loads in flight.
constexpr int kMostInFlight = 8;
constexpr int kInFlight = BAG_SIZE < kMostInFlight ? BAG_SIZE : kMostInFlight;
constexpr uint64_t kPieces = DIM / WIDTH;
constexpr int kBytes = sizeof(VALUE) * WIDTH;
constexpr int kWordBytes = kBytes < 4 ? kBytes : 4;

// Whole words, since the compiler would split 16-bit values apart and join them again around every guarded load.
struct alignas(kBytes) Piece {
  std::conditional_t<kWordBytes == 4, uint32_t, uint16_t> words[kBytes / kWordBytes];
};

// A thread owns one piece of one bag's mean, so neighbours read a row together and never need to exchange sums.
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    bag_mean(const Piece* __restrict__ weight, const int64_t* __restrict__ ids, Piece* __restrict__ means,
             uint64_t bags) {
  const uint64_t index = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= bags * kPieces) return;
  weight += index % kPieces;
  ids += index / kPieces * BAG_SIZE;

  float total[WIDTH] = {};
  int count = 0;
#pragma unroll 1
  for (int first = 0; first < BAG_SIZE; first += kInFlight) {
    Piece loaded[kInFlight] = {};
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) {
      const int64_t row = BAG_SIZE % kInFlight == 0 || first + slot < BAG_SIZE ? ids[first + slot] : 0;
      if (row != 0) loaded[slot] = weight[row * kPieces];
      count += row != 0;
    }
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) {
      VALUE values[WIDTH];
      memcpy(values, &loaded[slot], kBytes);
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) total[i] += static_cast<float>(values[i]);
    }
  }

  const float scale = 1.0f / max(count, 1);
  VALUE mean[WIDTH];
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) mean[i] = static_cast<VALUE>(total[i] * scale);
  Piece packed;
  memcpy(&packed, mean, kBytes);
  means[index] = packed;
}

}  // namespace

// Returns null, or what went wrong.
extern "C" const char* launch(const void* weight, const int64_t* ids, void* means, uint64_t bags, cudaStream_t stream) {
  if (bags == 0) return nullptr;
  bag_mean<<<(bags * kPieces + kThreads - 1) / kThreads, kThreads, 0, stream>>>(static_cast<const Piece*>(weight), ids,
                                                                                static_cast<Piece*>(means), bags);
  const cudaError_t error = cudaGetLastError();
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}
