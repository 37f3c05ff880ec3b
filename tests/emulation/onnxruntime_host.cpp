// Has ONNX Runtime's CPU provider run the ops that the adapter offers to the CUDA provider, and only those.
// The adapter's entry point is renamed, and gets a copy of the API with the GPU's parts replaced. The copy ends
// where the adapter's API version does, so a call that an older ONNX Runtime lacks crashes here too.
#include <cuda_runtime.h>
#include <onnxruntime_c_api.h>

#include <cstddef>
#include <string_view>

extern "C" OrtStatus* RegisterRealOps(OrtSessionOptions*, const OrtApiBase*);

namespace {

constexpr uint32_t kApiVersion = 18;
const OrtApi* real;
OrtApi patched;

OrtStatus* add_if_cuda(OrtCustomOpDomain* domain, const OrtCustomOp* op) noexcept {
  if (std::string_view(op->GetExecutionProviderType(op)) != "CUDAExecutionProvider") return nullptr;
  const_cast<OrtCustomOp*>(op)->GetExecutionProviderType = [](const OrtCustomOp*) { return "CPUExecutionProvider"; };
  return real->CustomOpDomain_Add(domain, op);
}

OrtStatus* get_stream(const OrtKernelContext*, void** stream) noexcept {
  *stream = emulator::kStream;
  return nullptr;
}

OrtStatus* get_scratch(const OrtKernelContext* context, const OrtMemoryInfo* info, size_t bytes,
                       void** memory) noexcept {
  OrtAllocator* allocator;
  if (OrtStatus* error = real->KernelContext_GetAllocator(context, info, &allocator)) return error;
  *memory = allocator->Alloc(allocator, bytes);
  real->ReleaseAllocator(allocator);
  emulator::fill_with_junk(*memory, bytes);
  return nullptr;
}

}  // namespace

extern "C" __attribute__((visibility("default"))) OrtStatus* RegisterCustomOps(OrtSessionOptions* options,
                                                                               const OrtApiBase* base) {
  if (emulator::null_cuda_launch) return RegisterRealOps(options, base);  // the real CUDA provider can start
  real = base->GetApi(kApiVersion);
  memcpy(&patched, real, offsetof(OrtApi, KernelInfoGetAllocator) + sizeof(void*));  // the last of that version in use
  patched.CustomOpDomain_Add = add_if_cuda;
  patched.KernelContext_GetGPUComputeStream = get_stream;
  patched.KernelContext_GetScratchBuffer = get_scratch;
  const OrtApiBase proxy{[](uint32_t) noexcept -> const OrtApi* { return &patched; }, base->GetVersionString};
  return RegisterRealOps(options, &proxy);
}
