// Runs a file of `roihead export --torchscript` in libtorch, on the CPU.
#include <ATen/ops/from_blob.h>
#include <c10/core/InferenceMode.h>
#include <dlfcn.h>
#include <torch/csrc/jit/serialization/import.h>

#include "frame.h"

void detect(const char* library, const char* model, Frame& frame) {
  // Opening the library registers roihead's ops, which must come before loading the file.
  if (!dlopen(library, RTLD_NOW)) throw std::runtime_error(dlerror());
  torch::jit::Module detector = torch::jit::load(model, at::kCPU);
  detector.eval();

  const c10::InferenceMode no_gradients;
  const at::Tensor pixels = at::from_blob(frame.pixels.data(), {frame.height, frame.width, 3}, at::kByte);
  const c10::List<at::Tensor> images({pixels.permute({2, 0, 1}).to(at::kFloat).div(255)});
  const auto losses_and_detections = detector.forward({images}).toTuple();
  const auto found = losses_and_detections->elements()[1].toList().get(0).toGenericDict();

  const at::Tensor boxes = found.at("boxes").toTensor().contiguous();
  const at::Tensor scores = found.at("scores").toTensor().contiguous();
  const at::Tensor labels = found.at("labels").toTensor().to(at::kInt).contiguous();
  print_detections(boxes.size(0), boxes.data_ptr<float>(), scores.data_ptr<float>(), labels.data_ptr<int32_t>());
}

int main(int argc, char** argv) { return run(argc, argv, detect); }
