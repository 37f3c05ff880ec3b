#include "kernels/table.h"
#include "kernels/valid_rows/valid_rows.h"

namespace roihead {
namespace {

Status parse(const Call& call, ValidRows& p) {
  p = {call.inputs[0], call.inputs[1], call.outputs[0], call.outputs[1], call.outputs[2], call.outputs[3]};
  return {};
}

int64_t count_real_rows(const Call& call) {
  const Tensor& padded = call.inputs[0];
  int64_t total = 0;
  for (int64_t image = 0; image < padded.size[0]; ++image) total += real_rows(call.inputs[1], image, padded.size[1]);
  return total;
}

}  // namespace

Op valid_rows_op() {
  Op op{"valid_rows",
        {{"padded", Role::kReal, "B R 4"}, {"count", Role::kIndex, "B"}},
        {{"boxes", Role::kReal, "<B*R 4"},
         {"image_index", Role::kIndex, "<B*R"},
         {"slot", Role::kIndex, "<B*R"},
         {"position", Role::kIndex, "B R"}},
        {},
        launcher(parse, ROIHEAD_KERNELS(valid_rows))};
  op.constant_outputs = true;
  op.true_size = count_real_rows;
  return op;
}

}  // namespace roihead
