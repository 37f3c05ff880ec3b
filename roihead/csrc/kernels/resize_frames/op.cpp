#include "kernels/resize_frames/resize_frames.h"
#include "kernels/table.h"

namespace roihead {
namespace {

constexpr int kMaxSide = 1 << 24;  // of a frame and of an image: a float tells every pixel apart

enum Rounding { kDown, kNearest, kDetectron2 };

// As roihead/_resize.py, in doubles.
int64_t resized_side(const Call& call, double side, double other) {
  const auto least = call.get<double>("min_size"), most = call.get<double>("max_size");
  const double shorter = smaller(side, other), longer = larger(side, other);
  double scaled = side * smaller(least / shorter, most / longer);
  if (call.get<int>("rounding") == kDetectron2) {
    const double stretched = longer * (least / shorter);
    scaled = (side > other ? stretched : least) * smaller(most / stretched, 1.0);
  }
  return larger<int64_t>(static_cast<int64_t>(scaled + (call.get<int>("rounding") == kDown ? 0 : 0.5)), 1);
}

Status parse(const Call& call, ResizeFrames& p) {
  p = {call.inputs[0],
       call.outputs[0],
       call.outputs[1],
       call.outputs[2],
       {},
       {},
       0,
       static_cast<Filter>(call.get<int>("filter")),
       call.get<bool>("bgr"),
       call.get<float>("white")};
  const int64_t sides[] = {p.frames.size[1], p.frames.size[2]}, longer = larger(sides[0], sides[1]);
  const int64_t fixed[] = {call.get<int64_t>("height"), call.get<int64_t>("width")};
  const auto least = call.get<int64_t>("min_size"), most = call.get<int64_t>("max_size");
  ROIHEAD_REQUIRE(longer <= kMaxSide, "frames are %ld by %ld, and the limit is %d", sides[0], sides[1], kMaxSide);
  ROIHEAD_REQUIRE(least ? most && !fixed[0] && !fixed[1] : fixed[0] && fixed[1],
                  "give either min_size and max_size, or height and width, and 0 for the others");
  p.longest = least ? smaller(most, least * longer) : larger(fixed[0], fixed[1]);
  for (const int axis : {0, 1}) {
    ResizeAxis& own = axis ? p.xs : p.ys;
    const int64_t size = least ? resized_side(call, sides[axis], sides[1 - axis]) : fixed[axis];
    own.source = static_cast<int>(sides[axis]);
    own.size = static_cast<int>(smaller(size, p.images.size[2 + axis]));
    own.taps = p.filter == Filter::kPillow ? larger(static_cast<int>(ceil_div(2 * sides[axis], own.size)), 2) : 2;
  }
  if (p.ys.size == p.ys.source && p.xs.size == p.xs.source) p.filter = Filter::kBilinear;  // which rounds nothing
  return {};
}

// The side in exact arithmetic, which is all that TensorRT has. Doubles can fall short of it by a pixel, which then
// counts as padding. The outer minimum changes nothing, but TensorRT plans memory by it.
std::string padded_side(const std::string& side, const std::string& fixed) {
  const auto scaled = [&](const std::string& to, const std::string& from) {
    return "(2*" + side + "*" + to + "+" + from + "*min(rounding,1))/(2*" + from + ")";
  };
  return "round_up(max(min(" + scaled("min_size", "min(H,W)") + "," + scaled("max_size", "max(H,W)") + ",max_size),1," +
         fixed + ",least_" + fixed + "),size_multiple)";
}

}  // namespace

Op resize_frames_op() {
  static const std::string shape = "B C " + padded_side("H", "height") + " " + padded_side("W", "width");
  const auto side = [](const char* name) { return Attribute{name, Attribute::kInt, 0, kMaxSide}; };
  return {
      "resize_frames",
      {{"frames", Role::kPixels, "B H W C"}},
      {{"images", Role::kReal, shape.c_str()}, {"image_sizes", Role::kIndex, "B 2"}, {"ratios", Role::kReal, "B 2"}},
      {side("min_size"),
       side("max_size"),
       {"rounding", Attribute::kInt, kDown, kDetectron2},
       side("height"),
       side("width"),  // in place of those three
       {"size_multiple", Attribute::kInt, 1, kMaxSide},
       side("least_height"),
       side("least_width"),  // to pad to
       {"filter", Attribute::kInt, 0, 2},
       {"bgr", Attribute::kBool},
       {"white", Attribute::kFloat, FLT_MIN, FLT_MAX}},
      launcher(parse, ROIHEAD_KERNELS(resize_frames))};
}

}  // namespace roihead
