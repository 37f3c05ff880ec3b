// Registers every deployable op in the table with ONNX Runtime, for the CPU and CUDA providers.
#define ORT_API_MANUAL_INIT
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <deque>
#include <memory>
#include <thread>

#include "kernels/table.h"

namespace roihead {
namespace {

// The oldest API with all that is used here. Asking for no more lets one library load in every later release.
constexpr uint32_t kApiVersion = 18;

// In the order of DType.
constexpr ONNXTensorElementDataType kElementTypes[] = {
    ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16, ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT,
    ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE,  ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32,    ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64,
    ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8,   ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL,     ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16,
    ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8};

// No exception may cross back into ONNX Runtime.
template <class Body>
OrtStatus* guarded(Body body) noexcept {
  try {
    const Status status = body();
    return status.ok() ? nullptr : Ort::GetApi().CreateStatus(ORT_INVALID_ARGUMENT, status.message.c_str());
  } catch (const std::exception& exception) {
    return Ort::GetApi().CreateStatus(ORT_FAIL, exception.what());
  }
}

template <class T>
Values read_numbers(const Ort::ConstKernelInfo& info, const Attribute& attribute) {
  try {
    const auto numbers = attribute.is_list() ? info.GetAttributes<T>(attribute.name)
                                             : std::vector<T>{info.GetAttribute<T>(attribute.name)};
    return Values(numbers.begin(), numbers.end());
  } catch (const Ort::Exception&) {
    return {};  // absent, which a list or a number with a default may be
  }
}

// ONNX Runtime reports an attribute of another type as it does an absent one, so this asks for each type.
bool is_given(const OrtKernelInfo* info, const char* name) {
  const OrtApi& api = Ort::GetApi();
  float real;
  int64_t integer;
  size_t reals = 0, integers = 0, letters = 0;
  const auto found = [](OrtStatus* status) { return Ort::Status(status).IsOK(); };
  const auto has_tensor = [&] {
    OrtValue* tensor = nullptr;
    const bool ok = found(api.KernelInfoGetAttribute_tensor(info, name, Ort::AllocatorWithDefaultOptions(), &tensor));
    api.ReleaseValue(tensor);
    return ok;
  };
  return found(api.KernelInfoGetAttribute_float(info, name, &real)) ||
         found(api.KernelInfoGetAttribute_int64(info, name, &integer)) ||
         found(api.KernelInfoGetAttribute_string(info, name, nullptr, &letters)) ||
         (found(api.KernelInfoGetAttributeArray_float(info, name, nullptr, &reals)) && reals > 0) ||
         (found(api.KernelInfoGetAttributeArray_int64(info, name, nullptr, &integers)) && integers > 0) || has_tensor();
}

Tensor view_of(const Ort::ConstValue& value) {
  const auto info = value.GetTensorTypeAndShapeInfo();
  const std::vector<int64_t> shape = info.GetShape();
  const auto dtype =
      std::find(std::begin(kElementTypes), std::end(kElementTypes), info.GetElementType()) - kElementTypes;
  void* data;  // newer headers' GetTensorRawData calls past kApiVersion
  Ort::ThrowOnError(
      Ort::GetApi().GetTensorMutableData(const_cast<OrtValue*>(static_cast<const OrtValue*>(value)), &data));
  Tensor view{data, static_cast<DType>(dtype), static_cast<int32_t>(shape.size()), {}, {}};
  if (view.rank <= kMaxRank) {
    std::copy(shape.begin(), shape.end(), view.size);
    view.make_contiguous();
  }
  return view;
}

// ONNX Runtime does not tell its pool's size. Workers beyond it start late, and find no tasks left.
Threads session_threads(OrtKernelContext* context) {
  static const int cores = static_cast<int>(std::max(1u, std::thread::hardware_concurrency()));
  return {cores, context, [](void* host, int workers, Threads::Worker worker, void* argument) {
            Ort::KernelContext(static_cast<OrtKernelContext*>(host)).ParallelFor(worker, workers, 0, argument);
          }};
}

// One node of a session. `compute` may run on several threads at once.
class Kernel {
 public:
  Kernel(const Op& op, Device device, const OrtKernelInfo* raw_info) : op_(op), device_(device) {
    const Ort::ConstKernelInfo info(raw_info);
    for (const Attribute& attribute : op.attributes) {
      attributes_.push_back(attribute.is_float() ? read_numbers<float>(info, attribute)
                                                 : read_numbers<int64_t>(info, attribute));
    }
    OrtAllocator* allocator;
    Ort::ThrowOnError(Ort::GetApi().KernelInfoGetAllocator(raw_info, OrtMemTypeDefault, &allocator));
    allocator_.reset(allocator);
  }

