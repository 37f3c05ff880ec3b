// Fuzzes the fields that a TensorRT plugin is created from, as a damaged ONNX file or engine would give them.
// A plugin that is made must come back from its own serialised fields, and must take any shapes without a crash.
#include <NvInferRuntime.h>

#include <cstdlib>
#include <deque>
#include <memory>

#include "choices.h"

using namespace nvinfer1;
using roihead::Attribute;

extern "C" IPluginCreatorInterface* const* getCreators(int32_t& count);

namespace {

template <class T>
void append(std::vector<char>& bytes, T value) {
  bytes.insert(bytes.end(), reinterpret_cast<char*>(&value), reinterpret_cast<char*>(&value + 1));
}

PluginField make_field(roihead::Choices& choices, const Attribute& attribute, std::vector<char>& bytes) {
  auto type = attribute.is_float() ? PluginFieldType::kFLOAT32 : PluginFieldType::kINT64;
  if (choices.sometimes()) type = static_cast<PluginFieldType>(choices.up_to(14));
  const auto length = static_cast<int32_t>(attribute.is_list() || choices.rarely() ? choices.up_to(9) - 1 : 1);
  bytes.push_back(0);  // so that the values are not aligned
  for (int32_t i = 0; i < length; ++i) {
    const double value = choices.value_of(attribute);
    const int64_t whole = std::fabs(value) < 9e18 ? static_cast<int64_t>(value) : roihead::bit_cast<int64_t>(value);
    if (type == PluginFieldType::kFLOAT32) append(bytes, static_cast<float>(value));
    if (type == PluginFieldType::kINT32) append(bytes, static_cast<int32_t>(whole));
    if (type == PluginFieldType::kINT64) append(bytes, whole);
  }
  bytes.shrink_to_fit();
  const char* name = choices.rarely() ? nullptr : choices.rarely() ? "other" : attribute.name;
  return {name, choices.rarely() ? nullptr : bytes.data() + 1, type, length};
}

void configure(roihead::Choices& choices, const roihead::Op& op, IPluginV3& plugin) {
  auto& build = *static_cast<IPluginV3OneBuild*>(plugin.getCapabilityInterface(PluginCapabilityType::kBUILD));
  const auto inputs = static_cast<int32_t>(op.inputs.size() + (choices.sometimes() ? choices.up_to(4) - 1 : 0));
  std::vector<DynamicPluginTensorDesc> all(inputs + op.outputs.size());
  const int64_t usual = choices.size();
  for (int32_t i = 0; i < inputs; ++i) {
    const std::string_view shape = op.input(i).shape;
    Dims& dims = all[i].max;
    dims.nbDims = choices.rarely() ? choices.up_to(8) : 1 + std::count(shape.begin(), shape.end(), ' ');
    for (int32_t axis = 0; axis < dims.nbDims; ++axis) dims.d[axis] = choices.ConsumeBool() ? choices.size() : usual;
    const auto type = op.input(i).role == roihead::Role::kIndex ? DataType::kINT32 : DataType::kFLOAT;
    all[i].desc = {dims, choices.sometimes() ? static_cast<DataType>(choices.up_to(10)) : type,
                   choices.sometimes() ? TensorFormat::kHWC8 : TensorFormat::kLINEAR, 1};
  }
  const int32_t outputs = build.getNbOutputs();
  for (int32_t i = 0; i < inputs + outputs; ++i) build.supportsFormatCombination(i, all.data(), inputs, outputs);
  build.configurePlugin(all.data(), inputs, all.data() + inputs, outputs);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  roihead::Choices choices(data, size);
  int32_t count;
  IPluginCreatorInterface* const* creators = getCreators(count);
  auto& creator = *static_cast<IPluginCreatorV3One*>(creators[choices.up_to(count - 1)]);
  const roihead::Op* op = roihead::op_table().data();
  while (std::string_view(op->name) != creator.getPluginName()) ++op;

  std::deque<std::vector<char>> storage;
  std::vector<PluginField> fields;
  for (const Attribute& attribute : op->attributes) {
    for (int64_t i = choices.rarely() ? 2 * choices.up_to(1) : 1; i > 0; --i) {
      fields.push_back(make_field(choices, attribute, storage.emplace_back()));
    }
  }
  const PluginFieldCollection given{static_cast<int32_t>(fields.size()), fields.data()};
  const std::unique_ptr<IPluginV3> plugin(creator.createPlugin("node", &given, TensorRTPhase::kBUILD));
  if (!plugin) return 0;
  auto& runtime = *static_cast<IPluginV3OneRuntime*>(plugin->getCapabilityInterface(PluginCapabilityType::kRUNTIME));
  const std::unique_ptr<IPluginV3> again(
      creator.createPlugin("node", runtime.getFieldsToSerialize(), TensorRTPhase::kRUNTIME));
  if (!again) std::abort();
  configure(choices, *op, *again);
  return 0;
}
