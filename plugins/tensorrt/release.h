// The few calls into TensorRT whose places in its virtual tables differ between releases. Made through the headers of
// this build, they would reach another method in a release on the other side of the change.
#pragma once

#include <NvInferRuntime.h>
#include <dlfcn.h>

#include <string>

#include "kernels/table.h"

namespace roihead {

struct Release {
  int32_t version = 0;  // 100300 for TensorRT 10.3, and 10500 for TensorRT-RTX 1.5

  static Release of_library(void* library) {
    const auto get = reinterpret_cast<int32_t (*)()>(library ? dlsym(library, "getInferLibVersion") : nullptr);
    return {get ? get() : 0};
  }

  // The one whose library holds the virtual table of `object`.
  static Release of_object(const void* object) {
    Dl_info home;
    if (!object || !dladdr(*static_cast<void* const*>(object), &home)) return {};
    return of_library(dlopen(home.dli_fname, RTLD_LAZY | RTLD_NOLOAD));
  }

  bool is_rtx() const { return version < 80000; }

  // Whether the tables below have been checked for it: `make test-versions`. TensorRT-RTX has changed them between
  // minor releases, so a later one is not trusted.
  bool is_known() const {
    return is_rtx() ? version >= 10000 && version < 10800 : version >= 100300 && version < 120000;
  }

  std::string name() const {
    return (is_rtx() ? "TensorRT-RTX " : "TensorRT ") + std::to_string(version / 10000) + "." +
           std::to_string(version / 100 % 100);
  }

  bool register_creator(void* registry, nvinfer1::IPluginCreatorInterface* creator) const {
    return call<bool>(registry, is_new() ? 8 : 12, creator, kDomain);
  }
  bool deregister_creator(void* registry, nvinfer1::IPluginCreatorInterface* creator) const {
    return call<bool>(registry, is_new() ? 11 : 15, creator);
  }
  void* find_logger(void* finder) const { return call<void*>(finder, is_new() ? 4 : 0); }
  void log_error(void* logger, const char* message) const {
    call<void>(logger, is_new() ? 4 : 0, nvinfer1::ILogger::Severity::kERROR, message);
  }

 private:
  // From these on the registry has four methods fewer, and loggers and their finders are versioned interfaces.
  bool is_new() const { return version >= (is_rtx() ? 10500 : 110000); }

  template <class Result, class... Arguments>
  static Result call(void* object, int slot, Arguments... arguments) {
    return (*static_cast<Result (***)(void*, Arguments...)>(object))[slot](object, arguments...);
  }
};

}  // namespace roihead
