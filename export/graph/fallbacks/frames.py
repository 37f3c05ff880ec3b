"""Resizing frames in standard ONNX. csrc/kernels/resize_frames has the geometry.

Pillow's and OpenCV's filters work on bytes in fixed point. They are followed here step by step, to give the same bytes.
"""

from .graph import DOUBLE, FLOAT, INT32, INT64, Graph, Value

# The values of the attributes `filter` and `rounding`.
_FILTER_BILINEAR = 0
_FILTER_PILLOW = 1
_ROUND_DOWN = 0
_ROUND_AS_DETECTRON2 = 2

# The axes of [B, C, H, W].
_HEIGHT_AXIS = 2
_WIDTH_AXIS = 3

# The fractional bits of each library's weights.
_PILLOW_BITS = 22
_OPENCV_BITS = 11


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
    batch_size = frames.size(0)
    frame_size = g.Shape(frames, start=1, end=3)
    channels = frames.size(3)
    if min_size:  # a min_size of 0 asks for a stretch to `height` and `width`
        image_size = _resized_size(g, frame_size, min_size, max_size, rounding)
        size_to_pad = _exact_resized_size(g, frame_size, min_size, max_size, rounding)
    else:
        image_size = g.constant([height, width])
        size_to_pad = image_size

    if bgr:
        frames = frames.take(channels - 1 - g.arange(channels), axis=3)
    planes = g.Transpose(frames, perm=[0, 3, 1, 2]) / white
    images = g.Resize(planes, None, None, g.vector(batch_size, channels, image_size), mode="linear")
    if filter != _FILTER_BILINEAR:
        resize_axis = _resize_as_pillow if filter == _FILTER_PILLOW else _resize_as_opencv
        pixels = g.Round(g.Clip(planes * 255.0, 0.0, 255.0)).to(INT32)
        pixels = resize_axis(g, pixels, _WIDTH_AXIS, image_size[..., 1:2])
        pixels = resize_axis(g, pixels, _HEIGHT_AXIS, image_size[..., 0:1])
        # A frame that keeps its size is not rounded to bytes.
        images = g.Where(g.Equal(image_size, frame_size).all(0), images, pixels.to(FLOAT) / 255.0)

    size_to_pad = g.Max(size_to_pad, [max(least_height, 1), max(least_width, 1)])
    padded_size = (size_to_pad + (size_multiple - 1)) // size_multiple * size_multiple
    # Pad takes the starts of the four axes and then their ends, of which only the last two grow.
    padding = g.Concat([0, 0, 0, 0, 0, 0], padded_size - image_size, axis=0)
    image_sizes = g.full([batch_size, 2], image_size.to(INT32))
    ratios = g.full([batch_size, 2], frame_size.to(FLOAT) / image_size.to(FLOAT))
    return [g.Pad(images, padding), image_sizes, ratios]


def _double(g: Graph, value: float) -> Value:
    """Returns a float64 constant. A float32 must hold `value` exactly."""
    return g.constant(float(value)).to(DOUBLE)


def _int32(g: Graph, value: int) -> Value:
    return g.constant(value).to(INT32)


def _shift_right(g: Graph, value: Value, bits: int) -> Value:
    return value // _int32(g, 1 << bits)


def _resized_size(g: Graph, frame_size: Value, min_size: int, max_size: int, rounding: int) -> Value:
    """Returns the resized height and width, worked out in float64 as `resized_size` in roihead/_resize.py does."""
    shorter = g.ReduceMin(frame_size)
    longer = g.ReduceMax(frame_size)
    min_side = _double(g, min_size)
    max_side = _double(g, max_size)
    scale = min_side / shorter.to(DOUBLE)
    if rounding == _ROUND_AS_DETECTRON2:
        scaled_longer = longer.to(DOUBLE) * scale
        shrink = g.Min(max_side / scaled_longer, _double(g, 1))
        size = g.Where(frame_size > shorter, scaled_longer, min_side) * shrink
    else:
        size = frame_size.to(DOUBLE) * g.Min(scale, max_side / longer.to(DOUBLE))
    rounding_offset = 0.0 if rounding == _ROUND_DOWN else 0.5
    return g.Max((size + _double(g, rounding_offset)).to(INT64), 1)


