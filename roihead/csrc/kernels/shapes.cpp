// Parses the shapes of an op's ports. op.h has their grammar. A mistake in a row is a logic_error.
#include <algorithm>
#include <charconv>
#include <stdexcept>

#include "kernels/op.h"

namespace roihead {
namespace {

class Parser {
 public:
  Parser(const Op& op, std::string_view shape) : op_(op), rest_(shape) {}

  std::vector<Dimension> dimensions() {
    std::vector<Dimension> parsed;
    for (; !rest_.empty(); skip(" ")) {
      const bool bound = skip("<");
      if (!skip("_")) sum(1);
      parsed.push_back({std::move(steps_), bound});
      steps_.clear();
    }
    return parsed;
  }

 private:
  bool skip(std::string_view text) {
    const bool found = rest_.substr(0, text.size()) == text;
    if (found) rest_.remove_prefix(text.size());
    return found;
  }

  void require(bool holds) const {
    if (!holds)
      throw std::logic_error(std::string(op_.name) + " has a wrong shape, before '" + std::string(rest_) + "'");
  }

  // `depth` is that of the stack once the value has been pushed.
  void sum(int depth) {
    for (product(depth); skip("+"); steps_.push_back({Step::kAdd})) product(depth + 1);
  }

  void product(int depth) {
    factor(depth);
    for (bool divides; (divides = skip("/")) || skip("*");) {
      factor(depth + 1);
      steps_.push_back({divides ? Step::kDivide : Step::kMultiply});
    }
  }

  void factor(int depth) {
    require(depth <= Dimension::kDepth);
    const std::string_view word = rest_.substr(0, rest_.find_first_of(" +*/(),"));
    rest_.remove_prefix(word.size());
    if (!skip("(")) return steps_.push_back(resolve(word));
    sum(depth);
    while (skip(",")) {
      require(word == "min" || word == "max" || word == "round_up");
      const auto second = static_cast<std::ptrdiff_t>(steps_.size());
      sum(depth + 1);
      if (word == "round_up") {
        const std::vector<Step> multiple(steps_.begin() + second, steps_.end());
        steps_.push_back({Step::kDivideUp});
        steps_.insert(steps_.end(), multiple.begin(), multiple.end());
      }
      steps_.push_back({word == "min" ? Step::kMin : word == "max" ? Step::kMax : Step::kMultiply});
    }
    require(skip(")"));
  }

  // A name is an attribute, or else the first input dimension that bears it.
  Step resolve(std::string_view word) const {
    int number = 0;
    if (std::from_chars(word.data(), word.data() + word.size(), number).ec == std::errc()) {
      return {Step::kConstant, number};
    }
    for (size_t attribute = 0; attribute < op_.attributes.size(); ++attribute) {
      if (op_.attributes[attribute].name == word) return {Step::kAttribute, static_cast<int>(attribute)};
    }
    for (size_t input = 0;; ++input) {
      require(input < op_.inputs.size());
      const std::string shape = " " + std::string(op_.inputs[input].shape) + " ";
      if (const size_t at = shape.find(" " + std::string(word) + " "); at != std::string::npos) {
        return {Step::kInput, static_cast<int>(input), static_cast<int>(std::count(&shape[0], &shape[at], ' '))};
      }
    }
  }

  const Op& op_;
  std::string_view rest_;
  std::vector<Step> steps_;
};

}  // namespace

void Op::parse_shapes() {
  for (std::vector<Port>* side : {&inputs, &outputs}) {
    for (Port& port : *side) port.dimensions = Parser(*this, port.shape).dimensions();
  }
}

}  // namespace roihead