  Status check(const OrtKernelInfo* info) {
    for (size_t i = 0; i < attributes_.size(); ++i) {
      const Attribute& attribute = op_.attributes[i];
      // Where it may be absent, one of the wrong type would change the results in silence.
      if (!attribute.is_list() && !attribute.default_value) continue;
      ROIHEAD_REQUIRE(!attributes_[i].empty() || !is_given(info, attribute.name),
                      "roihead::%s: the attribute %s must be %s %s%s", op_.name, attribute.name,
                      attribute.is_list() ? "a list of" : "one", attribute.is_float() ? "float" : "integer",
                      attribute.is_list() ? "s" : "");
    }
    const Status status = op_.complete_attributes(attributes_);
    return status.ok() ? status : failure("roihead::%s: %s", op_.name, status.message.c_str());
  }

  Status compute(OrtKernelContext* raw_context) const {
    const Ort::KernelContext context(raw_context);
    Call call(op_, device_);
    call.attributes = attributes_;
    for (size_t i = 0; i < context.GetInputCount(); ++i) {
      const Ort::ConstValue input = context.GetInput(i);
      ROIHEAD_REQUIRE(input, "roihead::%s: %s is missing", op_.name, op_.input(i).name);
      call.inputs.push_back(view_of(input));
    }
    if (device_ == Device::kCuda) {
      call.launch.stream = context.GetGPUComputeStream();
    } else {
      call.launch.threads = session_threads(raw_context);
    }
    ROIHEAD_TRY(call.prepare());
    ROIHEAD_TRY(call.check_output_count(context.GetOutputCount()));
    for (size_t i = 0; i < call.outputs.size(); ++i) {
      Tensor& output = call.outputs[i];
      Ort::UnownedValue value = context.GetOutput(i, output.size, output.rank);
      ROIHEAD_REQUIRE(value, "roihead::%s: the output %s is missing", op_.name, op_.output(i).name);
      output.data = value.GetTensorMutableRawData();
    }
    auto release = [this](void* memory) { allocator_->Free(allocator_.get(), memory); };
    const std::unique_ptr<void, decltype(release)> workspace(allocate(raw_context, call.workspace_bytes), release);
    return call.run(workspace.get());
  }

 private:
  struct ReleaseAllocator {
    void operator()(OrtAllocator* allocator) const { Ort::GetApi().ReleaseAllocator(allocator); }
  };

  // A scratch buffer belongs to the node's stream, so it may be freed while the GPU still works in it.
  // A CPU node has no stream, which some releases' KernelContext_GetScratchBuffer does not expect.
  void* allocate(OrtKernelContext* context, size_t bytes) const {
    if (bytes == 0) return nullptr;
    void* memory = nullptr;
    if (device_ == Device::kCuda) {
      Ort::ThrowOnError(
          Ort::GetApi().KernelContext_GetScratchBuffer(context, allocator_->Info(allocator_.get()), bytes, &memory));
    } else {
      memory = allocator_->Alloc(allocator_.get(), bytes);
    }
    if (!memory) throw std::bad_alloc();
    return memory;
  }

  const Op& op_;
  Device device_;
  std::vector<Values> attributes_;
  std::unique_ptr<OrtAllocator, ReleaseAllocator> allocator_;
};

// An op, for one provider and one dtype of features.
struct CustomOp : OrtCustomOp {
  const Op& op;
  Device device;
  DType features;

