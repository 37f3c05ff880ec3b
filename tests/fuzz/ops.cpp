// Fuzzes the C API with any shapes, layouts, attributes and floats. ROIHEAD_FUZZ_OPS is a regex of the ops to take.
// A call runs twice on different junk, so an output that is left unwritten, or that depends on the workspace, shows.
#include <cstdlib>
#include <map>
#include <memory>
#include <random>
#include <regex>
#include <sstream>

#include "c_api/roihead.h"
#include "choices.h"

namespace roihead {
namespace {

constexpr double kMostElements = 1 << 15;  // of a tensor in a call that is run. Larger ones are only prepared

const std::vector<const Op*>& chosen_ops() {
  static const auto ops = [] {
    const char* pattern = std::getenv("ROIHEAD_FUZZ_OPS");
    std::vector<const Op*> found;
    for (const Op& op : op_table()) {
      if (std::regex_search(op.name, std::regex(pattern ? pattern : ""))) found.push_back(&op);
    }
    return found;
  }();
  return ops;
}

double elements(const RoiheadTensor& tensor) {
  double count = 1;
  for (int axis = 0; axis < clamp(tensor.rank, 0, kMaxRank); ++axis) count *= larger<double>(tensor.size[axis], 0);
  return count;
}

class Attempt {
 public:
  explicit Attempt(Choices& choices) : choices_(choices), op_(*choices.one_of(chosen_ops())) {
    list_length_ = op_.inputs.back().list ? 1 + choices.up_to(choices.sometimes() ? 18 : 3) : 1;
    features_ = op_.quantised ? 6 + 3 * choices.up_to(1) : choices.up_to(3) ^ 2;
    for (const Attribute& attribute : op_.attributes) {
      values_.push_back({choices.value_of(attribute)});
      if (!attribute.is_float() && std::fabs(values_.back()[0]) < 1e18) sizes_[attribute.name] = values_.back()[0];
    }
    if (sizes_.count("kernel_height")) choose_convolution();
    for (size_t i = 0; i < op_.inputs.size() - 1 + list_length_ - choices.rarely(); ++i) describe_input(op_.input(i));
    for (size_t i = 0; i < values_.size(); ++i) {
      if (op_.attributes[i].is_list()) lengthen(op_.attributes[i], values_[i]);
      attributes_.push_back({values_[i].data(), values_[i].size()});
    }
  }

  void run() {
    bool is_small = true;
    for (const RoiheadTensor& input : inputs_) is_small &= elements(input) <= kMostElements;
    if (!is_small && op_.true_size) return;  // preparing would read the data
    for (size_t i = 0; is_small && i < inputs_.size(); ++i) fill(inputs_[i]);
    std::vector<RoiheadTensor> outputs(op_.outputs.front().list ? list_length_ : op_.outputs.size());
    const RoiheadCall call{op_.name,
                           attributes_.data(),
                           attributes_.size(),
                           inputs_.data(),
                           inputs_.size(),
                           outputs.data(),
                           outputs.size(),
                           0,
                           1,
                           0};
    size_t workspace_bytes;
    if (roihead_prepare(&call, &workspace_bytes) || !is_small || workspace_bytes > 1 << 24) return;
    const double samples = sizes_.count("sampling_ratio") ? larger<double>(sizes_["sampling_ratio"], 4) : 4;
    for (RoiheadTensor& tensor : outputs) {
      if (elements(tensor) > kMostElements) return;
      if (op_.offers_channels_last && choices_.ConsumeBool()) set_strides(tensor, 1, 1);
    }
    for (const auto* tensors : {&inputs_, &outputs}) {
      for (const RoiheadTensor& tensor : *tensors) {
        if (elements(tensor) * samples * samples > 64 * kMostElements) return;
      }
    }
    std::vector<std::vector<char>> results[2];
    for (const int turn : {0, 1}) {
      const char junk = turn ? 0x55 : -1;
      std::vector<char> workspace(workspace_bytes, junk);
      for (RoiheadTensor& output : outputs) {
        output.data = results[turn].emplace_back(elements(output) * kElementBytes[output.dtype], junk).data();
      }
      if (roihead_run(&call, workspace.data(), nullptr)) return;
    }
    if (results[0] != results[1]) {
      fprintf(stderr, "%s gave two results\n", op_.name);
      std::abort();
    }
  }

 private:
  // Sizes that suit a deformable convolution's attributes, which chance would seldom find.
  void choose_convolution() {
    auto attribute = [&](const std::string& name) { return clamp<int64_t>(sizes_[name], 0, 1 << 16); };
    auto side = [&](const char* kernel, const std::string& axis, const char* input, const char* output) {
      const int64_t reach =
          attribute("dilation_" + axis) * (attribute(kernel) - 1) + 1 - 2 * attribute("padding_" + axis);
      sizes_[input] = larger<int64_t>(reach, 0) + choices_.up_to(19);
      sizes_[output] = (sizes_[input] - reach) / larger<int64_t>(attribute("stride_" + axis), 1) + 1;
    };
    side("kernel_height", "y", "H", "h");
    side("kernel_width", "x", "W", "w");
    const int64_t groups = 1 + choices_.up_to(2), taps = attribute("kernel_height") * attribute("kernel_width");
    sizes_["C"] = groups * choices_.up_to(70);
    sizes_["D"] = groups * taps * (2 + attribute("modulated"));
    sizes_["_"] = sizes_["C"] * taps;
  }

