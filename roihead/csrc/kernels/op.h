// An op described as data, and one call of it. Every adapter is written against these types alone.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/launch.h"
#include "kernels/tensor.h"

namespace roihead {

// The dtypes that a tensor may have.
enum class Role {
  kFeatures,  // any float, the same for all the op's features
  kReal,      // any float as an input from torch; otherwise float32
  kIndex,     // int32, or int64 as an input from torch
  kMask,      // bool, or uint8 as an input
  kWide,      // an output for training: float64 if the features are, and otherwise float32
  kPixels,    // an input: any float, uint8 or uint16 from torch; otherwise float32
};

// One step of a size, in postfix order: a value to push, or an operation on the last two. Division rounds down.
struct Step {
  enum Kind { kConstant, kAttribute, kInput, kAdd, kMultiply, kDivide, kDivideUp, kMin, kMax };

  Kind kind;
  int index = 0;  // the constant itself, or which attribute or input
  int axis = 0;
};

struct Dimension {
  std::vector<Step> steps;  // none for any size
  bool bound = false;

  // The size in a host's own arithmetic, from value(step) and combine(kind, left, right).
  template <class Value, class Combine>
  auto size(Value value, Combine combine) const {
    decltype(value(steps[0])) stack[kDepth] = {};
    int depth = 0;
    for (const Step& step : steps) {
      depth += step.kind < Step::kAdd ? 1 : -1;
      stack[depth - 1] = step.kind < Step::kAdd ? value(step) : combine(step.kind, stack[depth - 1], stack[depth]);
    }
    return stack[0];
  }

  static constexpr int kDepth = 8;
};

// Note: shapes
// A shape is a string of dimensions separated by spaces. In an input each is a number, `_` for any size, or a name,
// which must have one size wherever it occurs: that of the integer attribute of that name, if there is one. In an
// output each is an expression of numbers and names with `+`, `*`, `/`, brackets, `min(a,b)`, `max(a,b)` and
// `round_up(a,multiple)`. A leading `<` makes it an upper bound, of at least 1: see Op::true_size.
struct Port {
  const char* name;
  Role role;
  const char* shape;
  // Only the last input may be a list. An output that is a list is the only one, and has that input's shapes.
  bool list = false;
  std::vector<Dimension> dimensions = {};  // `shape`, once the table has parsed it
};

// Names, kinds and meanings are a stored format.
struct Attribute {
  enum Kind { kBool, kInt, kFloat, kInts, kFloats };

  const char* name;
  Kind kind;
  double min = 0, max = 1;
  // For a call, a node or a plugin that leaves it out. Without one, a number must be given.
  std::optional<double> default_value = {};

  bool is_list() const { return kind == kInts || kind == kFloats; }
  bool is_float() const { return kind == kFloat || kind == kFloats; }
};

// An attribute's value: one number, or any count of them for a list. A list that a file leaves out is empty.
using Values = std::vector<double>;

// The op that gives one input's gradient. It takes the same arguments, with the output's gradient before the last
// input.
struct Backward {
  const char* input;
  const char* op;
  // True where the output is linear in that input, which must be the last. Only its shape is then kept and read.
  bool linear;
};

struct Call;

struct Op {
  const char* name;
  std::vector<Port> inputs;
  std::vector<Port> outputs;
  std::vector<Attribute> attributes;
  std::function<Status(const Call&, Launch&)> launcher;
  // False for the ops that no graph needs, such as those of training: they exist in torch and the C API alone.
  bool deployable = true;
  // With none, asking for a gradient is an error.
  std::vector<Backward> backward = {};
  // True where the op selects or makes targets, so that its outputs are constants to autograd.
  bool constant_outputs = false;
  // True where torch callers may ask for channels-last outputs.
  bool offers_channels_last = false;
  // True where the outputs are mostly zeros, which the CPU kernel need not write if Call::outputs_are_zero.
  bool sparse_outputs = false;
  // The size of the op's bounded dimensions, from the inputs' values. A GPU uses the bound instead, to avoid a sync.
  int64_t (*true_size)(const Call&) = nullptr;
  // True where its features are int8 or uint8, and no floats.
  bool quantised = false;
  int version = 1;

  // The port of a call's input, counting each tensor of a list.
  const Port& input(size_t index) const { return inputs[smaller(index, inputs.size() - 1)]; }
  const Port& output(size_t index) const { return outputs[smaller(index, outputs.size() - 1)]; }

  void parse_shapes();
  // Fills in the defaults, and checks the counts and the limits.
  Status complete_attributes(std::vector<Values>& values) const;
  Status check_input_count(size_t count) const;
};

// Note: an adapter's steps
// Fill `attributes` and `inputs`, and call `prepare`. Allocate the `outputs` it describes and `workspace_bytes` of
// scratch memory, set each output's data (and strides, unless it is contiguous), and call `run`.
struct Call {
  const Op& op;
  Launch launch;
  std::vector<Values> attributes;
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
  size_t workspace_bytes = 0;
  bool owns_outputs = false;      // whether the adapter took them from the ordinary heap, and nothing has pinned them
  bool outputs_are_zero = false;  // set by the adapter if it knows so, and by `run` if it zeroes them

  Call(const Op& op, Device device) : op(op) { launch.device = device; }

  // Checks the attributes, dtypes and shapes. Reads no data, except for Op::true_size on a CPU.
  Status prepare();
  Status run(void* workspace);

  // For a host that allocates outputs by its own reading of the shape rule: these check that it agrees with ours.
  Status check_output_count(size_t count) const;
  Status adopt_output(size_t index, const Tensor& allocated);

  const Values& list(std::string_view attribute) const;
  template <class T>
  T get(std::string_view attribute) const {
    return static_cast<T>(list(attribute).front());
  }
};

const char* dtype_name(DType dtype);
DType output_dtype(Role role, DType features);

}  // namespace roihead
