// Stands in for CUDA's header of this name, for TensorRT's headers and for cuda_runtime.h.
#pragma once

using cudaStream_t = struct EmulatedStream*;
using cudaEvent_t = struct EmulatedEvent*;

enum cudaError_t { cudaSuccess, cudaErrorEmulated };
