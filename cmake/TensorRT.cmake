# Sets tensorrt_headers where the C++ plugins can be built. They link to nothing of TensorRT's.
set(tensorrt_headers "")
if(ROIHEAD_TENSORRT)
  find_path(TENSORRT_INCLUDE_DIR NvInferRuntime.h HINTS ${TENSORRT_ROOT} ENV TENSORRT_ROOT PATH_SUFFIXES include)
  roihead_reject_old(TENSORRT_INCLUDE_DIR NvInferRuntime.h IPluginV3OneBuild)
  if(NOT cuda_architectures)
    roihead_missing(TENSORRT "its plugins need the CUDA kernels")
  elseif(NOT TENSORRT_INCLUDE_DIR)
    roihead_missing(TENSORRT "found no NvInferRuntime.h of TensorRT 10 or later; set TENSORRT_ROOT")
  else()
    set(tensorrt_headers ${TENSORRT_INCLUDE_DIR})
  endif()
endif()

# TensorRT-RTX's ONNX parser opens "libtensorrt_rtx.so" at the first plugin node, and aborts the process if it cannot.
# Its wheel has only "libtensorrt_rtx.so.1". So the build adds an empty library that answers to the first name and
# depends on the second; the stand-in is only there to link against.
if(cuda_architectures)
  file(CONFIGURE OUTPUT empty.cpp CONTENT "")
  add_library(rtx_stand_in MODULE ${CMAKE_CURRENT_BINARY_DIR}/empty.cpp)
  target_link_options(rtx_stand_in PRIVATE LINKER:-soname,libtensorrt_rtx.so.1)
  add_library(roihead_rtx_alias MODULE ${CMAKE_CURRENT_BINARY_DIR}/empty.cpp)
  add_dependencies(roihead_rtx_alias rtx_stand_in)
  target_link_options(roihead_rtx_alias PRIVATE LINKER:-soname,libtensorrt_rtx.so,--no-as-needed $<TARGET_FILE:rtx_stand_in>)
  install(TARGETS roihead_rtx_alias LIBRARY DESTINATION ${destination})
endif()
