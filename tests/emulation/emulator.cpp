// Runs a CUDA grid on one host thread, with a fibre for each CUDA thread.
//
// Blocks run one after another. Within a block, one warp runs as far as it can, through its own shuffles and ballots,
// before the next one starts, so a missing barrier lets it read too early or write too late. The environment variable
// ROIHEAD_EMULATED_ORDER (forward, backward or shuffled) sets the order of blocks, warps and lanes.
#include <cuda_runtime.h>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <algorithm>
#include <climits>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#ifndef __x86_64__
#error "the emulator's context switch is written for x86-64"
#endif

dim3 threadIdx, blockIdx, blockDim, gridDim;
unsigned char (*emulated_shared_memory)[];

// Saves the callee-saved registers on this stack and its top in *from, then resumes the stack `to`.
// swapcontext would make a system call, and have AddressSanitizer clear a stack's shadow, at every switch.
extern "C" void emulator_switch(void** from, void* to);
asm(R"(
  .pushsection .text
emulator_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace emulator {
namespace {

constexpr int kWarp = 32;
constexpr unsigned kMaxThreads = 1024;
constexpr size_t kMaxShared = 48 << 10;
constexpr size_t kStackBytes = 128 << 10;

enum class State { kReady, kAtBarrier, kAtExchange, kDone };

struct Fibre {
  void* stack_top;
  State state;
  Site site;
  unsigned mask;
  uint64_t offered;
  uint64_t received[kWarp];
};

std::mutex device_mutex;
std::string last_error;
Fibre fibres[kMaxThreads];
void* scheduler_stack;
const std::function<void()>* thread_body;

std::string order_name() {
  const char* name = getenv("ROIHEAD_EMULATED_ORDER");
  return name ? name : "forward";
}

std::vector<unsigned> in_order(unsigned count, std::mt19937& random) {
  std::vector<unsigned> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  if (order_name() == "backward") std::reverse(indices.begin(), indices.end());
  if (order_name() == "shuffled") std::shuffle(indices.begin(), indices.end(), random);
  return indices;
}

cudaError_t refuse(const std::string& reason) {
  last_error = "the emulated GPU refuses " + reason;
  return cudaErrorEmulated;
}

std::string where(Site site) { return " at " + std::string(site.file) + ":" + std::to_string(site.line); }
bool same_site(Site a, Site b) { return a.line == b.line && (a.file == b.file || !strcmp(a.file, b.file)); }

Fibre& wait(State state, Site site) {
  Fibre& fibre = fibres[threadIdx.x];
  fibre.state = state;
  fibre.site = site;
  emulator_switch(&fibre.stack_top, scheduler_stack);
  return fibre;
}

// It never returns, so it must leave no poisoned frame for the stack's next user.
__attribute__((no_sanitize("address"))) void run_thread() {
  (*thread_body)();
  fibres[threadIdx.x].state = State::kDone;
  void* abandoned;
  emulator_switch(&abandoned, scheduler_stack);
}

char* stacks() {
  static void* memory =
      mmap(nullptr, kMaxThreads * kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return static_cast<char*>(memory);
}

void start_threads() {
  for (unsigned thread = 0; thread < blockDim.x; ++thread) {
    // What emulator_switch pops: six registers, and the address to go to. Above it is run_thread's null return address.
    void** frame = reinterpret_cast<void**>(stacks() + (thread + 1) * kStackBytes) - 8;
    std::fill_n(frame, 8, nullptr);
    frame[6] = reinterpret_cast<void*>(run_thread);
    fibres[thread].stack_top = frame;
    fibres[thread].state = State::kReady;
  }
}

// Completes the exchange that `caller` waits in, if every lane of its mask waits there too.
bool complete_exchange(Fibre* warp, unsigned lanes, const Fibre& caller) {
  uint64_t values[kWarp] = {};
  for (unsigned lane = 0; lane < kWarp; ++lane) {
    if (!(caller.mask >> lane & 1)) continue;
    const Fibre& other = warp[lane];
    if (lane >= lanes || other.state != State::kAtExchange || other.mask != caller.mask ||
        !same_site(other.site, caller.site)) {
      return false;
    }
    values[lane] = other.offered;
  }
  for (unsigned lane = 0; lane < lanes; ++lane) {
    if (!(caller.mask >> lane & 1)) continue;
    memcpy(warp[lane].received, values, sizeof values);
    warp[lane].state = State::kReady;
  }
  return caller.state == State::kReady;
}

// Runs a warp until each of its lanes is done or at a barrier.
cudaError_t run_warp(unsigned first, const std::vector<unsigned>& lane_order) {
  Fibre* warp = fibres + first;
  const unsigned lanes = std::min<unsigned>(kWarp, blockDim.x - first);
  while (true) {
    for (const unsigned lane : lane_order) {
      if (lane >= lanes || warp[lane].state != State::kReady) continue;
      threadIdx = dim3(first + lane, 0, 0);
      emulator_switch(&scheduler_stack, warp[lane].stack_top);
    }
    const Fibre* stuck = nullptr;
    bool progress = false;
    for (const Fibre* fibre = warp; fibre < warp + lanes; ++fibre) {
      if (fibre->state != State::kAtExchange) continue;
      stuck = fibre;
      progress |= complete_exchange(warp, lanes, *fibre);
    }
    if (!stuck) return cudaSuccess;
    if (!progress) return refuse("a shuffle or ballot that only some lanes of its mask reach," + where(stuck->site));
  }
}

cudaError_t run_block(std::mt19937& random) {
  start_threads();
  const std::vector<unsigned> lane_order = in_order(kWarp, random);
  Fibre* const end = fibres + blockDim.x;
  while (true) {
    for (const unsigned warp : in_order((blockDim.x + kWarp - 1) / kWarp, random)) {
      if (run_warp(warp * kWarp, lane_order) != cudaSuccess) return cudaErrorEmulated;
    }
    const Fibre* waiting =
        std::find_if(fibres, end, [](const Fibre& fibre) { return fibre.state == State::kAtBarrier; });
    if (waiting == end) return cudaSuccess;
    for (Fibre* fibre = fibres; fibre < end; ++fibre) {
      if (fibre->state != State::kAtBarrier || !same_site(fibre->site, waiting->site)) {
        return refuse("a barrier that only some threads reach," + where(waiting->site));
      }
      fibre->state = State::kReady;
    }
  }
}

cudaError_t check_launch(const cudaLaunchConfig_t& config) {
  const dim3 grid = config.gridDim, block = config.blockDim;
  if (grid.y * grid.z != 1 || block.y * block.z != 1)
    return refuse("more than one dimension, which it does not emulate");
  if (grid.x == 0 || block.x == 0) return refuse("an empty grid or block");
  if (grid.x > INT_MAX) return refuse("an oversized grid");
  if (block.x > kMaxThreads) return refuse("an oversized block");
  if (config.dynamicSmemBytes > kMaxShared) return refuse("oversized shared memory");
  return cudaSuccess;
}

cudaError_t run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  const std::lock_guard<std::mutex> lock(device_mutex);
  last_error.clear();
  if (check_launch(config) != cudaSuccess) return cudaErrorEmulated;
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  thread_body = &thread;
  void* shared = nullptr;  // of the exact size, and null if none was asked for
  if (config.dynamicSmemBytes && posix_memalign(&shared, 64, config.dynamicSmemBytes)) throw std::bad_alloc();
  const std::unique_ptr<void, void (*)(void*)> owner(shared, free);
  emulated_shared_memory = static_cast<unsigned char (*)[]>(shared);

  std::mt19937 random(gridDim.x);
  for (const unsigned block : in_order(gridDim.x, random)) {
    blockIdx = dim3(block, 0, 0);
    fill_with_junk(shared, config.dynamicSmemBytes);
    if (run_block(random) != cudaSuccess || !last_error.empty()) {
      ASAN_UNPOISON_MEMORY_REGION(stacks(), kMaxThreads * kStackBytes);  // the frames of threads that never finish
      return cudaErrorEmulated;
    }
  }
  return cudaSuccess;
}

cudaError_t submit(cudaStream_t stream, const std::function<cudaError_t()>& work) {
  if (!null_cuda_launch) return stream == kStream ? work() : refuse("work on a stream other than the host's");
  const auto later = [work] {
    if (work() == cudaSuccess) return;
    fprintf(stderr, "%s\n", last_error.c_str());
    abort();
  };
  return stream && !null_cuda_launch(stream, later) ? cudaSuccess
                                                    : refuse("work on the default stream, or another GPU's");
}

}  // namespace

cudaError_t launch(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  return submit(config.stream, [=] { return run_grid(config, thread); });
}

void barrier(Site site) { wait(State::kAtBarrier, site); }

const uint64_t* exchange(unsigned mask, uint64_t value, Site site) {
  fibres[threadIdx.x].mask = mask;
  fibres[threadIdx.x].offered = value;
  return wait(State::kAtExchange, site).received;
}

uint64_t shuffle(unsigned mask, uint64_t value, int source, Site site) {
  if (!(mask >> (source & 31) & 1)) refuse("a shuffle from a lane outside its mask," + where(site));
  return exchange(mask, value, site)[source & 31];
}

void fill_with_junk(void* memory, size_t bytes) {
  // As floats and ints: NaN and -1, then huge and positive, then tiny and hugely negative.
  const std::string order = order_name();
  if (bytes) memset(memory, order == "forward" ? 0xff : order == "backward" ? 0x7b : 0xa5, bytes);
}

}  // namespace emulator

const char* cudaGetErrorString(cudaError_t) { return emulator::last_error.c_str(); }

cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t stream) {
  return emulator::submit(stream, [=] { return memset(memory, value, bytes), cudaSuccess; });
}
