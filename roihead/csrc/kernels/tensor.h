// A strided view of memory that the caller owns.
#pragma once

#include "kernels/scalar.h"

namespace roihead {

// The numbers are part of the C API.
enum class DType : int32_t {
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kInt32,
  kInt64,
  kUInt8,
  kBool,
  kUInt16,
  kInt8,
  kOther
};
constexpr int kElementBytes[] = {2, 2, 4, 8, 4, 8, 1, 1, 2, 1};

constexpr int kMaxRank = 4;
constexpr int kMaxLevels = 8;
constexpr int64_t kMaxElements = int64_t{1} << 40;  // which leaves strides, bytes and workspaces room in 64 bits

struct Tensor {
  void* data;
  DType dtype;
  int32_t rank;
  int64_t size[kMaxRank];
  int64_t stride[kMaxRank];  // in elements

  // For a tensor whose dtype is known to be T.
  template <class T>
  ROIHEAD_HD T* at(int64_t i = 0, int64_t j = 0, int64_t k = 0, int64_t l = 0) const {
    return static_cast<T*>(data) + i * stride[0] + j * stride[1] + k * stride[2] + l * stride[3];
  }

  // Reads any float dtype. The branch is cheap outside inner loops, and saves a kernel per combination of dtypes.
  template <class Real = float>
  ROIHEAD_HD Real real(int64_t i = 0, int64_t j = 0, int64_t k = 0, int64_t l = 0) const {
    if (dtype == DType::kFloat32) return *at<float>(i, j, k, l);
    if (dtype == DType::kFloat16) return static_cast<float>(*at<Half>(i, j, k, l));
    if (dtype == DType::kBFloat16) return static_cast<float>(*at<BFloat16>(i, j, k, l));
    return static_cast<Real>(*at<double>(i, j, k, l));
  }

  template <class Real>
  ROIHEAD_HD void set_real(Real value, int64_t i, int64_t j, int64_t k, int64_t l) const {
    const auto narrow = static_cast<float>(value);
    if (dtype == DType::kFloat32) *at<float>(i, j, k, l) = narrow;
    if (dtype == DType::kFloat16) *at<Half>(i, j, k, l) = Half(narrow);
    if (dtype == DType::kBFloat16) *at<BFloat16>(i, j, k, l) = BFloat16(narrow);
    if (dtype == DType::kFloat64) *at<double>(i, j, k, l) = value;
  }

  // Reads either integer dtype.
  ROIHEAD_HD int64_t integer(int64_t i = 0, int64_t j = 0) const {
    return dtype == DType::kInt32 ? *at<int32_t>(i, j) : *at<int64_t>(i, j);
  }

  int64_t elements() const {
    int64_t count = 1;
    for (int axis = 0; axis < rank; ++axis) count *= size[axis];
    return count;
  }

  // An empty dimension counts as 1, as it does in strides.
  bool is_too_large() const {
    double count = 1;
    for (int axis = 0; axis < rank; ++axis) count *= static_cast<double>(larger<int64_t>(size[axis], 1));
    return count > static_cast<double>(kMaxElements);
  }

  // Sets the strides of a dense tensor in row-major order.
  void make_contiguous() {
    int64_t step = 1;
    for (int axis = rank - 1; axis >= 0; --axis) {
      stride[axis] = step;
      step *= larger<int64_t>(size[axis], 1);
    }
  }

  // Sets the strides of an [N, C, H, W] tensor stored as N, H, W, C, with C padded to a multiple.
  void make_channels_last(int64_t channel_multiple = 1) {
    stride[1] = 1;
    stride[3] = round_up(larger<int64_t>(size[1], 1), channel_multiple);
    stride[2] = stride[3] * larger<int64_t>(size[3], 1);
    stride[0] = stride[2] * larger<int64_t>(size[2], 1);
  }
};

// Calls `body` with a value of the element type that a float dtype names.
template <class Body>
auto with_float_type(DType dtype, Body&& body) {
  if (dtype == DType::kFloat16) return body(Half{});
  if (dtype == DType::kBFloat16) return body(BFloat16{});
  if (dtype == DType::kFloat64) return body(double{});
  return body(float{});
}

// The same for int8 and uint8.
template <class Body>
auto with_quantised_type(DType dtype, Body&& body) {
  return dtype == DType::kInt8 ? body(Quantised<int8_t>{}) : body(Quantised<uint8_t>{});
}

}  // namespace roihead
