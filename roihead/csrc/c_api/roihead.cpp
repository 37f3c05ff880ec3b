#include "c_api/roihead.h"

#include <algorithm>
#include <future>
#include <stdexcept>

#include "kernels/table.h"

namespace roihead {
namespace {

// Every string in the table is a plain name, so nothing needs escaping.
std::string json(const char* text) { return '"' + std::string(text) + '"'; }
std::string json(bool value) { return value ? "true" : "false"; }

template <class Items, class Describe>
std::string json_list(const Items& items, Describe describe) {
  std::string text;
  for (const auto& item : items) text += (text.empty() ? "" : ",") + describe(item);
  return "[" + text + "]";
}

std::string json_object(std::initializer_list<std::pair<const char*, std::string>> members) {
  const std::string list =
      json_list(members, [](const auto& member) { return json(member.first) + ":" + member.second; });
  return "{" + list.substr(1, list.size() - 2) + "}";
}

std::string describe_port(const Port& port) {
  constexpr const char* kRoles[] = {"features", "real", "index", "mask", "wide", "pixels"};
  constexpr const char* kSteps[] = {"constant", "attribute", "input", "add", "multiply",
                                    "divide",   "divide_up", "min",   "max"};
  auto step = [&](const Step& s) {
    return json_object(
        {{"kind", json(kSteps[s.kind])}, {"index", std::to_string(s.index)}, {"axis", std::to_string(s.axis)}});
  };
  auto dimension = [&](const Dimension& d) {
    return json_object({{"steps", json_list(d.steps, step)}, {"bound", json(d.bound)}});
  };
  return json_object({{"name", json(port.name)},
                      {"role", json(kRoles[static_cast<int>(port.role)])},
                      {"is_list", json(port.list)},
                      {"shape", json_list(port.dimensions, dimension)}});
}

std::string describe_op(const Op& op) {
  constexpr const char* kKinds[] = {"bool", "int", "float", "ints", "floats"};
  auto attribute = [&](const Attribute& a) {
    return json_object({{"name", json(a.name)},
                        {"kind", json(kKinds[a.kind])},
                        {"default", a.default_value ? number_text(*a.default_value) : "null"}});
  };
  auto backward = [](const Backward& b) {
    return json_object({{"input", json(b.input)}, {"op", json(b.op)}, {"linear", json(b.linear)}});
  };
  return json_object({{"name", json(op.name)},
                      {"version", std::to_string(op.version)},
                      {"deployable", json(op.deployable)},
                      {"offers_channels_last", json(op.offers_channels_last)},
                      {"inputs", json_list(op.inputs, describe_port)},
                      {"outputs", json_list(op.outputs, describe_port)},
                      {"attributes", json_list(op.attributes, attribute)},
                      {"backward", json_list(op.backward, backward)},
                      {"constant_outputs", json(op.constant_outputs)},
                      {"quantised", json(op.quantised)}});
}

std::string describe() {
  std::vector<DType> dtypes;
  for (int i = 0; i < static_cast<int>(DType::kOther); ++i) dtypes.push_back(static_cast<DType>(i));
  Target target;
  const bool runs = choose_target(Device::kCpu, target).ok();
  return json_object({{"cpu_isa", runs ? json(target_name(target)) : "null"},
                      {"cuda_architectures", json(ROIHEAD_CUDA_ARCHITECTURES)},
                      {"dtypes", json_list(dtypes, [](DType dtype) { return json(dtype_name(dtype)); })},
                      {"ops", json_list(op_table(), describe_op)}});
}

Tensor view_of(const RoiheadTensor& tensor) {
  Tensor view{tensor.data, static_cast<DType>(tensor.dtype), tensor.rank, {}, {}};
  std::copy_n(tensor.size, std::clamp(tensor.rank, 0, kMaxRank), view.size);
  std::copy_n(tensor.stride, std::clamp(tensor.rank, 0, kMaxRank), view.stride);
  return view;
}

void on_new_threads(void*, int workers, Threads::Worker worker, void* argument) {
  std::vector<std::future<void>> others;  // each waits for its thread as it goes
  for (int i = 1; i < workers; ++i) others.push_back(std::async(std::launch::async, worker, argument, i));
  worker(argument, 0);
}

// Runs body(call), and turns its status or exception into the C API's result.
template <class Body>
const char* with_call(const RoiheadCall& given, Body body) {
  thread_local std::string error;
  try {
    const auto op = std::find_if(op_table().begin(), op_table().end(),
                                 [&](const Op& row) { return std::string_view(row.name) == given.op; });
    if (op == op_table().end()) throw std::invalid_argument(std::string("roihead has no op ") + given.op);
    Call call(*op, given.on_cuda ? Device::kCuda : Device::kCpu);
    call.launch.threads = {std::max(given.threads, 1), nullptr, on_new_threads};
    for (const RoiheadAttribute* a = given.attributes; a < given.attributes + given.attribute_count; ++a) {
      call.attributes.emplace_back(a->values, a->values + a->count);
    }
    for (size_t i = 0; i < given.input_count; ++i) call.inputs.push_back(view_of(given.inputs[i]));
    error = body(call).message;
  } catch (const std::exception& exception) {
    error = exception.what();
  }
  return error.empty() ? nullptr : error.c_str();
}

}  // namespace
}  // namespace roihead

using roihead::Call;
using roihead::Status;

const char* roihead_describe() {
  static const std::string description = roihead::describe();
  return description.c_str();
}

const char* roihead_check_attributes(const RoiheadCall* given) {
  return roihead::with_call(*given, [](Call& call) { return call.op.complete_attributes(call.attributes); });
}

const char* roihead_prepare(const RoiheadCall* given, size_t* workspace_bytes) {
  return roihead::with_call(*given, [&](Call& call) -> Status {
    ROIHEAD_TRY(call.prepare());
    ROIHEAD_TRY(call.check_output_count(given->output_count));
    for (size_t i = 0; i < given->output_count; ++i) {
      const roihead::Tensor& output = call.outputs[i];
      given->outputs[i] = {nullptr, static_cast<int32_t>(output.dtype), output.rank, {}, {}};
      std::copy_n(output.size, output.rank, given->outputs[i].size);
      std::copy_n(output.stride, output.rank, given->outputs[i].stride);
    }
    *workspace_bytes = call.workspace_bytes;
    return {};
  });
}

const char* roihead_run(const RoiheadCall* given, void* workspace, void* stream) {
  return roihead::with_call(*given, [&](Call& call) -> Status {
    ROIHEAD_TRY(call.prepare());
    ROIHEAD_TRY(call.check_output_count(given->output_count));
    for (size_t i = 0; i < given->output_count; ++i)
      ROIHEAD_TRY(call.adopt_output(i, roihead::view_of(given->outputs[i])));
    ROIHEAD_REQUIRE(workspace || call.workspace_bytes == 0, "the call needs a workspace of %zu bytes",
                    call.workspace_bytes);
    call.launch.stream = stream;
    call.outputs_are_zero = given->outputs_are_zero != 0;
    return call.run(workspace);
  });
}
