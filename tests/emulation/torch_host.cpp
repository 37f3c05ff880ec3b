// Makes CPU tensors look like those of a GPU to the torch adapter, so that it takes its CUDA branch.
// The linker sends the adapter's calls of each function f to __wrap_f, and __real_f is the original.
#include <cuda_runtime.h>
#include <torch/csrc/stable/c/shim.h>

#include <string_view>

namespace {

constexpr int32_t kDevice = 3;  // not 0, so that a forgotten index shows
thread_local int32_t current_device = 0;

AOTITorchError get_stream(int32_t device, void** stream) {
  *stream = device == kDevice && current_device == kDevice ? emulator::kStream : nullptr;
  return AOTI_TORCH_SUCCESS;
}

}  // namespace

extern "C" {

decltype(aoti_torch_empty_strided) __real_aoti_torch_empty_strided;

AOTITorchError __wrap_aoti_torch_get_device_type(AtenTensorHandle, int32_t* type) {
  *type = aoti_torch_device_type_cuda();
  return AOTI_TORCH_SUCCESS;
}

AOTITorchError __wrap_aoti_torch_get_device_index(AtenTensorHandle, int32_t* index) {
  *index = kDevice;
  return AOTI_TORCH_SUCCESS;
}

AOTITorchError __wrap_aoti_torch_create_device_guard(int32_t index, DeviceGuardHandle* guard) {
  *guard = reinterpret_cast<DeviceGuardHandle>(&current_device);
  current_device = index;
  return AOTI_TORCH_SUCCESS;
}

AOTITorchError __wrap_aoti_torch_delete_device_guard(DeviceGuardHandle) {
  current_device = 0;
  return AOTI_TORCH_SUCCESS;
}

AOTITorchError __wrap_aoti_torch_empty_strided(int64_t rank, const int64_t* sizes, const int64_t* strides,
                                               int32_t dtype, int32_t device_type, int32_t device,
                                               AtenTensorHandle* tensor) {
  if (device_type != aoti_torch_device_type_cuda() || device != kDevice) return AOTI_TORCH_FAILURE;
  void* data;
  int64_t bytes;
  if (__real_aoti_torch_empty_strided(rank, sizes, strides, dtype, aoti_torch_device_type_cpu(), 0, tensor) ||
      aoti_torch_get_data_ptr(*tensor, &data) || aoti_torch_get_storage_size(*tensor, &bytes)) {
    return AOTI_TORCH_FAILURE;
  }
  emulator::fill_with_junk(data, bytes);
  return AOTI_TORCH_SUCCESS;
}

void* __wrap_dlopen(const char* name, int) {
  return std::string_view(name) == "libtorch_cuda.so" ? &current_device : nullptr;
}

void* __wrap_dlsym(void*, const char* name) {
  return std::string_view(name) == "aoti_torch_get_current_cuda_stream" ? reinterpret_cast<void*>(get_stream) : nullptr;
}
}
