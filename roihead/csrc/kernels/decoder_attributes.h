// The attributes that describe a decoder, for the rows of the ops that have one.
#pragma once

#include "kernels/oriented.h"
#include "kernels/table.h"

namespace roihead {

constexpr Attribute kCoderWeights{"coder_weights", Attribute::kFloats, FLT_MIN, FLT_MAX};
constexpr Attribute kCoderMeans{"coder_means", Attribute::kFloats, -FLT_MAX, FLT_MAX};

inline std::vector<Attribute> with_decoder_attributes(std::vector<Attribute> attributes) {
  attributes.insert(attributes.end(), {kCoderWeights,
                                       kCoderMeans,
                                       {"max_log_scale", Attribute::kFloat, 0, FLT_MAX},
                                       {"clamp_both_signs", Attribute::kBool},
                                       {"min_size", Attribute::kFloat, 0, FLT_MAX}});
  return attributes;
}

inline Status parse_coder(const Call& call, float (&to_weights)[4], float (&to_means)[4]) {
  const Values& weights = call.list("coder_weights");
  const Values& means = call.list("coder_means");
  ROIHEAD_REQUIRE(weights.size() == 4 && means.size() == 4,
                  "coder_weights and coder_means must hold 4 numbers each, but hold %zu and %zu", weights.size(),
                  means.size());
  for (int i = 0; i < 4; ++i) {
    to_weights[i] = static_cast<float>(weights[i]);
    to_means[i] = static_cast<float>(means[i]);
  }
  return {};
}

inline Status parse_decoder(const Call& call, BoxDecoder& decoder) {
  ROIHEAD_TRY(parse_coder(call, decoder.weights, decoder.means));
  decoder.max_log_scale = call.get<float>("max_log_scale");
  decoder.min_log_scale = call.get<bool>("clamp_both_signs") ? -decoder.max_log_scale : -INFINITY;
  decoder.min_size = call.get<float>("min_size");
  return {};
}

inline std::vector<Attribute> with_oriented_attributes(std::vector<Attribute> attributes) {
  attributes.insert(attributes.end(), {kCoderWeights,
                                       {"max_log_scale", Attribute::kFloat, 0, FLT_MAX},
                                       {"min_size", Attribute::kFloat, 0, FLT_MAX},
                                       {"as_detectron2", Attribute::kBool}});
  return attributes;
}

// `deltas` is how many a box has.
inline Status parse_decoder(const Call& call, size_t deltas, OrientedDecoder& decoder) {
  const Values& weights = call.list("coder_weights");
  ROIHEAD_REQUIRE(weights.size() == deltas, "coder_weights must hold %zu numbers, but hold %zu", deltas,
                  weights.size());
  decoder = {{}, call.get<float>("max_log_scale"), call.get<float>("min_size"), call.get<bool>("as_detectron2")};
  for (size_t i = 0; i < deltas; ++i) decoder.weights[i] = static_cast<float>(weights[i]);
  return {};
}

}  // namespace roihead
