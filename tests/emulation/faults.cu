// Launches one faulty kernel, by name, to show that the emulator notices. It prints what the launch said or computed.
#include <memory>
#include <string>

#include "kernels/cuda/launch.cuh"

using namespace roihead;
using namespace roihead::cuda;

namespace {

constexpr int kThreads = 64;

struct Slots {
  int values[kThreads];
};

// Thread i of a correct run gets the value of thread 63 - i.
__global__ void mirror(int* out, std::string fault) {
  int* shared = shared_memory<Slots>().values;
  const int thread = thread_index();
  shared[thread + (fault == "shared-overrun")] = thread;
  if (fault == "early-exit" && thread == 5) return;
  if (fault == "split-barrier" && thread % 2) {
    __syncthreads();
  } else if (fault != "no-barrier") {
    __syncthreads();
  }
  if (fault == "partial-ballot" && thread % 2) __ballot_sync(kAllLanes, true);
  if (fault == "outside-mask" && thread < 2) __shfl_sync(3, thread, 7);
  struct alignas(16) Four {
    int values[4];
  };
  if (fault == "misaligned" && thread == 0) *reinterpret_cast<Four*>(out + 1) = {};
  out[thread + (fault == "overrun")] = shared[kThreads - 1 - thread];
}

}  // namespace

int main(int, char** arguments) {
  const std::string fault = arguments[1];
  const auto out = std::make_unique<int[]>(kThreads);
  cudaLaunchConfig_t config{1, kThreads, sizeof(Slots), emulator::kStream};
  if (fault == "empty-grid") config.gridDim = 0;
  if (fault == "big-grid") config.gridDim = 1u << 31;
  if (fault == "big-block") config.blockDim = 1025;
  if (fault == "big-shared") config.dynamicSmemBytes = 49 << 10;
  if (fault == "default-stream") config.stream = nullptr;
  const Status status = check(cudaLaunchKernelEx(&config, mirror, out.get(), fault));
  bool right = true;
  for (int i = 0; i < kThreads; ++i) right &= out[i] == kThreads - 1 - i;
  puts(!status.ok() ? status.message.c_str() : right ? "right result" : "wrong result");
}
