// Stands in for CUDA's header of this name, so that a host compiler builds the shipped .cu files unchanged.
// It offers only what kernels may use. emulator.cpp runs the grids.
#pragma once

#include <cstdint>
#include <cstring>
#include <functional>

#include "cuda_runtime_api.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes)

// `extern __shared__ unsigned char roihead_shared_memory[];` becomes a declaration of the emulator's pointer.
#define __shared__
#define roihead_shared_memory (*emulated_shared_memory)

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

namespace emulator {

// The only stream that takes work. The test hosts hand it out, so an adapter that drops its stream fails.
inline const auto kStream = reinterpret_cast<cudaStream_t>(0x5712ea);

// Defined where the null CUDA runtime is loaded. Work then goes to its streams.
extern "C" __attribute__((weak, visibility("default"))) int null_cuda_launch(void* stream,
                                                                             const std::function<void()>& work);

struct Site {
  const char* file;
  int line;
};

cudaError_t launch(const cudaLaunchConfig_t& config, const std::function<void()>& thread);
void barrier(Site site);

// Waits for the lanes in `mask`, and returns the value that each gave. It is valid until this lane's next wait.
const uint64_t* exchange(unsigned mask, uint64_t value, Site site);
uint64_t shuffle(unsigned mask, uint64_t value, int source, Site site);

// Fills memory that nothing has written yet, with bytes that depend on the order in use.
void fill_with_junk(void* memory, size_t bytes);

template <class T>
T shuffle_as(unsigned mask, T value, int source, Site site) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = shuffle(mask, bits, source, site);
  memcpy(&value, &bits, sizeof value);
  return value;
}

}  // namespace emulator

const char* cudaGetErrorString(cudaError_t);
cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t stream);

template <class... Params, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Params...), Arguments&&... arguments) {
  return emulator::launch(*config, [=] { kernel(arguments...); });
}

#define EMULATED_SITE emulator::Site site = {__builtin_FILE(), __builtin_LINE()}

inline void __syncthreads(EMULATED_SITE) { emulator::barrier(site); }

template <class T>
T __shfl_sync(unsigned mask, T value, int lane, EMULATED_SITE) {
  return emulator::shuffle_as(mask, value, lane, site);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits, EMULATED_SITE) {
  return emulator::shuffle_as(mask, value, static_cast<int>(threadIdx.x % 32) ^ bits, site);
}

inline unsigned __ballot_sync(unsigned mask, bool vote, EMULATED_SITE) {
  const uint64_t* votes = emulator::exchange(mask, vote, site);
  unsigned ballot = 0;
  for (int lane = 0; lane < 32; ++lane) ballot |= static_cast<unsigned>(mask >> lane & votes[lane] & 1) << lane;
  return ballot;
}

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(static_cast<int>(bits)); }

// A thread runs until it waits, so plain code is atomic. There are no float atomics, since sums must repeat.
template <class T, class = std::enable_if_t<std::is_integral_v<T>>>
T atomicAdd(T* address, T value) {
  return (*address += value) - value;
}

template <class T, class = std::enable_if_t<std::is_integral_v<T>>>
T atomicMax(T* address, T value) {
  const T old = *address;
  *address = value > old ? value : old;
  return old;
}
