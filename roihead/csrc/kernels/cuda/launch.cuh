// The one way to launch a kernel, and the one way to get shared memory. Kernels use nothing else of the CUDA runtime,
// which lets the tests build them with a host compiler.
#pragma once

#include <cuda_runtime.h>

#include <climits>

#include "kernels/launch.h"

// A kernel's parameter struct, read in place rather than copied to each thread's stack.
#define ROIHEAD_PARAMS const __grid_constant__

extern __shared__ __align__(64) unsigned char roihead_shared_memory[];

namespace roihead::cuda {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

// The block's shared memory. `Shared` is the type that the kernel was launched with.
template <class Shared>
__device__ __forceinline__ Shared& shared_memory() {
  return *reinterpret_cast<Shared*>(roihead_shared_memory);
}

inline Status check(cudaError_t error) {
  ROIHEAD_REQUIRE(error == cudaSuccess, "CUDA error: %s", cudaGetErrorString(error));
  return {};
}

struct NoSharedMemory {};

// Launches a one-dimensional grid, or nothing if it is empty.
template <class Shared = NoSharedMemory, class... Params>
Status launch_kernel(const Launch& launch, int64_t blocks, int threads, void (*kernel)(Params...),
                     const std::common_type_t<Params>&... arguments) {
  static_assert(sizeof(Shared) <= 48 << 10, "more shared memory needs an opt-in, which not every card grants");
  static_assert((sizeof(Params) + ...) <= 4 << 10, "older drivers take at most 4 KB of arguments");
  if (blocks == 0) return {};
  ROIHEAD_REQUIRE(blocks <= INT_MAX, "the work needs %ld CUDA blocks, and the limit is %d", blocks, INT_MAX);
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(static_cast<unsigned>(threads));
  config.dynamicSmemBytes = std::is_empty_v<Shared> ? 0 : sizeof(Shared);
  config.stream = static_cast<cudaStream_t>(launch.stream);
  return check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

template <class T>
Status zero(const Launch& launch, T* memory, int64_t count) {
  if (count == 0) return {};
  return check(cudaMemsetAsync(memory, 0, count * sizeof(T), static_cast<cudaStream_t>(launch.stream)));
}

__device__ __forceinline__ int thread_index() { return static_cast<int>(threadIdx.x); }
__device__ __forceinline__ int64_t block_index() { return blockIdx.x; }
__device__ __forceinline__ int64_t grid_thread_index() { return block_index() * blockDim.x + threadIdx.x; }

// Combines a value over a whole warp, in a fixed order. Every lane gets the result.
template <class T, class Combine>
__device__ __forceinline__ T warp_reduce(T value, Combine combine) {
  ROIHEAD_UNROLL
  for (int step = kWarp / 2; step > 0; step /= 2) value = combine(value, __shfl_xor_sync(kAllLanes, value, step));
  return value;
}

// The same over a block of whole warps, through one shared slot for each.
template <class T, int Warps, class Combine>
__device__ T block_reduce(T value, T (&partial)[Warps], Combine combine) {
  value = warp_reduce(value, combine);
  __syncthreads();  // any earlier result has been read
  if (thread_index() % kWarp == 0) partial[thread_index() / kWarp] = value;
  __syncthreads();
  value = partial[0];
  for (int warp = 1; warp < Warps; ++warp) value = combine(value, partial[warp]);
  return value;
}

}  // namespace roihead::cuda
