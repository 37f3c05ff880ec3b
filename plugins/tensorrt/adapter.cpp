// Offers every deployable op in the table as a TensorRT IPluginV3. export/trt/python_plugins.py is the same in Python.
// Nothing here calls CUDA before `enqueue`, so engines can be built without a GPU.
#include <NvInferRuntime.h>

#include <algorithm>
#include <atomic>
#include <deque>

#include "kernels/table.h"
#include "registration.h"

namespace roihead {
namespace {

using namespace nvinfer1;

// In the order of Step::Kind.
constexpr DimensionOperation kOperations[] = {DimensionOperation::kSUM,       DimensionOperation::kPROD,
                                              DimensionOperation::kFLOOR_DIV, DimensionOperation::kCEIL_DIV,
                                              DimensionOperation::kMIN,       DimensionOperation::kMAX};

std::atomic<ILoggerFinder*> logger_finder;

void log_error(const char* message) noexcept {
  ILoggerFinder* finder = logger_finder;
  const Release release = Release::of_object(finder);
  if (void* logger = release.is_known() ? release.find_logger(finder) : nullptr) {
    release.log_error(logger, message);
  } else {
    fprintf(stderr, "%s\n", message);
  }
}

// Runs `body`, and logs its failure or exception. Returns 0 on success, as TensorRT's methods do.
template <class Body>
int32_t guarded(Body body) noexcept {
  try {
    const Status status = body();
    if (status.ok()) return 0;
    log_error(status.message.c_str());
  } catch (const std::exception& exception) {
    log_error(exception.what());
  }
  return -1;
}

DType dtype_of(DataType type) {
  if (type == DataType::kFLOAT) return DType::kFloat32;
  if (type == DataType::kHALF) return DType::kFloat16;
  if (type == DataType::kBF16) return DType::kBFloat16;
  if (type == DataType::kINT8) return DType::kInt8;
  if (type == DataType::kBOOL) return DType::kBool;
  return type == DataType::kINT32 ? DType::kInt32 : DType::kOther;
}

DataType type_for(Role role, DataType features) {
  if (role == Role::kMask) return DataType::kBOOL;
  return role == Role::kFeatures ? features : role == Role::kIndex ? DataType::kINT32 : DataType::kFLOAT;
}

Tensor view_of(const PluginTensorDesc& desc, const Dims& dims, const void* data) {
  Tensor view{const_cast<void*>(data), dtype_of(desc.type), dims.nbDims, {}, {}};
  if (view.rank < 0 || view.rank > kMaxRank) return view;
  std::copy_n(dims.d, view.rank, view.size);
  if (view.is_too_large()) return view;  // for `prepare` to refuse
  if (desc.format == TensorFormat::kLINEAR) {
    view.make_contiguous();
  } else {
    view.make_channels_last(desc.format == TensorFormat::kHWC8 ? 8 : 1);
  }
  return view;
}

PluginFieldType field_type(const Attribute& attribute) {
  return attribute.is_float() ? PluginFieldType::kFLOAT32 : PluginFieldType::kINT64;
}

template <class T>
Values read_numbers(const PluginField& field) {
  Values values;
  for (int32_t i = 0; i < field.length; ++i) {
    T number;  // a field inside an engine need not be aligned
    memcpy(&number, static_cast<const char*>(field.data) + i * sizeof(T), sizeof(T));
    values.push_back(static_cast<double>(number));
  }
  return values;
}

Status read_field(const PluginField& field, const Attribute& attribute, Values& values) {
  if (attribute.is_float() && field.type == PluginFieldType::kFLOAT32) {
    values = read_numbers<float>(field);
  } else if (!attribute.is_float() && field.type == PluginFieldType::kINT64) {
    values = read_numbers<int64_t>(field);
  } else if (!attribute.is_float() && field.type == PluginFieldType::kINT32) {
    values = read_numbers<int32_t>(field);
  } else {
    return failure("the field %s must be %s", attribute.name, attribute.is_float() ? "float32" : "int32 or int64");
  }
  return {};
}

class Plugin final : public IPluginV3, public IPluginV3OneCore, public IPluginV3OneBuild, public IPluginV3OneRuntime {
 public:
  Plugin(const Op& op, const std::vector<Values>& attributes, int32_t input_count)
      : op_(op), version_(std::to_string(op.version)), attributes_(attributes), input_count_(input_count) {
    for (size_t i = 0; i < attributes.size(); ++i) {
      const Attribute& attribute = op.attributes[i];
      const Values& values = attributes[i];
      if (values.empty()) continue;
      const void* data = attribute.is_float()
                             ? static_cast<const void*>(floats_.emplace_back(values.begin(), values.end()).data())
                             : integers_.emplace_back(values.begin(), values.end()).data();
      fields_.emplace_back(attribute.name, data, field_type(attribute), static_cast<int32_t>(values.size()));
    }
    collection_.nbFields = static_cast<int32_t>(fields_.size());
    collection_.fields = fields_.data();
  }

