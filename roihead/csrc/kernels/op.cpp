#include "kernels/op.h"

#include <algorithm>
#include <climits>
#include <optional>
#include <stdexcept>

#include "kernels/pages.h"

namespace roihead {
namespace {

// Returns -1 for a size that overflows, or that divides by 0.
int64_t evaluate(const Call& call, const Dimension& dimension) {
  const auto value = [&](const Step& step) -> int64_t {
    if (step.kind == Step::kInput) return call.inputs[step.index].size[step.axis];
    return step.kind == Step::kAttribute ? static_cast<int64_t>(call.attributes[step.index].front()) : step.index;
  };
  return dimension.size(value, [](Step::Kind kind, int64_t a, int64_t b) -> int64_t {
    int64_t result;
    if (a < 0 || b < 0) return -1;
    if (kind == Step::kAdd) return __builtin_add_overflow(a, b, &result) ? -1 : result;
    if (kind == Step::kMultiply) return __builtin_mul_overflow(a, b, &result) ? -1 : result;
    if (kind == Step::kMin || kind == Step::kMax) return kind == Step::kMin ? smaller(a, b) : larger(a, b);
    return b == 0 ? -1 : a / b + (kind == Step::kDivideUp && a % b);
  });
}

std::string shape_text(const Tensor& tensor) {
  std::string text;
  for (int axis = 0; axis < tensor.rank; ++axis) text += (axis ? " " : "") + std::to_string(tensor.size[axis]);
  return text;
}

Status check_size(const Port& port, const Tensor& tensor) {
  ROIHEAD_REQUIRE(!tensor.is_too_large(), "%s has shape [%s], and the limit is %ld elements", port.name,
                  shape_text(tensor).c_str(), kMaxElements);
  return {};
}

Status check_shape(const Call& call, const Port& port, const Tensor& tensor) {
  const int rank = static_cast<int>(port.dimensions.size());
  ROIHEAD_REQUIRE(tensor.rank == rank, "%s must have the %d dimensions [%s], but has %d", port.name, rank, port.shape,
                  tensor.rank);
  for (int axis = 0; axis < rank; ++axis) {
    ROIHEAD_REQUIRE(tensor.size[axis] >= 0 && tensor.size[axis] <= INT_MAX,
                    "%s has shape [%s], and the limit for a dimension is %d", port.name, shape_text(tensor).c_str(),
                    INT_MAX);
    if (port.dimensions[axis].steps.empty()) continue;
    const int64_t expected = evaluate(call, port.dimensions[axis]);
    ROIHEAD_REQUIRE(tensor.size[axis] == expected, "%s must have shape [%s], with %ld in dimension %d, but has [%s]",
                    port.name, port.shape, expected, axis, shape_text(tensor).c_str());
  }
  return check_size(port, tensor);
}

Status check_dtype(const Port& port, DType dtype, bool quantised, std::optional<DType>& features) {
  if (port.role == Role::kIndex) {
    ROIHEAD_REQUIRE(dtype == DType::kInt32 || dtype == DType::kInt64, "%s must be int32 or int64, but is %s", port.name,
                    dtype_name(dtype));
    return {};
  }
  if (port.role == Role::kMask) {
    ROIHEAD_REQUIRE(dtype == DType::kBool || dtype == DType::kUInt8, "%s must be bool or uint8, but is %s", port.name,
                    dtype_name(dtype));
    return {};
  }
  const bool is_float = dtype >= DType::kFloat16 && dtype <= DType::kFloat64;
  if (port.role == Role::kPixels) {
    ROIHEAD_REQUIRE(is_float || dtype == DType::kUInt8 || dtype == DType::kUInt16,
                    "%s must be uint8, uint16 or a float, but is %s", port.name, dtype_name(dtype));
    return {};
  }
  if (port.role == Role::kFeatures && quantised) {
    ROIHEAD_REQUIRE(dtype == DType::kInt8 || dtype == DType::kUInt8, "%s must be int8 or uint8, but is %s", port.name,
                    dtype_name(dtype));
  } else {
    ROIHEAD_REQUIRE(is_float, "%s must be float16, bfloat16, float32 or float64, but is %s", port.name,
                    dtype_name(dtype));
  }
  if (port.role == Role::kFeatures) {
    ROIHEAD_REQUIRE(features.value_or(dtype) == dtype, "%s must share one dtype, but found %s and %s", port.name,
                    dtype_name(*features), dtype_name(dtype));
    features = dtype;
  }
  return {};
}

Status describe_output(const Call& call, const Port& port, Tensor& output) {
  for (const Dimension& dimension : port.dimensions) {
    int64_t size = evaluate(call, dimension);
    ROIHEAD_REQUIRE(size >= 0, "%s has no size, since an input is empty or vast", port.name);
    ROIHEAD_REQUIRE(size <= INT_MAX, "%s would have %ld in dimension %d, and the limit for a dimension is %d",
                    port.name, size, output.rank, INT_MAX);
    if (dimension.bound)
      size = std::max<int64_t>(1, call.launch.device == Device::kCpu ? call.op.true_size(call) : size);
    output.size[output.rank++] = size;
  }
  return check_size(port, output);
}

Status prepare_call(Call& call) {
  const Op& op = call.op;
  ROIHEAD_TRY(op.complete_attributes(call.attributes));
  ROIHEAD_TRY(op.check_input_count(call.inputs.size()));
  std::optional<DType> features;
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    ROIHEAD_TRY(check_dtype(op.input(i), call.inputs[i].dtype, op.quantised, features));
    ROIHEAD_TRY(check_shape(call, op.input(i), call.inputs[i]));
  }

