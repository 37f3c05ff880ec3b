# Sets torch_directory to a folder with torch's include/ and lib/: TORCH_ROOT, or the package that pip builds against.
set(torch_directory "")
if(NOT ROIHEAD_TORCH)
  return()
endif()

if(TORCH_ROOT)
  set(torch_directory ${TORCH_ROOT})
elseif(SKBUILD)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE torch_directory OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()

if(NOT EXISTS "${torch_directory}/include/torch/csrc/stable/c/shim.h")
  set(torch_directory "")
  roihead_missing(TORCH "found no torch 2.11 or later; for libtorch, set TORCH_ROOT")
endif()
