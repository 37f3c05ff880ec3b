#include <algorithm>
#include <optional>

#include "kernels/cpu/rough_box.h"
#include "kernels/match_boxes/match_boxes.h"

namespace roihead::ROIHEAD_ISA {
namespace {

constexpr int kWidth = kLanes<float>;
constexpr int64_t kRowsPerTask = 4096;

// A box in each lane. Those that are not finite or do not exist are NaN, and so overlap nothing.
struct UprightLanes {
  using Object = Box;
  static constexpr bool kSkipsPairs = false;

  Floats x1 = splat(NAN), y1{}, x2{}, y2{};

  static Box object(const MatchBoxes& p, int64_t image, int row) { return load_box(p.gt_boxes, image, row); }

  UprightLanes(const MatchBoxes& p, int64_t image, int64_t row) {
    for (int lane = 0; lane < kWidth && row + lane < p.rows(); ++lane) {
      const Box box = load_box(p.boxes, image, row + lane);
      if (box.finite()) x1[lane] = box.x1, y1[lane] = box.y1, x2[lane] = box.x2, y2[lane] = box.y2;
    }
  }

  bool finite(int lane) const { return is_finite(x1[lane]); }
  Floats iou(const MatchBoxes& p, const Box& object, Floats) const { return p.iou(object, x1, y1, x2, y2); }
};

// A box's exact sine and cosine are taken only once a bound on its IoU says that they are needed.
class OrientedLanes {
 public:
  struct Object {
    RoughBox<float> rough;
    RotatedBox exact;
    Box hull;
    bool has_area;  // and is finite
  };
  static constexpr bool kSkipsPairs = true;

  static Object object(const MatchBoxes& p, int64_t image, int row) {
    const RotatedBox box = Oriented::load(p.gt_boxes, image, row).exact();
    return {rough_box(box), box, box.hull(), box.hull().finite() && box.half_width > 0 && box.half_height > 0};
  }

  OrientedLanes(const MatchBoxes& p, int64_t image, int64_t row) {
    for (int lane = 0; lane < kWidth && row + lane < p.rows(); ++lane) {
      const Oriented box = Oriented::load(p.boxes, image, row + lane);
      x_[lane] = box.x, y_[lane] = box.y, width_[lane] = box.width, height_[lane] = box.height;
      angle_[lane] = box.angle;
    }
    // Few boxes have angles past a whole turn, or numbers so large that their enclosing boxes might not be finite.
    const Floats extent = magnitude(x_) + magnitude(y_) + magnitude(width_) + magnitude(height_);
    finite_ = (extent < 1e30f) & (magnitude(angle_) <= 360.f);
    for (unsigned lanes = lane_bits(~finite_); lanes; lanes &= lanes - 1) {
      const int lane = __builtin_ctz(lanes);
      angle_[lane] = fmodf(angle_[lane], 360);
      finite_[lane] = exact(lane).hull().finite() ? -1 : 0;
    }
    has_area_ = finite_ & (width_ > 0.f) & (height_ > 0.f);
    rough_ = rough_boxes(x_, y_, width_, height_, angle_);
  }

  bool finite(int lane) const { return finite_[lane]; }

  // An IoU that is below `min_iou` may be given as 0.
  ROIHEAD_INLINE Floats iou(const MatchBoxes&, const Object& object, Floats min_iou) {
    if (!object.has_area) return Floats{};
    const unsigned lanes = may_reach_iou(object.rough, rough_, has_area_, min_iou);
    return lanes ? exact_iou(object, lanes) : Floats{};
  }

 private:
  const RotatedBox& exact(int lane) {
    if (!exact_[lane]) exact_[lane] = Oriented{x_[lane], y_[lane], width_[lane], height_[lane], angle_[lane]}.exact();
    return *exact_[lane];
  }

  Floats exact_iou(const Object& object, unsigned lanes) {
    Floats result{};
    for (; lanes; lanes &= lanes - 1) {
      const int lane = __builtin_ctz(lanes);
      const Box hull = exact(lane).hull();
      if (shared_area(object.hull, hull.x1, hull.y1, hull.x2, hull.y2) > 0)
        result[lane] = object.exact.iou(exact(lane));
    }
    return result;
  }

