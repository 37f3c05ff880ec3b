# Sets cuda_architectures and cuda_runtime where there is a CUDA compiler.
set(cuda_architectures "")
if(NOT ROIHEAD_CUDA)
  return()
endif()

include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  unset(CMAKE_CUDA_COMPILER CACHE)  # look again next time
  roihead_missing(CUDA "no working nvcc is on the PATH")
  return()
endif()

execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE nvcc_version)
if(nvcc_version MATCHES "release ([0-9]+)" AND CMAKE_MATCH_1 LESS 12)
  roihead_missing(CUDA "${CMAKE_CUDA_COMPILER} is older than CUDA 12")
  unset(CMAKE_CUDA_COMPILER CACHE)
  return()
endif()

if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(choose_architectures TRUE)
endif()
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)
if(choose_architectures)
  # Cards between these run the code of the same major version, except Blackwell's 100 and 110, which take the PTX for 90.
  set(architectures 75-real 80-real 87-real 89-real 90)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
    list(APPEND architectures 120-real)
  endif()
  set(CMAKE_CUDA_ARCHITECTURES ${architectures} CACHE STRING "CUDA architectures" FORCE)
endif()
set(cuda_architectures ${CMAKE_CUDA_ARCHITECTURES})

find_package(CUDAToolkit REQUIRED)
set(cuda_runtime CUDA::cudart_static)
