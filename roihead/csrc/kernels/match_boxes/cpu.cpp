#include <algorithm>

#include "kernels/cpu/simd.h"
#include "kernels/match_boxes/match_boxes.h"

namespace roihead::ROIHEAD_ISA {
namespace {

constexpr int kWidth = kLanes<float>;
constexpr int64_t kRowsPerTask = 4096;

// A box in each lane. Those that are not finite or do not exist are NaN, and so overlap nothing.
struct UprightLanes {
  using Object = Box;

  Floats x1 = splat(NAN), y1{}, x2{}, y2{};

  static Box object(const MatchBoxes& p, int64_t image, int row) { return load_box(p.gt_boxes, image, row); }

  void load(const MatchBoxes& p, int64_t image, int64_t row, int lane) { set(lane, load_box(p.boxes, image, row)); }

  void set(int lane, const Box& box) {
    if (box.finite()) x1[lane] = box.x1, y1[lane] = box.y1, x2[lane] = box.x2, y2[lane] = box.y2;
  }

  Floats iou(const MatchBoxes& p, const Box& object) const { return p.iou(object, x1, y1, x2, y2); }
};

// The lanes hold the upright boxes around them. Only where those touch are the boxes themselves compared.
struct OrientedLanes : UprightLanes {
  struct Object {
    Box hull;
    RotatedBox box;
  };

  RotatedBox boxes[kWidth] = {};

  static Object object(const MatchBoxes& p, int64_t image, int row) {
    const RotatedBox box = Oriented::load(p.gt_boxes, image, row).exact();
    return {box.hull(), box};
  }

  void load(const MatchBoxes& p, int64_t image, int64_t row, int lane) {
    boxes[lane] = Oriented::load(p.boxes, image, row).exact();
    set(lane, boxes[lane].hull());
  }

  Floats iou(const MatchBoxes&, const Object& object) const {
    const Ints touch = (x1 == x1) & (shared_area(object.hull, x1, y1, x2, y2) > 0.f);
    Floats result = x1 * 0.f + 0.f;
    if (!any(touch) || !object.hull.finite()) return result;
    for (int lane = 0; lane < kWidth; ++lane) {
      if (touch[lane]) result[lane] = object.box.iou(boxes[lane]);
    }
    return result;
  }
};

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
      Lanes boxes;
      for (int lane = 0; lane < kWidth && row + lane < p.rows(); ++lane) boxes.load(p, image, row + lane, lane);
      body(image, row, boxes, all_objects + image * most, p.objects(image));
    }
  };

  if (p.keep_best) {
    launch.threads.for_each(p.images() * parts, [&](int64_t task, int) {
      Floats* highest = all_highest + task * most;
      std::fill_n(highest, most, Floats{});
      for_each_vector(task, [&](int64_t, int64_t, const Lanes& boxes, const Object* objects, int count) {
        for (int g = 0; g < count; ++g) highest[g] = larger(highest[g], boxes.iou(p, objects[g]));
      });
    });
    for (int64_t slot = 0; slot < p.images() * most; ++slot) {
      Floats* highest = all_highest + slot / most * parts * most + slot % most;
      Floats lanes{};
      for (int64_t part = 0; part < parts; ++part) lanes = larger(lanes, highest[part * most]);
      *highest = splat(greatest_lane(lanes));
    }
  }

  launch.threads.for_each(p.images() * parts, [&](int64_t task, int) {
    for_each_vector(task, [&](int64_t image, int64_t row, const Lanes& boxes, const Object* objects, int count) {
      Floats best = splat(-1.f);
      Ints object{}, is_best{};
      for (int g = 0; g < count; ++g) {
        const Floats iou = boxes.iou(p, objects[g]);
        object = iou > best ? splat(g) : object;
        best = larger(best, iou);
        if (p.keep_best) is_best |= iou == all_highest[image * parts * most + g];
      }
      for (int lane = 0; lane < kWidth && row + lane < p.rows(); ++lane) {
        *p.match.at<int32_t>(image, row + lane) =
            p.verdict(is_finite(boxes.x1[lane]), best[lane], object[lane], is_best[lane]);
      }
    });
  });
  return {};
}

}  // namespace

Status match_boxes(const MatchBoxes& p, Launch& launch) { return run<UprightLanes>(p, launch); }
Status match_oriented(const MatchBoxes& p, Launch& launch) { return run<OrientedLanes>(p, launch); }

}  // namespace roihead::ROIHEAD_ISA
