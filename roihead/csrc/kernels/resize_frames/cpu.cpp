// A task makes a band of rows. Each row of the frame is resized across once, into a small ring of lines that stays in
// the cache, and the image's rows are sums of those lines.
#include <algorithm>

#include "kernels/cpu/per_worker.h"
#include "kernels/cpu/simd.h"
#include "kernels/resize_frames/resize_frames.h"

namespace roihead::ROIHEAD_ISA {
namespace {

constexpr int kRowsPerTask = 64;
constexpr int kRing = 8;
constexpr int kWide = kLanes<float>;
constexpr int kWidestPixel = 8;  // in elements, of a row that is staged as it lies

struct Scratch {
  float* staged;  // a row of the frame, as bytes or floats
  void* lines;    // [kRing + 1, C, line]. The last holds sums of more taps than the ring has lines
};

// A staged row.
template <class T>
struct Row {
  const T* data;
  int pixel_step;
  int64_t channel_step;
  bool reversed;  // whether its channels are
};

template <class To, class From>
void convert(const ResizeFrames p, const From* __restrict from, int64_t stride, int64_t count, To* __restrict to) {
  const auto each = [&](auto function) {
    if (stride == 1) {
      for (int64_t i = 0; i < count; ++i) to[i] = function(from[i]);
    } else {
      for (int64_t i = 0; i < count; ++i) to[i] = function(from[i * stride]);
    }
  };
  if constexpr (std::is_same_v<To, uint8_t> && std::is_same_v<From, uint8_t>) {
    if (p.has_bytes()) return each([](uint8_t value) { return value; });
  }
  each([&](From value) -> To {
    if constexpr (std::is_same_v<To, float>)
      return static_cast<float>(value);
    else
      return p.to_byte(static_cast<float>(value));
  });
}

// Copies interleaved channels as they lie, with any gap such as an alpha channel, and others plane by plane.
template <class To, class From>
Row<To> stage_as(const ResizeFrames& p, int64_t image, int y, To* to) {
  const int64_t width = p.xs.source, channels = p.channels(), step = p.frames.stride[2], apart = p.frames.stride[3];
  if ((apart == 1 || apart == -1) && step >= channels && step <= kWidestPixel) {
    convert(p, p.frames.at<From>(image, y, 0, apart < 0 ? channels - 1 : 0), 1, (width - 1) * step + channels, to);
    return {to, static_cast<int>(step), 1, apart < 0};
  }
  for (int64_t c = 0; c < channels; ++c) convert(p, p.frames.at<From>(image, y, 0, c), step, width, to + c * width);
  return {to, 1, width, false};
}

template <class To>
Row<To> stage(const ResizeFrames& p, int64_t image, int y, To* to) {
  if (p.frames.dtype == DType::kUInt8) return stage_as<To, uint8_t>(p, image, y, to);
  if (p.frames.dtype == DType::kUInt16) return stage_as<To, uint16_t>(p, image, y, to);
  return with_float_type(p.frames.dtype, [&](auto from) { return stage_as<To, decltype(from)>(p, image, y, to); });
}

// Resizes `Count` channels across. One gather of four bytes fetches three that are interleaved.
template <Filter F, int Count, class T, class Value>
void resize_channels(const ResizeAxis xs, const T* from, int step, Value* to, int64_t apart) {
  for (int x = 0; x < xs.size; x += kWide) {
    const Ints first = load(xs.first + x);
    Vector<Value> sums[Count] = {};
    const int start = xs.first[x];
    const int64_t reach = int64_t{xs.first[x + kWide - 1] - start + xs.taps - 1} * step * int{sizeof(T)} + 4;
    for (int tap = 0; tap < xs.taps; ++tap) {
      const Ints index = (smaller(first + tap, splat(xs.source - 1)) - start) * step;
      const Ints words =
          reach <= 2 * kVectorBytes ? gather_near(from + start * step, index) : gather(from + start * step, index);
      const Vector<Value> weight = load(xs.weight<Value>(tap, x));
      ROIHEAD_UNROLL
      for (int c = 0; c < Count; ++c) {
        Vector<Value> values;
        if constexpr (std::is_same_v<T, float>)
          values = Floats(words);
        else
          values = __builtin_convertvector(words >> 8 * c & 255, Vector<Value>);
        sums[c] += values * weight;
      }
    }
    ROIHEAD_UNROLL
    for (int c = 0; c < Count; ++c) store(to + c * apart + x, Arithmetic<F>::finish_across(sums[c]));
  }
}

template <Filter F, class T, class Value>
void resize_across(const ResizeFrames& p, Row<T> row, Value* lines, int64_t line) {
  const bool reversed = row.reversed != p.bgr;
  for (int c = 0; c < p.channels();) {
    const T* from = row.data + c * row.channel_step;
    Value* to = lines + (reversed ? p.channels() - 1 - c : c) * line;
    if (std::is_same_v<T, uint8_t> && row.channel_step == 1 && c + 3 <= p.channels()) {
      resize_channels<F, 3>(p.xs, from, row.pixel_step, to, reversed ? -line : line);
      c += 3;
    } else {
      resize_channels<F, 1>(p.xs, from, row.pixel_step, to, 0);
      c += 1;
    }
  }
}

// Adds `count` weighted lines to `earlier`, if any. The last of a row's calls has `row`, and the others `partial`.
template <Filter F, class Value>
void resize_down(const Value* const* lines, const Value* weights, int count, int64_t offset, const Value* earlier,
                 Value* partial, float* row, int size, float divisor) {
  for (int x = 0; x < size; x += kWide) {
    Vector<Value> sum = earlier ? load(earlier + x) : Vector<Value>{};
    for (int i = 0; i < count; ++i) sum += Arithmetic<F>::term_down(load(lines[i] + offset + x), weights[i]);
    const Floats result = __builtin_convertvector(Arithmetic<F>::finish_down(sum), Floats) / divisor;
    if (partial)
      store(partial + x, sum);
    else if (x + kWide <= size)
      store(row + x, result);
    else
      for (int lane = 0; x + lane < size; ++lane) row[x + lane] = result[lane];
  }
}

template <Filter F, class T>
void resize_band(const ResizeFrames& p, int64_t image, int begin, int end, Scratch scratch) {
  using Value = typename Arithmetic<F>::Value;
  const int64_t line = round_up(p.xs.size, kWide), slot = line * p.channels();
  Value* ring = static_cast<Value*>(scratch.lines);
  int held[kRing];
  std::fill_n(held, kRing, -1);
  for (int y = begin; y < end; ++y) {
    for (int done = 0; y < p.ys.size && done < p.ys.taps; done += kRing) {
      const int count = smaller(kRing, p.ys.taps - done);
      const Value* lines[kRing];
      Value weights[kRing];
      for (int i = 0; i < count; ++i) {
        const int source = p.ys.index(y, done + i);
        Value* own = ring + source % kRing * slot;
        if (std::exchange(held[source % kRing], source) != source) {
          resize_across<F>(p, stage(p, image, source, reinterpret_cast<T*>(scratch.staged)), own, line);
        }
        lines[i] = own;
        weights[i] = *p.ys.weight<Value>(done + i, y);
      }
      for (int c = 0; c < p.channels(); ++c) {
        Value* sums = ring + kRing * slot + c * line;
        resize_down<F>(lines, weights, count, c * line, done ? sums : nullptr,
                       done + count < p.ys.taps ? sums : nullptr, p.images.at<float>(image, c, y), p.xs.size,
                       p.divisor());
      }
    }
    for (int c = 0; c < p.channels(); ++c) {
      float* row = p.images.at<float>(image, c, y);
      std::fill(row + (y < p.ys.size ? p.xs.size : 0), row + p.images.size[3], 0.f);
    }
  }
}

}  // namespace

Status resize_frames(const ResizeFrames& given, Launch& launch) {
  ResizeFrames p = given;
  p.ys.take(launch.workspace, p.ys.size);
  p.xs.take(launch.workspace, p.xs.size);
  const PerWorker scratch(launch, [&](Workspace& own) {
    return Scratch{own.take<float>(int64_t{p.xs.source} * larger(p.channels(), kWidestPixel) + 2 * kWide),
                   own.take<float>((kRing + 1) * round_up(p.xs.size, kWide) * p.channels())};
  });
  if (launch.workspace.sizing()) return {};
  for (int64_t image = 0; image < p.frames.size[0]; ++image) p.write_size(image);
  if (p.images.elements() == 0) return {};
  for (int y = 0; y < p.ys.size; ++y) p.ys.plan(p.filter, y, false);
  for (int x = 0; x < p.xs.size; ++x) p.xs.plan(p.filter, x, true);
  std::fill_n(p.xs.first + p.xs.size, ResizeAxis::kSlack, p.xs.first[p.xs.size - 1]);
  memset(p.xs.weight<int32_t>(p.xs.taps, 0), 0, ResizeAxis::kSlack * sizeof(int32_t));

  auto band = with_filter(p.filter, [](auto filter) { return resize_band<decltype(filter)::value, uint8_t>; });
  if (p.filter == Filter::kBilinear && !p.has_bytes()) band = resize_band<Filter::kBilinear, float>;
  const int64_t height = p.images.size[2], bands = ceil_div(height, kRowsPerTask);
  launch.threads.for_each(p.frames.size[0] * bands, scratch.workers(), [&](int64_t task, int worker) {
    const int64_t begin = task % bands * kRowsPerTask;
    band(p, task / bands, static_cast<int>(begin), static_cast<int>(smaller(begin + kRowsPerTask, height)),
         scratch[worker]);
  });
  return {};
}

}  // namespace roihead::ROIHEAD_ISA
