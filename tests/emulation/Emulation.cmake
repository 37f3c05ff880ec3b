# With -DROIHEAD_CUDA=EMULATED, the root CMakeLists.txt includes this in place of cmake/Cuda.cmake.
# The libraries then hold the .cu files as host code under the sanitizers, with a test host linked into each adapter.
set(emulation ${CMAKE_CURRENT_LIST_DIR})
set(cuda_architectures emulated)
set(cuda_runtime emulator)

set(CMAKE_CXX_FLAGS_RELEASE "")
add_compile_options(-g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize=vptr -fno-sanitize-recover=all)
add_link_options(-fsanitize=address,undefined)
include_directories(BEFORE ${emulation}/include)
add_library(emulator STATIC ${emulation}/emulator.cpp)
target_compile_options(emulator PRIVATE -O2 -fno-sanitize=all)

function(roihead_finish_emulation)
  set_source_files_properties(${cuda_sources} ${emulation}/faults.cu PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "-xc++;-O1")

  add_executable(faults ${emulation}/faults.cu)
  target_link_libraries(faults PRIVATE roihead_options emulator)
  install(TARGETS faults)

  target_sources(roihead_torch PRIVATE ${emulation}/torch_host.cpp)
  foreach(function dlopen dlsym aoti_torch_get_device_type aoti_torch_get_device_index aoti_torch_empty_strided
          aoti_torch_create_device_guard aoti_torch_delete_device_guard)
    target_link_options(roihead_torch PRIVATE LINKER:--wrap=${function})
  endforeach()

  if(TARGET roihead_onnxruntime)
    target_sources(roihead_onnxruntime PRIVATE ${emulation}/onnxruntime_host.cpp)
    set_source_files_properties(plugins/onnxruntime/adapter.cpp PROPERTIES COMPILE_DEFINITIONS RegisterCustomOps=RegisterRealOps)
  endif()

  if(TARGET roihead_tensorrt)
    add_library(tensorrt_host SHARED ${emulation}/tensorrt_host.cpp)
    target_include_directories(tensorrt_host SYSTEM PRIVATE ${tensorrt_headers})
    target_link_libraries(tensorrt_host PRIVATE roihead_tensorrt)
    set_target_properties(tensorrt_host PROPERTIES INSTALL_RPATH "$ORIGIN")
    install(TARGETS tensorrt_host LIBRARY DESTINATION lib)
  endif()
endfunction()
cmake_language(DEFER CALL roihead_finish_emulation)
