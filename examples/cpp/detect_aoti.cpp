// Runs a package of `roihead export --aoti` in libtorch, on the CPU. It takes the picture at its own size.
#include <ATen/ATen.h>
#include <dlfcn.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include "frame.h"

constexpr int64_t kSizeMultiple = 64;  // a multiple of the metadata's `size_multiple`

void detect(const char* library, const char* model, Frame& frame) {
  // Opening the library registers roihead's ops, which must come before loading the package.
  if (!dlopen(library, RTLD_NOW)) throw std::runtime_error(dlerror());
  torch::inductor::AOTIModelPackageLoader detector(model);

  const at::Tensor pixels = at::from_blob(frame.pixels.data(), {1, frame.height, frame.width, 3}, at::kByte);
  const auto padding = [](int64_t side) { return (kSizeMultiple - side % kSizeMultiple) % kSizeMultiple; };
  const at::Tensor images = at::constant_pad_nd(pixels.permute({0, 3, 1, 2}).to(at::kFloat).div(255),
                                                {0, padding(frame.width), 0, padding(frame.height)});
  const at::Tensor sizes = at::tensor({frame.height, frame.width}).to(at::kInt).view({1, 2});

  // As in an ONNX file: boxes, scores, labels and the count, and then any others.
  const std::vector<at::Tensor> found = detector.run({images.contiguous(), sizes});
  print_detections(found[3].item<int32_t>(), found[0].data_ptr<float>(), found[1].data_ptr<float>(),
                   found[2].data_ptr<int32_t>());
}

int main(int argc, char** argv) { return run(argc, argv, detect); }