def _exact_resized_size(g: Graph, frame_size: Value, min_size: int, max_size: int, rounding: int) -> Value:
    """Returns the resized height and width, worked out exactly in integers.

    Rounding error can make `_resized_size` a pixel smaller than this size. The padded size is computed from this size.
    """
    rounding_halves = 0 if rounding == _ROUND_DOWN else 1

    def scale(numerator: int, denominator: Value) -> Value:
        """Returns floor(frame_size * numerator / denominator + rounding_halves / 2)."""
        return (frame_size * (2 * numerator) + denominator * rounding_halves) // (denominator * 2)

    return g.Min(scale(min_size, g.ReduceMin(frame_size)), scale(max_size, g.ReduceMax(frame_size)))


def _pixel_centres(g: Graph, size: Value) -> Value:
    """Returns the centres [size, 1] of the pixels along an axis, in float64."""
    return g.arange(size).to(DOUBLE).unsqueeze(1) + _double(g, 0.5)


def _weighted_taps(g: Graph, pixels: Value, axis: int, index: Value, weights: Value) -> Value:
    """Gathers `pixels` along `axis` and weights them. That axis becomes [size, taps], as `index` and `weights` are."""
    taps = pixels.take(g.Min(g.Max(index, 0), pixels.size(axis) - 1), axis)
    if axis == _HEIGHT_AXIS:
        weights = weights.unsqueeze(2)
    return taps * weights.to(INT32)


def _resize_as_pillow(g: Graph, pixels: Value, axis: int, size: Value) -> Value:
    """Resizes one axis with a triangle filter, which widens where the image shrinks."""
    zero = _double(g, 0)
    half = _double(g, 0.5)
    one = _double(g, 1)
    source_size = pixels.size(axis)
    step = source_size.to(DOUBLE) / size.to(DOUBLE)
    radius = g.Max(step, one)
    centres = _pixel_centres(g, size) * step

    # A tap is an old pixel that a new pixel mixes in. There are ceil(2 * radius) taps, computed here in integers.
    num_taps = g.Max((source_size * 2 + size - 1) // size, 2)
    index = g.Max(centres - radius + half, zero).to(INT64) + g.arange(num_taps)
    weights = g.Max(one - g.Abs((index.to(DOUBLE) - centres + half) * (one / radius)), zero)
    weights = g.Where(index < source_size, weights, zero)
    # The weights are normalised and put into fixed point. The half makes the later cast to int32 round to nearest.
    weights = weights / g.ReduceSum(weights, [1]) * _double(g, 1 << _PILLOW_BITS) + half

    total = g.ReduceSum(_weighted_taps(g, pixels, axis, index, weights), [axis + 1], keepdims=0)
    rounded = _shift_right(g, total + _int32(g, 1 << (_PILLOW_BITS - 1)), _PILLOW_BITS)
    return g.Min(rounded, _int32(g, 255))


def _resize_as_opencv(g: Graph, pixels: Value, axis: int, size: Value) -> Value:
    """Resizes one axis by mixing two old pixels for each new pixel.

    Call it for the width first, and then for the height: only the pass over the height scales the result back to bytes.
    """
    source_size = pixels.size(axis)
    step = _double(g, 1) / (size.to(DOUBLE) / source_size.to(DOUBLE))
    position = (_pixel_centres(g, size) * step - _double(g, 0.5)).to(FLOAT)
    if axis == _WIDTH_AXIS:
        position = g.Min(g.Max(position, 0.0), (source_size - 1).to(FLOAT))
    first_tap = g.Floor(position)
    fraction = position - first_tap
    weights = g.Round(g.Concat(1.0 - fraction, fraction, axis=1) * float(1 << _OPENCV_BITS))
    terms = _weighted_taps(g, pixels, axis, g.Add(first_tap.to(INT64), [0, 1]), weights)

    # The two passes add 22 fractional bits. OpenCV drops 4 after the first, 16 from each term of the second, and
    # rounds the last 2 away.
    if axis == _WIDTH_AXIS:
        return _shift_right(g, g.ReduceSum(terms, [axis + 1], keepdims=0), 4)
    total = g.ReduceSum(_shift_right(g, terms, 16), [axis + 1], keepdims=0)
    return _shift_right(g, total + _int32(g, 2), 2)