  call.outputs.clear();
  if (op.outputs.front().list) {
    call.outputs.assign(call.inputs.begin() + op.inputs.size() - 1, call.inputs.end());
  } else {
    for (const Port& port : op.outputs) ROIHEAD_TRY(describe_output(call, port, call.outputs.emplace_back()));
  }
  for (size_t i = 0; i < call.outputs.size(); ++i) {
    call.outputs[i].data = nullptr;
    call.outputs[i].dtype = output_dtype(op.output(i).role, features.value_or(DType::kFloat32));
    call.outputs[i].make_contiguous();
  }

  call.launch.workspace = Workspace();
  ROIHEAD_TRY(op.launcher(call, call.launch));
  call.workspace_bytes = call.launch.workspace.bytes();
  return {};
}

Status named(const Op& op, Status status) {
  if (!status.ok()) status.message = "roihead::" + std::string(op.name) + ": " + status.message;
  return status;
}

}  // namespace

const char* dtype_name(DType dtype) {
  constexpr const char* kNames[] = {"float16", "bfloat16", "float32", "float64", "int32",
                                    "int64",   "uint8",    "bool",    "uint16",  "int8"};
  return dtype >= DType::kFloat16 && dtype < DType::kOther ? kNames[static_cast<int>(dtype)] : "another type";
}

DType output_dtype(Role role, DType features) {
  if (role == Role::kMask) return DType::kBool;
  if (role == Role::kWide) return features == DType::kFloat64 ? features : DType::kFloat32;
  return role == Role::kFeatures ? features : role == Role::kIndex ? DType::kInt32 : DType::kFloat32;
}

Status Op::complete_attributes(std::vector<Values>& values) const {
  ROIHEAD_REQUIRE(values.size() == attributes.size(), "expected %zu attributes, but got %zu", attributes.size(),
                  values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    const Attribute& attribute = attributes[i];
    if (values[i].empty() && attribute.default_value) values[i] = {*attribute.default_value};
    ROIHEAD_REQUIRE(attribute.is_list() || values[i].size() == 1, "the attribute %s must be given, as one %s",
                    attribute.name, attribute.is_float() ? "float" : "integer");
    for (const double value : values[i]) {
      ROIHEAD_REQUIRE(value >= attribute.min && value <= attribute.max,
                      "%s is %.9g, outside its limits of %.9g to %.9g", attribute.name, value, attribute.min,
                      attribute.max);
    }
  }
  return {};
}

Status Op::check_input_count(size_t count) const {
  const Port& last = inputs.back();
  ROIHEAD_REQUIRE(!last.list || count + 1 != inputs.size(), "%s must hold at least one tensor", last.name);
  ROIHEAD_REQUIRE(last.list ? count >= inputs.size() : count == inputs.size(), "expected %zu inputs, but got %zu",
                  inputs.size(), count);
  return {};
}

Status Call::prepare() { return named(op, prepare_call(*this)); }

Status Call::run(void* workspace) {
  if (launch.device == Device::kCpu && op.sparse_outputs) {
    outputs_are_zero = outputs_are_zero || std::all_of(outputs.begin(), outputs.end(), [&](const Tensor& output) {
                         return zero_lazily(output, owns_outputs);
                       });
  } else if (launch.device == Device::kCpu) {
    for (const Tensor& output : outputs) fault_in(output, launch.threads);
  }
  if (launch.device == Device::kCpu) {  // only the pages that the kernel touches are faulted in
    Pages(Tensor{workspace, DType::kUInt8, 1, {static_cast<int64_t>(workspace_bytes)}, {1}}).advise(MADV_HUGEPAGE);
  }
  launch.workspace = Workspace(workspace);
  return named(op, op.launcher(*this, launch));
}

Status Call::check_output_count(size_t count) const {
  if (count == outputs.size()) return {};
  return named(op, failure("expected %zu outputs, but got %zu", outputs.size(), count));
}

Status Call::adopt_output(size_t index, const Tensor& allocated) {
  Tensor& output = outputs[index];
  if (allocated.dtype != output.dtype || allocated.rank != output.rank ||
      !std::equal(output.size, output.size + output.rank, allocated.size)) {
    return named(op, failure("the output %s must be %s [%s]", op.output(index).name, dtype_name(output.dtype),
                             shape_text(output).c_str()));
  }
  output = allocated;
  return {};
}

const Values& Call::list(std::string_view attribute) const {
  for (size_t i = 0; i < attributes.size(); ++i) {
    if (op.attributes[i].name == attribute) return attributes[i];
  }
  throw std::logic_error(std::string(op.name) + " has no attribute " + std::string(attribute));
}

}  // namespace roihead
