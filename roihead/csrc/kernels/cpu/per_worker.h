// Scratch memory for each of a CPU kernel's threads.
#pragma once

#include <algorithm>

#include "kernels/launch.h"

namespace roihead::ROIHEAD_ISA {

// What make(workspace) builds, for each worker. On huge maps it allows fewer workers rather than ask for gigabytes.
template <class Make>
class PerWorker {
 public:
  PerWorker(Launch& launch, Make make) : make_(make) {
    constexpr int64_t kBudget = int64_t{1} << 30;
    Workspace sizer;
    make(sizer);
    bytes_ = std::max<int64_t>(sizer.bytes(), 1);
    workers_ = static_cast<int>(std::clamp<int64_t>(kBudget / bytes_, 1, launch.threads.count));
    memory_ = launch.workspace.take<char>(workers_ * bytes_);
  }

  int workers() const { return workers_; }

  auto operator[](int worker) const {
    Workspace own(memory_ + worker * bytes_);
    return make_(own);
  }

 private:
  Make make_;
  int workers_;
  int64_t bytes_;
  char* memory_;
};

}  // namespace roihead::ROIHEAD_ISA
