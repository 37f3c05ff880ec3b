# Sets ONNXRUNTIME_INCLUDE_DIR. ONNX Runtime's wheels have no headers, so this tries an installed copy, then
# conda-forge, then a release archive. Only the headers are used, and they suit every architecture.
if(NOT ROIHEAD_ONNXRUNTIME)
  set(ONNXRUNTIME_INCLUDE_DIR "")
  return()
endif()

set(download_directory ${CMAKE_CURRENT_BINARY_DIR}/onnxruntime)
set(release onnxruntime-linux-x64-1.20.1)

macro(find_onnxruntime_headers)
  find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_cxx_api.h
    HINTS ${ARGN}
    PATH_SUFFIXES include onnxruntime include/onnxruntime include/onnxruntime/core/session
    NO_CMAKE_FIND_ROOT_PATH)
  roihead_reject_old(ONNXRUNTIME_INCLUDE_DIR onnxruntime_c_api.h KernelInfoGetAllocator)
endmacro()

find_onnxruntime_headers(${ONNXRUNTIME_ROOT} ENV ONNXRUNTIME_ROOT ENV CONDA_PREFIX)

if(NOT ONNXRUNTIME_INCLUDE_DIR)
  find_program(conda_client NAMES micromamba mamba conda NO_CACHE)
  if(conda_client)
    message(STATUS "roihead: getting ONNX Runtime's headers from conda-forge")
    execute_process(
      COMMAND ${conda_client} create --yes --quiet --prefix ${download_directory}/conda --override-channels
              --channel conda-forge --no-deps "onnxruntime-cpp[version='>=1.20',build='*cpu*']"
      TIMEOUT 300 OUTPUT_QUIET)
    find_onnxruntime_headers(${download_directory}/conda)
  endif()
endif()

if(NOT ONNXRUNTIME_INCLUDE_DIR)
  message(STATUS "roihead: getting ONNX Runtime's headers from its release ${release}")
  set(archive ${download_directory}/${release}.tgz)
  # EXPECTED_HASH would stop the build when the download fails.
  file(DOWNLOAD https://github.com/microsoft/onnxruntime/releases/download/v1.20.1/${release}.tgz ${archive}
       TLS_VERIFY ON INACTIVITY_TIMEOUT 20 STATUS status)
  if(status MATCHES "^0;")
    file(SHA256 ${archive} checksum)
    if(checksum STREQUAL "67db4dc1561f1e3fd42e619575c82c601ef89849afc7ea85a003abbac1a1a105")
      file(ARCHIVE_EXTRACT INPUT ${archive} DESTINATION ${download_directory} PATTERNS ${release}/include)
      find_onnxruntime_headers(${download_directory}/${release})
    else()
      message(WARNING "roihead: ignoring ${release}.tgz, whose checksum is wrong")
    endif()
  endif()
endif()

if(NOT ONNXRUNTIME_INCLUDE_DIR)
  roihead_missing(ONNXRUNTIME "its headers were neither found nor downloaded; set ONNXRUNTIME_ROOT")
endif()
