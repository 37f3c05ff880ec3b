// The attributes that describe a BoxDecoder, for the rows of the ops that have one.
#pragma once

#include "kernels/boxes.h"
#include "kernels/table.h"

namespace roihead {

inline std::vector<Attribute> with_decoder_attributes(std::vector<Attribute> attributes) {
  attributes.insert(attributes.end(), {{"coder_weights", Attribute::kFloats, FLT_MIN, FLT_MAX},
                                       {"coder_means", Attribute::kFloats, -FLT_MAX, FLT_MAX},
                                       {"max_log_scale", Attribute::kFloat, 0, FLT_MAX},
                                       {"clamp_both_signs", Attribute::kBool},
                                       {"min_size", Attribute::kFloat, 0, FLT_MAX}});
  return attributes;
}

inline Status parse_decoder(const Call& call, BoxDecoder& decoder) {
  const Values& weights = call.list("coder_weights");
  const Values& means = call.list("coder_means");
  ROIHEAD_REQUIRE(weights.size() == 4 && means.size() == 4,
                  "coder_weights and coder_means must hold 4 numbers each, but hold %zu and %zu", weights.size(),
                  means.size());
  for (int i = 0; i < 4; ++i) {
    decoder.weights[i] = static_cast<float>(weights[i]);
    decoder.means[i] = static_cast<float>(means[i]);
  }
  decoder.max_log_scale = call.get<float>("max_log_scale");
  decoder.min_log_scale = call.get<bool>("clamp_both_signs") ? -decoder.max_log_scale : -INFINITY;
  decoder.min_size = call.get<float>("min_size");
  return {};
}

}  // namespace roihead
