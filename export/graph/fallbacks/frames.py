"""Resizing frames in standard ONNX. csrc/kernels/resize_frames has the geometry."""

import onnx

from .graph import FLOAT, INT32, INT64, Graph, Value

_DOUBLE = onnx.TensorProto.DOUBLE
_PILLOW, _DETECTRON2 = 1, 2


def resize_frames(
    g: Graph,
    frames: Value,
    *,
    min_size: int,
    max_size: int,
    rounding: int,
    height: int,
    width: int,
    size_multiple: int,
    least_height: int,
    least_width: int,
    filter: int,
    bgr: int,
    white: float,
) -> list[Value]:
    sides, channels = g.Shape(frames, start=1, end=3), frames.size(3)
    size, exact = _sizes(g, sides, min_size, max_size, rounding) if min_size else [g.constant([height, width])] * 2
    planes = g.Transpose(frames.take(channels - 1 - g.arange(channels), 3) if bgr else frames, perm=[0, 3, 1, 2])
    planes = planes / white
    resized = g.Resize(planes, None, None, g.vector(frames.size(0), channels, size), mode="linear")
    if filter:
        pixels = g.Round(g.Clip(planes * 255.0, 0.0, 255.0)).to(INT32)
        for axis in (3, 2):
            along = _pillow if filter == _PILLOW else _opencv
            pixels = along(g, pixels, axis, size.narrow(axis - 2, axis - 1))
        resized = g.Where(g.Equal(size, sides).all(0), resized, pixels.to(FLOAT) / 255.0)
    padded = (g.Max(exact, [max(least_height, 1), max(least_width, 1)]) + (size_multiple - 1)) // size_multiple
    padding = g.Concat([0] * 6, padded * size_multiple - size, axis=0)
    each = (g.full([frames.size(0), 2], pair) for pair in (size.to(INT32), sides.to(FLOAT) / size.to(FLOAT)))
    return [g.Pad(resized, padding), *each]


def _double(g: Graph, value: float) -> Value:
    """Of a number that a float holds exactly."""
    return g.constant(float(value)).to(_DOUBLE)


def _sizes(g: Graph, sides: Value, min_size: int, max_size: int, rounding: int) -> list[Value]:
    """The resized size as doubles give it, and in exact arithmetic."""
    shorter, longer, half = g.ReduceMin(sides), g.ReduceMax(sides), min(rounding, 1)
    exact = g.Min(*((sides * (2 * to) + of * half) // (of * 2) for to, of in ((min_size, shorter), (max_size, longer))))
    least, most = _double(g, min_size), _double(g, max_size)
    scale = least / shorter.to(_DOUBLE)
    if rounding == _DETECTRON2:
        stretched = longer.to(_DOUBLE) * scale
        scaled = g.Where(sides > shorter, stretched, least) * g.Min(most / stretched, _double(g, 1))
    else:
        scaled = sides.to(_DOUBLE) * g.Min(scale, most / longer.to(_DOUBLE))
    return [g.Max((scaled + _double(g, half / 2)).to(INT64), 1), exact]


def _terms(g: Graph, pixels: Value, axis: int, index: Value, weights: Value) -> Value:
    """`pixels` with `axis` replaced by [size, taps], as `index` and `weights` are."""
    taken = pixels.take(g.Min(g.Max(index, 0), pixels.size(axis) - 1), axis)
    return taken * (weights.unsqueeze(2) if axis == 2 else weights).to(INT32)


def _shift(value: Value, bits: int) -> Value:
    return value // value.graph.constant(1 << bits).to(INT32)


def _centres(g: Graph, size: Value) -> Value:
    return g.arange(size).to(_DOUBLE).unsqueeze(1) + _double(g, 0.5)


def _pillow(g: Graph, pixels: Value, axis: int, size: Value) -> Value:
    source, zero, half, one = pixels.size(axis), _double(g, 0), _double(g, 0.5), _double(g, 1)
    step = source.to(_DOUBLE) / size.to(_DOUBLE)
    reach, centres = g.Max(step, one), _centres(g, size) * step
    index = g.Max(centres - reach + half, zero).to(INT64) + g.arange(g.Max((source * 2 + size - 1) // size, 2))
    heights = g.Max(one - g.Abs((index.to(_DOUBLE) - centres + half) * (one / reach)), zero)
    heights = g.Where(index < source, heights, zero)
    weights = heights / g.ReduceSum(heights, [1]) * _double(g, 1 << 22) + half
    total = g.ReduceSum(_terms(g, pixels, axis, index, weights), [axis + 1], keepdims=0)
    return g.Min(_shift(total + g.constant(1 << 21).to(INT32), 22), g.constant(255).to(INT32))


def _opencv(g: Graph, pixels: Value, axis: int, size: Value) -> Value:
    source = pixels.size(axis)
    at = (_centres(g, size) * (_double(g, 1) / (size.to(_DOUBLE) / source.to(_DOUBLE))) - _double(g, 0.5)).to(FLOAT)
    at = g.Min(g.Max(at, 0.0), (source - 1).to(FLOAT)) if axis == 3 else at
    low = g.Floor(at)
    weights = g.Round(g.Concat(g.Sub(1.0, at - low), at - low, axis=1) * 2048.0)
    terms = _terms(g, pixels, axis, low.to(INT64) + [0, 1], weights)  # noqa: RUF005, since it is a sum
    if axis == 3:
        return _shift(g.ReduceSum(terms, [4], keepdims=0), 4)
    return _shift(g.ReduceSum(_shift(terms, 16), [3], keepdims=0) + g.constant(2).to(INT32), 2)
