// The gradient of a map, for the backward passes that scatter.
//
// Note: sums that repeat
// Float atomics would make the sums depend on the order of arrival. These are 64-bit integers instead, for which order
// does not matter. Each plane of the gradient has its own unit, a power of two, from its largest incoming value and the
// number of them, so that no sum can overflow. With a million of them the unit is 2^-38 of the largest.
#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/tensor.h"

namespace roihead::cuda {

// After `clear`, one kernel tells each plane what to `expect`, a second calls `add`, and `write` fills the gradient.
struct FixedSums {
  using Fixed = unsigned long long;  // in two's complement, since CUDA's atomicAdd is unsigned

  // What a plane receives. Zeros mean nothing.
  struct Incoming {
    Fixed largest;  // the bits of a double that is not negative, which order as it does. NaN comes last
    Fixed count;

    __device__ void include(double value) {
      largest = larger(largest, bit_cast<Fixed>(value) << 1 >> 1);
      ++count;
    }
    // A value times 2^exponent() is in the plane's unit. A sample's weights sum to at most 9, where it extrapolates.
    __device__ int exponent() const {
      return 58 - (static_cast<int>(largest >> 52) - 1022) -
             (static_cast<int>(bit_cast<Fixed>(static_cast<double>(count)) >> 52) - 1022);
    }
    __device__ bool finite() const { return is_finite(bit_cast<double>(largest)); }
  };

  Tensor grad;  // [B, C, H, W]. A plane's number is image * C + channel
  Incoming* planes;
  Fixed* sums;

  FixedSums() = default;
  FixedSums(Workspace& workspace, const Tensor& grad)
      : grad(grad),
        planes(workspace.take<Incoming>(grad.size[0] * grad.size[1])),
        sums(workspace.take<Fixed>(grad.elements())) {}

  Status clear(const Launch& launch) const;
  Status write(const Launch& launch) const;

  __device__ void expect(int64_t plane, const Incoming& incoming) const {
    atomicMax(&planes[plane].largest, incoming.largest);
    atomicAdd(&planes[plane].count, incoming.count);
  }

  template <class Real>
  __device__ Real in_units(int64_t plane, Real value) const {
    return planes[plane].finite() ? std::ldexp(value, planes[plane].exponent()) : 0;
  }

  template <class Real>
  __device__ void add(int64_t plane, int y, int x, Real units) const {
    atomicAdd(&sums[(plane * grad.size[2] + y) * grad.size[3] + x], static_cast<Fixed>(std::llrint(units)));
  }
};

}  // namespace roihead::cuda