  static const CustomOp& self(const OrtCustomOp* base) { return *static_cast<const CustomOp*>(base); }

  ONNXTensorElementDataType element_type(const Port& port) const {
    return kElementTypes[static_cast<int>(output_dtype(port.role, features))];
  }

  CustomOp(const Op& op, Device device, DType features) : OrtCustomOp{}, op(op), device(device), features(features) {
    using Base = const OrtCustomOp*;
    version = kApiVersion;
    GetName = [](Base base) { return self(base).op.name; };
    GetExecutionProviderType = [](Base base) {
      return self(base).device == Device::kCuda ? "CUDAExecutionProvider" : "CPUExecutionProvider";
    };
    GetStartVersion = GetEndVersion = [](Base base) { return self(base).op.version; };
    GetInputTypeCount = [](Base base) { return self(base).op.inputs.size(); };
    GetOutputTypeCount = [](Base base) { return self(base).op.outputs.size(); };
    GetInputType = [](Base base, size_t i) { return self(base).element_type(self(base).op.input(i)); };
    GetOutputType = [](Base base, size_t i) { return self(base).element_type(self(base).op.output(i)); };
    GetInputCharacteristic = [](Base base, size_t i) {
      return self(base).op.input(i).list ? INPUT_OUTPUT_VARIADIC : INPUT_OUTPUT_REQUIRED;
    };
    GetOutputCharacteristic = [](Base, size_t) { return INPUT_OUTPUT_REQUIRED; };
    GetInputMemoryType = [](Base, size_t) { return OrtMemTypeDefault; };
    GetVariadicInputMinArity = GetVariadicInputHomogeneity = [](Base) { return 1; };
    GetVariadicOutputMinArity = GetVariadicOutputHomogeneity = [](Base) { return 1; };
    CreateKernelV2 = [](Base base, const OrtApi*, const OrtKernelInfo* info, void** created) {
      return guarded([&]() -> Status {
        auto kernel = std::make_unique<Kernel>(self(base).op, self(base).device, info);
        ROIHEAD_TRY(kernel->check(info));
        *created = kernel.release();
        return {};
      });
    };
    KernelComputeV2 = [](void* kernel, OrtKernelContext* context) {
      return guarded([&] { return static_cast<const Kernel*>(kernel)->compute(context); });
    };
    KernelDestroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
  }
};

// Sessions point into the domain and its ops without owning them, so both last as long as the library.
class Domain {
 public:
  Domain() {
    for (const Op& op : op_table()) {
      if (!op.deployable) continue;
      const bool has_features = std::any_of(op.inputs.begin(), op.inputs.end(),
                                            [](const Port& port) { return port.role == Role::kFeatures; });
      const std::vector<DType> floats = {DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kFloat64};
      for (const DType features : op.quantised ? std::vector{DType::kUInt8, DType::kInt8} : floats) {
        domain_.Add(&ops_.emplace_back(op, Device::kCpu, features));
        if (kWithCuda) domain_.Add(&ops_.emplace_back(op, Device::kCuda, features));
        if (!has_features) break;
      }
    }
  }

  OrtCustomOpDomain* get() const { return domain_; }

 private:
  std::deque<CustomOp> ops_;
  Ort::CustomOpDomain domain_{kDomain};
};

}  // namespace
}  // namespace roihead

extern "C" __attribute__((visibility("default"))) OrtStatus* RegisterCustomOps(OrtSessionOptions* options,
                                                                               const OrtApiBase* base) {
  const OrtApi* api = base->GetApi(roihead::kApiVersion);
  if (!api) return base->GetApi(1)->CreateStatus(ORT_FAIL, "roihead needs ONNX Runtime 1.18 or later");
  Ort::InitApi(api);
  return roihead::guarded([&] {
    static const roihead::Domain& domain = *new roihead::Domain;
    Ort::ThrowOnError(api->AddCustomOpDomain(options, domain.get()));
    return roihead::Status{};
  });
}