  void describe_input(const Port& port) {
    RoiheadTensor tensor{};
    std::istringstream words(port.shape);
    for (std::string word; words >> word;) {
      if (word != "_" && !sizes_.count(word)) sizes_[word] = isdigit(word[0]) ? std::stoi(word) : free_size();
      seen_.push_back(tensor.size[tensor.rank++] =
                          !sizes_.count(word) || choices_.rarely() ? free_size() : sizes_[word]);
    }
    // The second half of a list may mirror the first, as an RPN's deltas do its objectness.
    const size_t half = list_length_ / 2, first = op_.inputs.size() - 1;
    if (half && inputs_.size() >= first + half && port.role == Role::kReal && !choices_.sometimes()) {
      tensor = inputs_[inputs_.size() - half];
      cell_anchors_ += 4 * smaller<int64_t>(tensor.size[1], INT_MAX);
      tensor.size[1] = deltas() * smaller<int64_t>(tensor.size[1], INT_MAX);
    }
    const int64_t real = port.role == Role::kFeatures ? features_ : choices_.sometimes() ? choices_.up_to(3) : 2;
    tensor.dtype = port.role == Role::kIndex ? 4 + choices_.up_to(1) : port.role == Role::kMask ? 6 : real;
    if (port.role == Role::kPixels && choices_.ConsumeBool()) tensor.dtype = 6 + 2 * choices_.up_to(1);
    if (choices_.rarely()) tensor.dtype = choices_.up_to(12) - 2;
    if (choices_.rarely()) tensor.rank = choices_.up_to(8) - 2;
    inputs_.push_back(tensor);
  }

  // How many a box has.
  int64_t deltas() {
    return !sizes_.count("as_detectron2") ? 4 : sizes_["as_detectron2"] || !sizes_.count("max_proposals") ? 5 : 6;
  }

  // Often related to an earlier size, as the ops' own checks require.
  int64_t free_size() {
    if (seen_.empty() || choices_.up_to(3) < 2) return choices_.size();
    const int64_t bins = clamp<int64_t>(sizes_["output_height"], 1, 99) * clamp<int64_t>(sizes_["output_width"], 1, 99);
    const int64_t factors[] = {1, deltas(), bins};
    return smaller<int64_t>(choices_.one_of(seen_), INT_MAX) * choices_.one_of(factors);
  }

  void lengthen(const Attribute& attribute, Values& values) {
    const int64_t lengths[] = {list_length_,  deltas(), list_length_ - 1, list_length_ / 2,
                               cell_anchors_, 0,        choices_.up_to(9)};
    values.resize(clamp<int64_t>(choices_.one_of(lengths), 0, 600));
    for (double& value : values)
      value = choices_.value_of(attribute) * (attribute.min < 0 ? choices_.up_to(32) - 16 : 1);
  }

  // Returns the span in elements. `innermost` is the axis that goes last.
  static int64_t set_strides(RoiheadTensor& tensor, int innermost, int64_t step) {
    const int rank = clamp(tensor.rank, 0, kMaxRank);
    int64_t span = 1;
    for (int turn = -1; turn < rank; ++turn) {
      const int axis = turn < 0 ? innermost : rank - 1 - turn;
      if (axis >= rank || (turn >= 0 && axis == innermost)) continue;
      tensor.stride[axis] = step;
      span += step * (clamp<int64_t>(tensor.size[axis], 1, 1 << 15) - 1);
      step *= clamp<int64_t>(tensor.size[axis], 1, elements(tensor) ? 1 << 15 : 9);
    }
    return elements(tensor) ? span : 0;
  }

  void fill(RoiheadTensor& tensor) {
    const int64_t span = set_strides(tensor, 3 - choices_.up_to(3), choices_.sometimes() ? 2 * choices_.up_to(1) : 1);
    const auto dtype = static_cast<DType>(tensor.dtype);
    tensor.data = memory_.emplace_back(new char[span * kElementBytes[clamp(tensor.dtype, 0, 9)]]()).get();
    const Tensor flat{tensor.data, dtype, 1, {span}, {1}};
    std::minstd_rand random(1 + choices_.up_to(255));
    std::vector<double> specials(choices_.up_to(4));
    for (double& special : specials) special = choices_.any_number();
    const double scale = choices_.sometimes() ? choices_.any_number() : 1 << choices_.up_to(7);
    const int64_t rarity = 1 + choices_.up_to(15), most = choices_.up_to(choices_.ConsumeBool() ? 700 : 3);
    for (int64_t i = 0; i < span; ++i) {
      const bool is_special = !specials.empty() && random() % rarity == 0;
      const double value = is_special ? specials[random() % specials.size()] : (random() % 1024 / 900.0 - 0.1) * scale;
      const int64_t index = is_special ? bit_cast<int64_t>(value) >> random() % 64 : random() % (most + 1);
      if (dtype == DType::kInt32) *flat.at<int32_t>(i) = static_cast<int32_t>(index);
      if (dtype == DType::kInt64) *flat.at<int64_t>(i) = index;
      if (dtype == DType::kUInt8 || dtype == DType::kInt8) *flat.at<uint8_t>(i) = static_cast<uint8_t>(index);
      if (dtype == DType::kUInt16) *flat.at<uint16_t>(i) = static_cast<uint16_t>(index);
      flat.set_real(value, i, 0, 0, 0);
    }
  }

  Choices& choices_;
  const Op& op_;
  int64_t list_length_, features_, cell_anchors_ = 0;
  std::map<std::string, int64_t> sizes_;
  std::vector<int64_t> seen_;
  std::vector<Values> values_;
  std::vector<RoiheadAttribute> attributes_;
  std::vector<RoiheadTensor> inputs_;
  std::vector<std::unique_ptr<char[]>> memory_;
};

}  // namespace
}  // namespace roihead

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  roihead::Choices choices(data, size);
  roihead::Attempt(choices).run();
  return 0;
}
