// Runs a file of `roihead export --input frames` in ONNX Runtime, on the CPU.
#include <onnxruntime_cxx_api.h>

#include "frame.h"

void detect(const char* library, const char* model, Frame& frame) {
  const Ort::Env environment;
  Ort::SessionOptions options;
  options.RegisterCustomOpsLibrary(library);  // without this, the file's slower fallback bodies run
  Ort::Session session(environment, model, options);

  const int64_t shape[] = {1, frame.height, frame.width, 3};
  const auto memory = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
  const Ort::Value frames = Ort::Value::CreateTensor(memory, frame.pixels.data(), frame.pixels.size(), shape, 4);
  const char* inputs[] = {"frames"};
  const char* outputs[] = {"count", "boxes", "scores", "labels"};
  const std::vector<Ort::Value> results = session.Run(Ort::RunOptions(), inputs, &frames, 1, outputs, 4);

  print_detections(*results[0].GetTensorData<int32_t>(), results[1].GetTensorData<float>(),
                   results[2].GetTensorData<float>(), results[3].GetTensorData<int32_t>());
}

int main(int argc, char** argv) { return run(argc, argv, detect); }
