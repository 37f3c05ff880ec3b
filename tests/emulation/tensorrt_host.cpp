// Calls the C++ plugins' virtual methods for the tests, as TensorRT does. support/plugins.py is the Python side.
#include <NvInferRuntime.h>

#include <algorithm>
#include <deque>
#include <string_view>
#include <vector>

using namespace nvinfer1;

extern "C" IPluginCreatorInterface* const* getCreators(int32_t& count);

namespace {

// A dimension that is simply its value. Plugins may only pass it back to the builder.
struct Number : IDimensionExpr {
  int64_t value;
  explicit Number(int64_t value) : value(value) { mImpl = nullptr; }
  ~Number() noexcept override = default;
};

int64_t value_of(const IDimensionExpr& expression) { return static_cast<const Number&>(expression).value; }

class Calculator : public IExprBuilder, apiv::VExprBuilder {
 public:
  Calculator() { mImpl = this; }
  ~Calculator() noexcept override = default;

  const IDimensionExpr* number(int64_t value) { return &numbers_.emplace_back(value); }

 private:
  const IDimensionExpr* constant(int64_t value) override { return number(value); }

  const IDimensionExpr* operation(DimensionOperation op, const IDimensionExpr& a, const IDimensionExpr& b) override {
    if (op == DimensionOperation::kPROD) return number(value_of(a) * value_of(b));
    if (op == DimensionOperation::kFLOOR_DIV) return number(value_of(a) / value_of(b));
    if (op == DimensionOperation::kCEIL_DIV) return number((value_of(a) + value_of(b) - 1) / value_of(b));
    if (op == DimensionOperation::kSUM) return number(value_of(a) + value_of(b));
    if (op == DimensionOperation::kMIN) return number(std::min(value_of(a), value_of(b)));
    return op == DimensionOperation::kMAX ? number(std::max(value_of(a), value_of(b))) : nullptr;
  }

  const IDimensionExpr* declareSizeTensor(int32_t, const IDimensionExpr&, const IDimensionExpr&) override {
    return nullptr;
  }

  std::deque<Number> numbers_;
};

IPluginV3OneBuild& build(IPluginV3* plugin) {
  return *static_cast<IPluginV3OneBuild*>(plugin->getCapabilityInterface(PluginCapabilityType::kBUILD));
}

IPluginV3OneRuntime& runtime(IPluginV3* plugin) {
  return *static_cast<IPluginV3OneRuntime*>(plugin->getCapabilityInterface(PluginCapabilityType::kRUNTIME));
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

IPluginCreatorV3One* host_creator(const char* space, const char* name, const char* version) {
  int32_t count;
  IPluginCreatorInterface* const* creators = getCreators(count);
  for (int32_t i = 0; i < count; ++i) {
    auto* creator = static_cast<IPluginCreatorV3One*>(creators[i]);
    if (creator->getPluginNamespace() == std::string_view(space) &&
        creator->getPluginName() == std::string_view(name) &&
        creator->getPluginVersion() == std::string_view(version)) {
      return creator;
    }
  }
  return nullptr;
}

const PluginFieldCollection* host_field_names(IPluginCreatorV3One* creator) { return creator->getFieldNames(); }

IPluginV3* host_create(IPluginCreatorV3One* creator, const PluginFieldCollection* fields, bool at_runtime) {
  return creator->createPlugin("node", fields, at_runtime ? TensorRTPhase::kRUNTIME : TensorRTPhase::kBUILD);
}

IPluginV3* host_clone(IPluginV3* plugin) { return plugin->clone(); }
IPluginV3* host_attach(IPluginV3* plugin) { return runtime(plugin).attachToContext(nullptr); }
void host_destroy(IPluginV3* plugin) { delete plugin; }
const PluginFieldCollection* host_fields(IPluginV3* plugin) { return runtime(plugin).getFieldsToSerialize(); }
int32_t host_output_count(IPluginV3* plugin) { return build(plugin).getNbOutputs(); }

int32_t host_output_types(IPluginV3* plugin, const DataType* inputs, int32_t count, DataType* outputs) {
  return build(plugin).getOutputDataTypes(outputs, host_output_count(plugin), inputs, count);
}

int32_t host_output_shapes(IPluginV3* plugin, const Dims* inputs, int32_t count, Dims* outputs) {
  Calculator calculator;
  std::vector<DimsExprs> in(count), out(host_output_count(plugin));
  for (int32_t i = 0; i < count; ++i) {
    in[i].nbDims = inputs[i].nbDims;
    for (int32_t axis = 0; axis < in[i].nbDims; ++axis) in[i].d[axis] = calculator.number(inputs[i].d[axis]);
  }
  if (build(plugin).getOutputShapes(in.data(), count, nullptr, 0, out.data(), host_output_count(plugin), calculator))
    return -1;
  for (size_t i = 0; i < out.size(); ++i) {
    outputs[i].nbDims = out[i].nbDims;
    for (int32_t axis = 0; axis < out[i].nbDims; ++axis) outputs[i].d[axis] = value_of(*out[i].d[axis]);
  }
  return 0;
}

int32_t host_supports(IPluginV3* plugin, int32_t position, const DynamicPluginTensorDesc* all, int32_t count) {
  return build(plugin).supportsFormatCombination(position, all, count, host_output_count(plugin));
}

int32_t host_configure(IPluginV3* plugin, const DynamicPluginTensorDesc* all, int32_t count, size_t* workspace) {
  if (build(plugin).configurePlugin(all, count, all + count, host_output_count(plugin))) return -1;
  *workspace = build(plugin).getWorkspaceSize(all, count, all + count, host_output_count(plugin));
  return 0;
}

int32_t host_enqueue(IPluginV3* plugin, const PluginTensorDesc* all, int32_t count, void* const* data, void* workspace,
                     cudaStream_t stream) {
  if (runtime(plugin).onShapeChange(all, count, all + count, host_output_count(plugin))) return -1;
  return runtime(plugin).enqueue(all, all + count, data, data + count, workspace, stream);
}
}
#pragma GCC visibility pop
