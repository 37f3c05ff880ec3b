/* The op table for callers that are not C++. roihead/_table.py is its Python side. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define ROIHEAD_API __attribute__((visibility("default")))

typedef struct {
  void* data;
  int32_t dtype; /* an index into the description's "dtypes" */
  int32_t rank;
  int64_t size[4];
  int64_t stride[4]; /* in elements */
} RoiheadTensor;

typedef struct {
  const double* values;
  size_t count;
} RoiheadAttribute;

typedef struct {
  const char* op;
  const RoiheadAttribute* attributes; /* in the table's order */
  size_t attribute_count;
  const RoiheadTensor* inputs; /* with a list's tensors in place of the list */
  size_t input_count;
  RoiheadTensor* outputs;
  size_t output_count;
  int32_t on_cuda;
  int32_t threads;  // the most that a CPU kernel may use. Those past the first are started for the call
  // Nonzero if the caller has zeroed the outputs, so that an op whose outputs are mostly zeros need not.
  int32_t outputs_are_zero;
} RoiheadCall;

/* The table and the build, as JSON. */
ROIHEAD_API const char* roihead_describe(void);

/* The rest return NULL, or an error message that is valid until the thread's next call. */

/* Checks just the op's name and attributes. */
ROIHEAD_API const char* roihead_check_attributes(const RoiheadCall* call);

/* Checks the call, describes its outputs as contiguous tensors without data, and gives the workspace's size. */
ROIHEAD_API const char* roihead_prepare(const RoiheadCall* call, size_t* workspace_bytes);

/* Runs the call, on the calling thread or on a CUDA stream. The outputs are contiguous, or dense channels-last. */
ROIHEAD_API const char* roihead_run(const RoiheadCall* call, void* workspace, void* stream);

/* The detections of a grid of square tiles, in the whole image's pixels and tile by tile, row by row. */
typedef struct {
  const float* boxes;
  const float* scores;
  const int64_t* labels;
  const int64_t* starts; /* each tile's first detection, and then the count of all */
  const int64_t* tops;   /* rising */
  const int64_t* lefts;
  const float* corners; /* of oriented boxes, clockwise, or null. `boxes` are then the upright ones around them */
  int64_t rows, columns;
  double side;
} RoiheadTiles;

/* Gives the detections that are one object the same number. */
ROIHEAD_API const char* roihead_group_tiles(const RoiheadTiles* tiles, int64_t* groups);

#ifdef __cplusplus
}
#endif
