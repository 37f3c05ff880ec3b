# libFuzzer programs, built by Clang with the sanitizers. `make fuzz` builds and runs them.
cmake_minimum_required(VERSION 3.22)
project(roihead_fuzz LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)
set(root ${CMAKE_CURRENT_SOURCE_DIR}/../..)
set(kernels ${root}/roihead/csrc/kernels)

add_compile_options(-O1 -g1 -ffp-contract=off -fno-sanitize-recover=all
  -fsanitize=fuzzer-no-link,address,undefined,float-cast-overflow -fno-sanitize=vptr,function)
add_link_options(-fsanitize=fuzzer,address,undefined)
include_directories(${root}/roihead/csrc)

# One build of the kernels, with the vectors that most machines run.
file(GLOB sources CONFIGURE_DEPENDS ${kernels}/*.cpp ${kernels}/*/op.cpp ${kernels}/*/cpu*.cpp)
add_library(kernels OBJECT ${sources})
target_compile_definitions(kernels PRIVATE ROIHEAD_ISA=baseline)
target_compile_options(kernels PRIVATE -fno-sanitize-coverage=trace-cmp)  # which slows the inner loops
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_options(kernels PRIVATE -mavx2 -mfma -mf16c)
endif()

add_executable(fuzz_ops ops.cpp ${root}/roihead/csrc/c_api/roihead.cpp)
target_compile_definitions(fuzz_ops PRIVATE ROIHEAD_CUDA_ARCHITECTURES="")
target_link_libraries(fuzz_ops PRIVATE kernels)

find_path(tensorrt_headers NvInferRuntime.h HINTS ENV TENSORRT_ROOT PATH_SUFFIXES include)
if(tensorrt_headers)
  add_executable(fuzz_plugin_fields plugin_fields.cpp ${root}/plugins/tensorrt/adapter.cpp)
  target_include_directories(fuzz_plugin_fields SYSTEM PRIVATE ${tensorrt_headers} ${root}/tests/emulation/include)
  target_link_libraries(fuzz_plugin_fields PRIVATE kernels ${CMAKE_DL_LIBS})
endif()