  IPluginCapability* getCapabilityInterface(PluginCapabilityType type) noexcept override {
    if (type == PluginCapabilityType::kBUILD) return static_cast<IPluginV3OneBuild*>(this);
    if (type == PluginCapabilityType::kRUNTIME) return static_cast<IPluginV3OneRuntime*>(this);
    return static_cast<IPluginV3OneCore*>(this);
  }

  IPluginV3* clone() noexcept override {
    Plugin* copy = nullptr;
    guarded([&] {
      copy = new Plugin(op_, attributes_, input_count_);
      return Status{};
    });
    return copy;
  }

  const char* getPluginName() const noexcept override { return op_.name; }
  const char* getPluginVersion() const noexcept override { return version_.c_str(); }
  const char* getPluginNamespace() const noexcept override { return kDomain; }
  int32_t getNbOutputs() const noexcept override { return static_cast<int32_t>(op_.outputs.size()); }

  int32_t getOutputDataTypes(DataType* outputs, int32_t output_count, const DataType* inputs,
                             int32_t input_count) const noexcept override {
    const int32_t features = first_features(input_count);
    for (int32_t i = 0; i < output_count; ++i) {
      outputs[i] = type_for(op_.output(i).role, features < input_count ? inputs[features] : DataType::kFLOAT);
    }
    return 0;
  }

  int32_t getOutputShapes(const DimsExprs* inputs, int32_t input_count, const DimsExprs*, int32_t, DimsExprs* outputs,
                          int32_t output_count, IExprBuilder& builder) noexcept override {
    return guarded([&]() -> Status {
      ROIHEAD_TRY(op_.check_input_count(input_count));
      for (int32_t i = 0; i < output_count; ++i) {
        outputs[i].nbDims = 0;
        for (const Dimension& dimension : op_.output(i).dimensions) {
          ROIHEAD_TRY(express(dimension, inputs, builder, outputs[i].d[outputs[i].nbDims++]));
        }
      }
      return {};
    });
  }

  // Features may also be channels-last, the layout that TensorRT's convolutions prefer.
  bool supportsFormatCombination(int32_t position, const DynamicPluginTensorDesc* all, int32_t input_count,
                                 int32_t) noexcept override {
    const PluginTensorDesc& desc = all[position].desc;
    const bool is_input = position < input_count;
    const Role role = (is_input ? op_.input(position) : op_.output(position - input_count)).role;
    const bool linear = desc.format == TensorFormat::kLINEAR;
    if (role != Role::kFeatures) return linear && desc.type == type_for(role, DataType::kFLOAT);

    const int32_t leader = first_features(input_count);
    if (position > leader) {
      return desc.type == all[leader].desc.type && (is_input ? desc.format == all[leader].desc.format : linear);
    }
    if (op_.quantised) return linear && desc.type == DataType::kINT8;
    const bool is_half = desc.type == DataType::kHALF || desc.type == DataType::kBF16;
    if (!is_half && desc.type != DataType::kFLOAT) return false;
    return linear || (desc.dims.nbDims == 4 && desc.format == (is_half ? TensorFormat::kHWC8 : TensorFormat::kHWC));
  }

  int32_t configurePlugin(const DynamicPluginTensorDesc* inputs, int32_t input_count, const DynamicPluginTensorDesc*,
                          int32_t) noexcept override {
    input_count_ = input_count;
    size_t bytes;
    return size_workspace(inputs, input_count, bytes);
  }

  size_t getWorkspaceSize(const DynamicPluginTensorDesc* inputs, int32_t input_count, const DynamicPluginTensorDesc*,
                          int32_t) const noexcept override {
    size_t bytes = 0;
    size_workspace(inputs, input_count, bytes);
    return bytes;
  }

  int32_t onShapeChange(const PluginTensorDesc*, int32_t input_count, const PluginTensorDesc*,
                        int32_t) noexcept override {
    input_count_ = input_count;
    return 0;
  }

  int32_t enqueue(const PluginTensorDesc* input_descs, const PluginTensorDesc* output_descs, const void* const* inputs,
                  void* const* outputs, void* workspace, cudaStream_t stream) noexcept override {
    return guarded([&]() -> Status {
      Call call = new_call();
      for (int32_t i = 0; i < input_count_; ++i)
        call.inputs.push_back(view_of(input_descs[i], input_descs[i].dims, inputs[i]));
      ROIHEAD_TRY(call.prepare());
      for (size_t i = 0; i < call.outputs.size(); ++i) {
        ROIHEAD_TRY(call.adopt_output(i, view_of(output_descs[i], output_descs[i].dims, outputs[i])));
      }
      call.launch.stream = stream;
      return call.run(workspace);
    });
  }

