"""What the bodies in sampling.py share: the loop over regions, and bilinear sampling of one image [C, H, W].

A region is the numbers that describe one RoI: an upright box, a rotated box, or an affine matrix.
"""

from collections.abc import Callable

import numpy as np

from .graph import FLOAT, INT64, Graph, Value

# Takes a graph, an image [C, H, W] and one region, which is flat and finite. Returns [C, output height, output width].
PoolFunction = Callable[[Graph, Value, Value], Value]

_FAR_OFF_THE_MAP = -1e9


def pool_each_region(
    g: Graph,
    regions: Value,
    image_index: Value,
    features: Value,
    pool: PoolFunction,
    output_height: int,
    output_width: int,
    position_sensitive: bool = False,
) -> list[Value]:
    """Calls `pool` on each region in a loop. A region that is not finite gives zeros.

    With `position_sensitive`, as in R-FCN, bin b of output channel c is taken from the pooled channel c * bins + b.
    """
    regions = g.Flatten(regions, axis=1)
    num_regions = regions.size(0)
    finite = regions.is_finite().all(1).unsqueeze(1)
    regions = g.Where(finite, regions, 0.0)
    maps = features.to(FLOAT)

    def pool_one(step: Graph, index: Value) -> list[Value]:
        image = step.Gather(maps, step.Gather(image_index, index))
        return [pool(step, image, step.Gather(regions, index)).reshape(-1)]

    channels = features.size(1)
    bins = output_height * output_width
    [pooled] = g.loop(num_regions, pool_one, [FLOAT])
    pooled = g.Where(finite, pooled.reshape(num_regions, channels * bins), 0.0)
    if position_sensitive:
        channels //= bins
        diagonal = np.arange(bins) * (bins + 1)  # the entries [b, b] of a flattened [bins, bins] matrix
        pooled = pooled.reshape(num_regions, channels, bins * bins).take(diagonal, axis=2)
    return [g.CastLike(pooled.reshape(num_regions, channels, output_height, output_width), features)]


def interpolate_from(g: Graph, image: Value, y: Value, x: Value, top: Value, left: Value) -> Value:
    """Interpolates at (y, x), between the pixel (top, left) and its neighbours below and to the right."""
    height = image.size(1)
    width = image.size(2)
    pixels = g.Flatten(image, axis=1)
    bottom = g.Min(top + 1, height - 1)
    right = g.Min(left + 1, width - 1)

    def interpolate_row(row: Value) -> Value:
        left_value = pixels.take(row * width + left, axis=1)
        right_value = pixels.take(row * width + right, axis=1)
        return left_value + (right_value - left_value) * (x - left.to(FLOAT))

    upper = interpolate_row(top)
    lower = interpolate_row(bottom)
    return upper + (lower - upper) * (y - top.to(FLOAT))


def interpolate(g: Graph, image: Value, y: Value, x: Value) -> Value:
    """Interpolates as RoIAlign does: a sample beyond [-1, size] is zero, and the rest clamp to the edge."""
    height = image.size(1).to(FLOAT)
    width = image.size(2).to(FLOAT)
    inside = (y >= -1.0) & (y <= height) & (x >= -1.0) & (x <= width)
    y = g.Min(g.Max(y, 0.0), height - 1.0)
    x = g.Min(g.Max(x, 0.0), width - 1.0)
    return g.Where(inside, interpolate_from(g, image, y, x, y.to(INT64), x.to(INT64)), 0.0)


def sample_positions(
    g: Graph, start: Value, extent: Value, bins: int, sampling_ratio: int, bin_shape: tuple[int, ...] = (-1, 1)
) -> Value:
    """Returns the positions [bins, samples] of RoIAlign's samples along one axis.

    `bin_shape` is the shape that the bins' indices take, so that they broadcast with a `start` that differs by bin.
    A bin that would have no samples gets a single sample far off the map, whose value is zero.
    """
    bin_size = extent / float(bins)
    requested = g.constant([float(sampling_ratio)]) if sampling_ratio else g.Ceil(bin_size)
    samples = g.Max(requested, 1.0)
    bin_starts = start + bin_size * np.arange(bins, dtype=float).reshape(bin_shape)
    offsets = (g.arange(samples.to(INT64)).to(FLOAT) + 0.5) * bin_size / samples
    return g.Where(requested >= 1.0, bin_starts + offsets, _FAR_OFF_THE_MAP)
