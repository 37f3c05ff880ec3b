// Runs the engine of a file of `roihead export --input frames`, in TensorRT or TensorRT-RTX.
#include <NvInferRuntime.h>
#include <cuda_runtime_api.h>

#include <map>
#include <memory>

#include "frame.h"

using namespace nvinfer1;

struct Logger : ILogger {
  void log(Severity severity, const char* message) noexcept override {
    if (severity <= Severity::kWARNING) std::fprintf(stderr, "%s\n", message);
  }
} logger;

void require(bool ok, const std::string& message) {
  if (!ok) throw std::runtime_error(message);
}

void check(cudaError_t status) { require(status == cudaSuccess, std::string("CUDA: ") + cudaGetErrorString(status)); }

// A tensor's memory on the GPU. No tensor of an exported file has elements of more than 4 bytes.
class Buffer {
 public:
  explicit Buffer(const Dims& shape) {
    for (int axis = 0; axis < shape.nbDims; ++axis) elements_ *= shape.d[axis];
    check(cudaMalloc(&data_, 4 * elements_ + 1));  // TensorRT wants an address for an empty tensor too
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { cudaFree(data_); }

  void* data() const { return data_; }

  template <class T>
  std::vector<T> download() const {
    std::vector<T> values(elements_);
    check(cudaMemcpy(values.data(), data_, elements_ * sizeof(T), cudaMemcpyDeviceToHost));
    return values;
  }

 private:
  size_t elements_ = 1;
  void* data_ = nullptr;
};

void detect(const char* library, const char* model, Frame& frame) {
  int gpus = 0;
  require(cudaGetDeviceCount(&gpus) == cudaSuccess && gpus > 0, "an engine needs an NVIDIA GPU, and none is usable");
  const std::unique_ptr<IRuntime> runtime(createInferRuntime(logger));
  require(runtime != nullptr, "TensorRT cannot start");
  require(runtime->getPluginRegistry().loadLibrary(library), std::string("TensorRT cannot load ") + library);

  std::ifstream file(model, std::ios::binary);
  require(file.is_open(), std::string("cannot open ") + model);
  const std::vector<char> plan(std::istreambuf_iterator<char>(file), {});
  const std::unique_ptr<ICudaEngine> engine(runtime->deserializeCudaEngine(plan.data(), plan.size()));
  require(engine != nullptr, "an engine loads only in the runtime and version that built it, on its kind of GPU");
  const std::unique_ptr<IExecutionContext> context(engine->createExecutionContext());
  require(context != nullptr, "TensorRT cannot make an execution context");
  require(context->setInputShape("frames", Dims{4, {1, frame.height, frame.width, 3}}),
          "the engine takes no frames of this size");

  // Every output needs memory, also those that are not printed.
  std::map<std::string, Buffer> buffers;
  for (int i = 0; i < engine->getNbIOTensors(); ++i) {
    const char* name = engine->getIOTensorName(i);
    require(engine->getTensorIOMode(name) == TensorIOMode::kOUTPUT || name == std::string("frames"),
            std::string("this example does not fill the input ") + name);
    const Buffer& buffer = buffers.try_emplace(name, context->getTensorShape(name)).first->second;
    require(context->setTensorAddress(name, buffer.data()), std::string("TensorRT refuses the memory of ") + name);
  }

  const cudaStream_t stream = cudaStreamPerThread;
  check(cudaMemcpyAsync(buffers.at("frames").data(), frame.pixels.data(), frame.pixels.size(), cudaMemcpyHostToDevice,
                        stream));
  require(context->enqueueV3(stream), "the engine failed");
  check(cudaStreamSynchronize(stream));

  print_detections(buffers.at("count").download<int32_t>()[0], buffers.at("boxes").download<float>().data(),
                   buffers.at("scores").download<float>().data(), buffers.at("labels").download<int32_t>().data());
}

int main(int argc, char** argv) { return run(argc, argv, detect); }
