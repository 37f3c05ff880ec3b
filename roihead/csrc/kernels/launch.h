// What a host lends a kernel for one call, and what the kernel answers.
#pragma once

#include <atomic>
#include <cstdarg>
#include <cstdio>
#include <string>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#include "kernels/scalar.h"

namespace roihead {

struct [[nodiscard]] Status {
  std::string message;  // empty on success

  bool ok() const { return message.empty(); }
};

__attribute__((format(printf, 1, 2))) inline Status failure(const char* format, ...) {
  char text[512];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  return {text};
}

#define ROIHEAD_REQUIRE(condition, ...)                       \
  do {                                                        \
    if (!(condition)) return ::roihead::failure(__VA_ARGS__); \
  } while (false)

#define ROIHEAD_TRY(expression)                                                  \
  do {                                                                           \
    if (::roihead::Status status_ = (expression); !status_.ok()) return status_; \
  } while (false)

// Note: sizing the workspace
// A kernel begins by taking its arrays from the workspace, and then returns if `sizing()`. The host calls it once
// that way, with shapes but no data, to learn the size. One piece of code thus states the size and the layout.
// The size may only grow with the shapes, since TensorRT asks once, for the largest ones.
class Workspace {
 public:
  static constexpr size_t kAlignment = 64;

  Workspace() = default;
  explicit Workspace(void* memory) : base_(round_up_address(reinterpret_cast<uintptr_t>(memory))), sizing_(false) {}

  template <class T>
  T* take(int64_t count) {
    const uintptr_t start = round_up_address(used_);
    used_ = start + static_cast<size_t>(count) * sizeof(T);
#ifdef __SANITIZE_ADDRESS__  // a guard after each array, so that an overrun shows
    if (!sizing_) ASAN_POISON_MEMORY_REGION(reinterpret_cast<void*>(base_ + used_), kAlignment);
    used_ += kAlignment;
#endif
    return reinterpret_cast<T*>(base_ + start);
  }

  bool sizing() const { return sizing_; }

  // Leaves room to align memory from any allocator.
  size_t bytes() const { return used_ == 0 ? 0 : used_ + kAlignment - 1; }

 private:
  static uintptr_t round_up_address(uintptr_t address) { return (address + kAlignment - 1) / kAlignment * kAlignment; }

  uintptr_t base_ = 0;
  size_t used_ = 0;
  bool sizing_ = true;
};

// The host's thread pool. The default runs everything on the calling thread.
struct Threads {
  using Worker = void (*)(void* argument, size_t worker);

  int count = 1;
  void* host = nullptr;
  void (*run)(void* host, int workers, Worker worker, void* argument) = nullptr;

  // Calls body(task, worker) for each task. No two calls with the same worker overlap, so it can index scratch memory.
  template <class Body>
  void for_each(int64_t tasks, int max_workers, const Body& body) const {
    std::atomic<int64_t> next{0};
    auto drain = [&](size_t worker) {
      for (int64_t task; (task = next.fetch_add(1, std::memory_order_relaxed)) < tasks;) {
        body(task, static_cast<int>(worker));
      }
    };
    const int workers = static_cast<int>(smaller<int64_t>(tasks, smaller(count, max_workers)));
    if (workers <= 1) return drain(0);
    run(
        host, workers, [](void* argument, size_t worker) { (*static_cast<decltype(drain)*>(argument))(worker); },
        &drain);
  }

  template <class Body>
  void for_each(int64_t tasks, const Body& body) const {
    for_each(tasks, count, body);
  }
};

enum class Device { kCpu, kCuda };

struct Launch {
  Device device = Device::kCpu;
  Threads threads;         // on a CPU
  void* stream = nullptr;  // on a GPU
  Workspace workspace;
};

// Declares a kernel's builds. Each CPU file is compiled once per instruction set, into the namespace ROIHEAD_ISA.
#define ROIHEAD_DECLARE_KERNEL(name, Params) \
  namespace baseline {                       \
  Status name(const Params&, Launch&);       \
  }                                          \
  namespace avx2 {                           \
  Status name(const Params&, Launch&);       \
  }                                          \
  namespace avx512 {                         \
  Status name(const Params&, Launch&);       \
  }                                          \
  namespace cuda {                           \
  Status name(const Params&, Launch&);       \
  }

}  // namespace roihead
