#include "kernels/cuda/fixed_sums.cuh"

namespace roihead::cuda {
namespace {

constexpr int kThreads = 128;

// A plane that received anything but finite values is all NaN, which is what a loss scaler looks for.
template <class Real>
__global__ void __launch_bounds__(kThreads) write_gradient(ROIHEAD_PARAMS FixedSums p) {
  const int64_t* size = p.grad.size;
  const int64_t index = grid_thread_index(), row = index / size[3], plane = row / size[2];
  if (plane >= size[0] * size[1]) return;
  const Real sum = std::ldexp(static_cast<Real>(static_cast<long long>(p.sums[index])), -p.planes[plane].exponent());
  p.grad.set_real(p.planes[plane].finite() ? sum : Real(NAN), plane / size[1], plane % size[1], row % size[2],
                  index % size[3]);
}

}  // namespace

Status FixedSums::clear(const Launch& launch) const {
  ROIHEAD_TRY(zero(launch, planes, grad.size[0] * grad.size[1]));
  return zero(launch, sums, grad.elements());
}

Status FixedSums::write(const Launch& launch) const {
  const auto kernel = grad.dtype == DType::kFloat64 ? write_gradient<double> : write_gradient<float>;
  return launch_kernel(launch, ceil_div(grad.elements(), kThreads), kThreads, kernel, *this);
}

}  // namespace roihead::cuda