  IPluginV3* attachToContext(IPluginResourceContext*) noexcept override { return clone(); }
  const PluginFieldCollection* getFieldsToSerialize() noexcept override { return &collection_; }

 private:
  Call new_call() const {
    Call call(op_, Device::kCuda);
    call.attributes = attributes_;
    return call;
  }

  int32_t first_features(int32_t input_count) const {
    int32_t i = 0;
    while (i < input_count && op_.input(i).role != Role::kFeatures) ++i;
    return i;
  }

  int32_t size_workspace(const DynamicPluginTensorDesc* inputs, int32_t input_count, size_t& bytes) const noexcept {
    return guarded([&]() -> Status {
      Call call = new_call();
      for (int32_t i = 0; i < input_count; ++i) call.inputs.push_back(view_of(inputs[i].desc, inputs[i].max, nullptr));
      ROIHEAD_TRY(call.prepare());
      bytes = call.workspace_bytes;
      return {};
    });
  }

  Status express(const Dimension& dimension, const DimsExprs* inputs, IExprBuilder& builder,
                 const IDimensionExpr*& size) const {
    for (const Step& step : dimension.steps) {
      ROIHEAD_REQUIRE(step.kind != Step::kInput || step.axis < inputs[step.index].nbDims,
                      "roihead::%s: %s must have shape [%s]", op_.name, op_.input(step.index).name,
                      op_.input(step.index).shape);
    }
    const auto value = [&](const Step& step) {
      if (step.kind == Step::kInput) return inputs[step.index].d[step.axis];
      return builder.constant(step.kind == Step::kConstant ? step.index
                                                           : static_cast<int64_t>(attributes_[step.index][0]));
    };
    size = dimension.size(value, [&](Step::Kind kind, const IDimensionExpr* a, const IDimensionExpr* b) {
      return builder.operation(kOperations[kind - Step::kAdd], *a, *b);
    });
    if (dimension.bound) size = builder.operation(DimensionOperation::kMAX, *size, *builder.constant(1));
    return {};
  }

  const Op& op_;
  std::string version_;
  std::vector<Values> attributes_;
  int32_t input_count_;  // `enqueue` is not told it
  std::deque<std::vector<float>> floats_;
  std::deque<std::vector<int64_t>> integers_;
  std::vector<PluginField> fields_;
  PluginFieldCollection collection_;
};

class Creator final : public IPluginCreatorV3One {
 public:
  explicit Creator(const Op& op) : op_(op), version_(std::to_string(op.version)) {
    for (const Attribute& attribute : op.attributes)
      fields_.emplace_back(attribute.name, nullptr, field_type(attribute), 0);
    collection_.nbFields = static_cast<int32_t>(fields_.size());
    collection_.fields = fields_.data();
  }

  IPluginV3* createPlugin(const char*, const PluginFieldCollection* given, TensorRTPhase) noexcept override {
    Plugin* plugin = nullptr;
    guarded([&]() -> Status {
      std::vector<Values> values(op_.attributes.size());
      for (int32_t f = 0; given && f < given->nbFields; ++f) {
        const PluginField& field = given->fields[f];
        for (size_t i = 0; field.name && field.data && i < values.size(); ++i) {
          if (std::string_view(field.name) == op_.attributes[i].name)
            ROIHEAD_TRY(read_field(field, op_.attributes[i], values[i]));
        }
      }
      ROIHEAD_TRY(op_.complete_attributes(values));
      plugin = new Plugin(op_, values, 0);
      return {};
    });
    return plugin;
  }

  const PluginFieldCollection* getFieldNames() noexcept override { return &collection_; }
  const char* getPluginName() const noexcept override { return op_.name; }
  const char* getPluginVersion() const noexcept override { return version_.c_str(); }
  const char* getPluginNamespace() const noexcept override { return kDomain; }

 private:
  const Op& op_;
  std::string version_;
  std::vector<PluginField> fields_;
  PluginFieldCollection collection_;
};

// Registries point to the creators until the process ends, so this is never destroyed.
struct Library {
  std::vector<IPluginCreatorInterface*> creators;
  SelfRegistration registration;

  Library() {
    for (const Op& op : op_table()) {
      if (op.deployable) creators.push_back(new Creator(op));
    }
    registration.add(creators);
  }
};

Library& library = *new Library;

}  // namespace
}  // namespace roihead

#pragma GCC visibility push(default)

extern "C" void setLoggerFinder(nvinfer1::ILoggerFinder* finder) { roihead::logger_finder = finder; }

extern "C" nvinfer1::IPluginCreatorInterface* const* getCreators(int32_t& count) {
  roihead::library.registration.take_back();
  count = static_cast<int32_t>(roihead::library.creators.size());
  return roihead::library.creators.data();
}

#pragma GCC visibility pop
