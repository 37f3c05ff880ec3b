"""The columns of a deformable convolution in standard ONNX, by gathering each sample's four pixels.

ONNX's GridSample is not used, since converting the positions to its range of -1..1 and back would add rounding error.
"""

import numpy as np

from .graph import FLOAT, INT64, Graph, Value


def deform_columns(
    g: Graph,
    offsets: Value,
    features: Value,
    *,
    kernel_height: int,
    kernel_width: int,
    stride_y: int,
    stride_x: int,
    padding_y: int,
    padding_x: int,
    dilation_y: int,
    dilation_x: int,
    modulated: int,
) -> list[Value]:
    batch_size = features.size(0)
    channels = features.size(1)
    out_height = offsets.size(2)
    out_width = offsets.size(3)
    taps = kernel_height * kernel_width
    # The channels of `offsets` are a (y, x) pair for each group and tap, then, if modulated, a mask value for each.
    numbers_per_tap = 3 if modulated else 2
    groups = offsets.size(1) // (taps * numbers_per_tap)
    mask_start = groups * (2 * taps)
    # Each group of each image is sampled as a separate map.
    num_maps = batch_size * groups
    num_samples = out_height * out_width * taps

    # The positions are [num_maps, taps, out_height, out_width] before they are flattened.
    pairs = g.Slice(offsets, [0], mask_start, [1]).reshape(num_maps, taps, 2, out_height, out_width)
    tap_y, tap_x = np.divmod(np.arange(taps)[:, None, None], kernel_width)
    grid_y = g.arange(out_height).unsqueeze(1) * stride_y + (tap_y * dilation_y - padding_y)
    grid_x = g.arange(out_width) * stride_x + (tap_x * dilation_x - padding_x)
    y = (grid_y.to(FLOAT) + pairs.take(0, axis=2)).reshape(num_maps, 1, num_samples)
    x = (grid_x.to(FLOAT) + pairs.take(1, axis=2)).reshape(num_maps, 1, num_samples)
    mask: Value | float = 1.0
    if modulated:
        mask = g.Slice(offsets, mask_start, offsets.size(1), [1]).reshape(num_maps, 1, num_samples)

    samples = _sample(g, features, y, x, mask, [num_maps, channels // groups, num_samples])
    return [g.CastLike(samples.reshape(batch_size, channels * taps, out_height, out_width), features)]


def _sample(g: Graph, features: Value, y: Value, x: Value, mask: Value | float, shape: list[Value]) -> Value:
    """Interpolates `features` at `y` and `x`, and multiplies by `mask`. The maps are zero beyond their edges.

    The result has `shape`, which is [maps, channels of each, samples]. The positions are [maps, 1, samples].
    """
    num_maps, channels_per_map, _ = shape
    height = features.size(2)
    width = features.size(3)
    inside = (y >= -1.0) & (y < height.to(FLOAT)) & (x >= -1.0) & (x < width.to(FLOAT))
    y = g.Where(inside, y, -1.0)
    x = g.Where(inside, x, -1.0)

    # With a border of zeros, all four pixels of a sample exist.
    padded_width = width + 2
    padded = g.Pad(features.to(FLOAT), [0, 0, 1, 1, 0, 0, 1, 1])  # before B, C, H and W, then after them
    pixels = padded.reshape(num_maps, channels_per_map, (height + 2) * padded_width)
    top = g.Floor(y)
    left = g.Floor(x)
    # This is an index into a flattened, padded map. The border moves each pixel by one row and one column.
    top_left = (top.to(INT64) + 1) * padded_width + left.to(INT64) + 1
    fraction_y = y - top
    fraction_x = x - left

    terms = []
    for row_start, row_weight in ((top_left, 1.0 - fraction_y), (top_left + padded_width, fraction_y)):
        for column, column_weight in ((0, 1.0 - fraction_x), (1, fraction_x)):
            values = g.GatherElements(pixels, g.full(shape, row_start + column), axis=2)
            terms.append(values * g.Where(inside, row_weight * column_weight * mask, 0.0))
    return g.Sum(*terms)
