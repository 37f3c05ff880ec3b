// Note: two ways to load the plugins
// IPluginRegistry::loadLibrary opens this library and registers what `getCreators` returns. Polygraphy, Triton and
// trtexec's --staticPlugins only open it, and expect it to register itself. It cannot tell the two apart as it opens,
// and loadLibrary fails on a creator that is registered already. So it always registers itself, and `getCreators` takes
// that back.
#pragma once

#include <NvInferRuntime.h>
#include <dlfcn.h>

#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "release.h"

namespace roihead {

class SelfRegistration {
 public:
  using Creator = nvinfer1::IPluginCreatorInterface;

  // Registers with each TensorRT in the process.
  void add(const std::vector<Creator*>& creators) {
    for (void* library : open_runtimes()) {
      const auto get_registry = reinterpret_cast<void* (*)()>(dlsym(library, "getPluginRegistry"));
      const Registry registry{get_registry ? get_registry() : nullptr, Release::of_library(library)};
      if (!registry.object) continue;
      // cmake/TensorRT.cmake says why its parser needs this.
      if (registry.release.is_rtx()) dlopen((own_folder() + "/libroihead_rtx_alias.so").c_str(), RTLD_LAZY);
      if (!registry.release.is_known()) {
        fprintf(stderr, "roihead: this build does not know %s, so there only loadLibrary registers its plugins\n",
                registry.release.name().c_str());
        continue;
      }
      for (Creator* creator : creators) {
        if (registry.release.register_creator(registry.object, creator)) registered_.emplace_back(registry, creator);
      }
    }
    dlerror();  // so that the host does not find an error of ours
  }

  void take_back() {
    std::unique_lock lock(mutex_);
    const auto registered = std::exchange(registered_, {});
    lock.unlock();  // the caller may hold one registry's lock, and we take the others'
    for (const auto& [registry, creator] : registered) registry.release.deregister_creator(registry.object, creator);
  }

 private:
  struct Registry {
    void* object;
    Release release;
  };

  struct Runtime {
    const char* soname;
    const char* wheel_folder;
  };

  static constexpr Runtime kRuntimes[] = {
      {"libnvinfer.so.12", "tensorrt_libs"},           {"libnvinfer.so.11", "tensorrt_libs"},
      {"libnvinfer.so.10", "tensorrt_libs"},           {"libtensorrt_rtx.so.1", "tensorrt_rtx_libs"},
      {"libnvinfer_lean.so.11", "tensorrt_lean_libs"}, {"libnvinfer_lean.so.10", "tensorrt_lean_libs"}};

  static std::string own_folder() {
    Dl_info info;
    const std::string path = dladdr(kRuntimes, &info) ? info.dli_fname : "";
    return path.find('/') == std::string::npos ? "." : path.substr(0, path.rfind('/'));
  }

  // Those that are loaded. `polygraphy run` opens its plugins before it imports TensorRT, so failing that this loads
  // what it will import: the wheels that are installed beside roihead's, or else what the loader finds.
  static std::vector<void*> open_runtimes() {
    enum Place { kLoaded, kWheel, kLoaderPath };
    const std::string own = own_folder();
    const size_t package = own.rfind("/roihead/lib");
    std::vector<void*> libraries;
    for (const Place place : {kLoaded, kWheel, kLoaderPath}) {
      if (place == kWheel && package == std::string::npos) continue;  // a copy, whose neighbours are strangers
      for (const Runtime& runtime : kRuntimes) {
        const std::string folder = place == kWheel ? own.substr(0, package + 1) + runtime.wheel_folder + "/" : "";
        void* library = dlopen((folder + runtime.soname).c_str(), RTLD_LAZY | (place == kLoaded ? RTLD_NOLOAD : 0));
        if (library) libraries.push_back(library);
      }
      if (!libraries.empty()) break;
    }
    return libraries;
  }

  std::mutex mutex_;
  std::vector<std::pair<Registry, Creator*>> registered_;
};

}  // namespace roihead