  Floats x_{}, y_{}, width_{}, height_{}, angle_{};
  Ints finite_, has_area_;
  RoughBox<Floats> rough_;
  std::optional<RotatedBox> exact_[kWidth];
};

// For each lane, the first object that it overlaps most, and whether it ties any object's highest overlap.
struct BestObjects {
  Floats iou = splat(-1.f);
  Ints object{}, is_best{};
};

// `highest` is null without `keep_best`. A lane's IoU and object are right only if that IoU is at least `min_iou`.
template <class Lanes>
ROIHEAD_INLINE BestObjects find_best(const MatchBoxes& p, Lanes& boxes, const typename Lanes::Object* objects,
                                     int count, const Floats* highest, float min_iou) {
  BestObjects best;
  for (int g = 0; g < count; ++g) {
    // An IoU matters only if it beats the lane's best so far, or ties the object's highest.
    Floats needed = larger(splat(min_iou), best.iou);
    if (highest) needed = smaller(needed, highest[g]);
    const Floats iou = boxes.iou(p, objects[g], needed);
    best.object = iou > best.iou ? splat(g) : best.object;
    best.iou = larger(best.iou, iou);
    if (highest) best.is_best |= iou == highest[g];
  }
  return best;
}

template <class Lanes>
Status run(const MatchBoxes& p, Launch& launch) {
  using Object = typename Lanes::Object;
  const int64_t parts = ceil_div(p.rows(), kRowsPerTask), most = p.most_objects();
  Object* all_objects = launch.workspace.take<Object>(p.images() * most);
  // Each task's highest overlaps. Those of an image's first task then become the image's.
  Floats* all_highest = launch.workspace.take<Floats>(p.keep_best ? p.images() * parts * most : 0);
  if (launch.workspace.sizing() || parts == 0) return {};
  for (int64_t image = 0; image < p.images(); ++image) {
    for (int g = 0; g < p.objects(image); ++g) all_objects[image * most + g] = Lanes::object(p, image, g);
  }
  auto for_each_vector = [&](int64_t task, auto body) {
    const int64_t image = task / parts, first = task % parts * kRowsPerTask;
    for (int64_t row = first; row < std::min(first + kRowsPerTask, p.rows()); row += kWidth) {
      Lanes boxes(p, image, row);
      body(image, row, boxes, all_objects + image * most, p.objects(image));
    }
  };

  if (p.keep_best) {
    launch.threads.for_each(p.images() * parts, [&](int64_t task, int) {
      Floats* highest = all_highest + task * most;
      std::fill_n(highest, most, Floats{});
      for_each_vector(task, [&](int64_t, int64_t, Lanes& boxes, const Object* objects, int count) {
        for (int g = 0; g < count; ++g) {
          const Floats higher = larger(highest[g], boxes.iou(p, objects[g], highest[g]));
          if constexpr (Lanes::kSkipsPairs) {  // every lane can skip what is below any lane's highest
            if (any(higher > highest[g])) highest[g] = splat(greatest_lane(higher));
          } else {
            highest[g] = higher;
          }
        }
      });
    });
    for (int64_t slot = 0; slot < p.images() * most; ++slot) {
      Floats* highest = all_highest + slot / most * parts * most + slot % most;
      Floats lanes{};
      for (int64_t part = 0; part < parts; ++part) lanes = larger(lanes, highest[part * most]);
      *highest = splat(greatest_lane(lanes));
    }
  }

  // Below both thresholds a box is background, whatever its IoU and its object.
  const float min_iou = smaller(p.foreground_iou, p.background_iou);
  launch.threads.for_each(p.images() * parts, [&](int64_t task, int) {
    for_each_vector(task, [&](int64_t image, int64_t row, Lanes& boxes, const Object* objects, int count) {
      const Floats* highest = p.keep_best ? all_highest + image * parts * most : nullptr;
      BestObjects best = find_best(p, boxes, objects, count, highest, min_iou);
      // A box that is an object's best is foreground at any IoU, and so needs its own best object after all.
      if (Lanes::kSkipsPairs && any(best.is_best & (best.iou < min_iou)))
        best = find_best(p, boxes, objects, count, highest, 0);
      for (int lane = 0; lane < kWidth && row + lane < p.rows(); ++lane) {
        *p.match.at<int32_t>(image, row + lane) =
            p.verdict(boxes.finite(lane), best.iou[lane], best.object[lane], best.is_best[lane]);
      }
    });
  });
  return {};
}

}  // namespace

Status match_boxes(const MatchBoxes& p, Launch& launch) { return run<UprightLanes>(p, launch); }
Status match_oriented(const MatchBoxes& p, Launch& launch) { return run<OrientedLanes>(p, launch); }

}  // namespace roihead::ROIHEAD_ISA
