// Finds the detections of neighbouring tiles that are one object. export/runtime/tiles.py does the rest.
#include <algorithm>
#include <new>
#include <numeric>
#include <vector>

#include "c_api/roihead.h"

namespace {

struct Point {
  double x, y;
};

using Polygon = std::vector<Point>;  // convex, and clockwise on the image

double area_of(const Polygon& shape) {
  double twice = 0;
  for (size_t i = 2; i < shape.size(); ++i) {
    const Point &a = shape[0], &b = shape[i - 1], &c = shape[i];
    twice += (b.x - a.x) * (c.y - a.y) - (b.y - a.y) * (c.x - a.x);
  }
  return twice / 2;
}

Polygon clipped(Polygon shape, const Polygon& by) {
  for (size_t edge = 0; edge < by.size(); ++edge) {
    const Point &a = by[edge], &b = by[(edge + 1) % by.size()];
    const auto depth = [&](const Point& p) { return (b.x - a.x) * (p.y - a.y) - (b.y - a.y) * (p.x - a.x); };
    Polygon kept;
    for (size_t i = 0; i < shape.size(); ++i) {
      const Point &from = shape[i], &to = shape[(i + 1) % shape.size()];
      const double here = depth(from), there = depth(to);
      if (here >= 0) kept.push_back(from);
      if (here * there < 0) {
        const double share = here / (here - there);
        kept.push_back({from.x + share * (to.x - from.x), from.y + share * (to.y - from.y)});
      }
    }
    shape.swap(kept);
  }
  return shape;
}

struct Rect {
  double x1, y1, x2, y2;

  Polygon outline() const { return {{x1, y1}, {x2, y1}, {x2, y2}, {x1, y2}}; }
  double area() const { return x2 > x1 && y2 > y1 ? (x2 - x1) * (y2 - y1) : 0; }
  Rect grown(double by) const { return {x1 - by, y1 - by, x2 + by, y2 + by}; }
  Rect operator&(const Rect& other) const {
    return {std::max(x1, other.x1), std::max(y1, other.y1), std::min(x2, other.x2), std::min(y2, other.y2)};
  }
};

// A detection, as far as two tiles both see it.
struct Seen {
  int64_t index;
  Rect part;
  Polygon shape;  // within `part`, of an oriented box
  double area;
  bool is_cut;  // by the edge of its tile that lies within the other
};

struct Link {
  double strength;
  int64_t first, second;
};

Rect tile_at(const RoiheadTiles& p, int64_t tile) {
  const double x = p.lefts[tile % p.columns], y = p.tops[tile / p.columns];
  return {x, y, x + p.side, y + p.side};
}

std::vector<Seen> seen_by_both(const RoiheadTiles& p, int64_t tile, int64_t other) {
  const Rect own = tile_at(p, tile), theirs = tile_at(p, other), shared = own.grown(1) & theirs.grown(1);
  const Rect inner = own.grown(-std::max(2.0, p.side / 100));
  std::vector<Seen> seen;
  for (int64_t i = p.starts[tile]; i < p.starts[tile + 1]; ++i) {
    const float* box = p.boxes + 4 * i;
    const Rect part = Rect{box[0], box[1], box[2], box[3]}.grown(1) & shared;
    const bool is_cut = (theirs.x1 < own.x1 && box[0] < inner.x1) || (theirs.x1 > own.x1 && box[2] > inner.x2) ||
                        (theirs.y1 < own.y1 && box[1] < inner.y1) || (theirs.y1 > own.y1 && box[3] > inner.y2);
    if (!(part.area() > 0)) continue;
    Polygon shape;
    if (p.corners) {
      for (const float* at = p.corners + 8 * i; shape.size() < 4; at += 2) shape.push_back({at[0], at[1]});
      shape = clipped(shape, shared.outline());
    }
    const double area = p.corners ? area_of(shape) : part.area();
    if (area > 0) seen.push_back({i, part, shape, area, is_cut});
  }
  return seen;
}

// Two views of one object agree where both tiles see. A cut one may also lie within the other, as a tip does.
void add_links(const RoiheadTiles& p, int64_t tile, int64_t other, std::vector<Link>& links) {
  const std::vector<Seen> theirs = seen_by_both(p, other, tile);
  for (const Seen& a : seen_by_both(p, tile, other)) {
    for (const Seen& b : theirs) {
      double shared = (a.part & b.part).area();
      if (shared == 0 || p.labels[a.index] != p.labels[b.index]) continue;
      if (p.corners) shared = area_of(clipped(a.shape, b.shape));
      const double iou = shared / (a.area + b.area - shared);
      const bool lies_within = (a.is_cut && shared > 0.7 * a.area) || (b.is_cut && shared > 0.7 * b.area);
      const double strength = iou * std::min(p.scores[a.index], p.scores[b.index]);
      if ((iou > 0.5 || lies_within) && strength == strength) links.push_back({strength, a.index, b.index});
    }
  }
}

std::vector<Link> find_links(const RoiheadTiles& p) {
  std::vector<Link> links;
  for (int64_t tile = 0; tile < p.rows * p.columns; ++tile) {
    const int64_t row = tile / p.columns, column = tile % p.columns;
    int64_t first = column;
    while (first > 0 && p.lefts[first - 1] + p.side >= p.lefts[column]) --first;
    for (int64_t y = row; y < p.rows && p.tops[y] <= p.tops[row] + p.side; ++y) {
      for (int64_t x = y == row ? column + 1 : first; x < p.columns && p.lefts[x] <= p.lefts[column] + p.side; ++x) {
        add_links(p, tile, y * p.columns + x, links);
      }
    }
  }
  std::stable_sort(links.begin(), links.end(), [](const Link& a, const Link& b) { return a.strength > b.strength; });
  return links;
}

// The strongest links come first, and a group takes one detection from each tile. So touching objects stay apart.
void group(const RoiheadTiles& p, int64_t* groups) {
  const int64_t tiles = p.rows * p.columns, count = p.starts[tiles];
  std::iota(groups, groups + count, 0);
  std::vector<int64_t> next(groups, groups + count), tile_of(count), marked(tiles, -1);  // a group is a ring in `next`
  for (int64_t tile = 0; tile < tiles; ++tile) {
    std::fill(tile_of.begin() + p.starts[tile], tile_of.begin() + p.starts[tile + 1], tile);
  }
  const auto each = [&](int64_t start, auto visit) {
    for (int64_t i = next[start]; visit(i), i != start;) i = next[i];
  };
  int64_t turn = 0;
  for (const Link& link : find_links(p)) {
    bool clash = false;
    each(link.first, [&](int64_t i) { marked[tile_of[i]] = turn; });
    each(link.second, [&](int64_t i) { clash |= marked[tile_of[i]] == turn; });
    ++turn;
    if (clash) continue;
    each(link.second, [&](int64_t i) { groups[i] = groups[link.first]; });
    std::swap(next[link.first], next[link.second]);
  }
}

}  // namespace

const char* roihead_group_tiles(const RoiheadTiles* tiles, int64_t* groups) {
  try {
    group(*tiles, groups);
  } catch (const std::bad_alloc&) {
    return "there is not enough memory to merge the tiles";
  }
  return nullptr;
}
