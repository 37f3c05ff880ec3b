"""The ops that pool from one map, in standard ONNX: a loop over the regions, which gathers each one's samples.

Standard RoiAlign cannot serve for the maximum, since it takes that before it interpolates.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .graph import FLOAT, INT64, Graph, Value

Pool = Callable[[Graph, Value, Value], Value]


def _each_region(
    g: Graph,
    regions: Value,
    image_index: Value,
    features: Value,
    pool: Pool,
    height: int,
    width: int,
    own_channels: bool = False,
) -> list[Value]:
    """pool(graph, image [C, H, W], region) gives [C, height, width]. The region is flat, and finite."""
    regions = g.Flatten(regions, axis=1)
    finite = regions.is_finite().all()
    regions, maps, count = g.Where(finite.unsqueeze(1), regions, 0.0), features.to(FLOAT), regions.size(0)

    def body(step: Graph, row: Value) -> list[Value]:
        image = step.Gather(maps, step.Gather(image_index, row))
        return [pool(step, image, step.Gather(regions, row)).reshape(-1)]

    channels, bins = features.size(1), height * width
    pooled = g.Where(finite.unsqueeze(1), g.loop(count, body, [FLOAT])[0].reshape(count, channels * bins), 0.0)
    if own_channels:
        channels //= bins
        pooled = pooled.reshape(count, channels, bins * bins).take(np.arange(bins) * (bins + 1), axis=2)
    return [g.CastLike(pooled.reshape(count, channels, height, width), features)]


def _blend(image: Value, y: Value, x: Value, top: Value, left: Value) -> Value:
    """Bilinear interpolation from the pixel (top, left) and those after it, up to the edge."""
    g, (height, width) = image.graph, (image.size(1), image.size(2))
    pixels = g.Flatten(image, axis=1)

    def along(row: Value) -> Value:
        a, b = (pixels.take(row * width + column, axis=1) for column in (left, g.Min(left + 1, width - 1)))
        return a + (b - a) * (x - left.to(FLOAT))

    upper, lower = along(top), along(g.Min(top + 1, height - 1))
    return upper + (lower - upper) * (y - top.to(FLOAT))


def _interpolate(image: Value, y: Value, x: Value) -> Value:
    """Samples beyond [-1, size] are zero, and the rest clamp to the edge."""
    g, (height, width) = image.graph, (image.size(1).to(FLOAT), image.size(2).to(FLOAT))
    inside = (y >= -1.0) & (y <= height) & (x >= -1.0) & (x <= width)
    y, x = g.Min(g.Max(y, 0.0), height - 1.0), g.Min(g.Max(x, 0.0), width - 1.0)
    return g.Where(inside, _blend(image, y, x, y.to(INT64), x.to(INT64)), 0.0)


def _positions(start: Value, extent: Value, bins: int, sampling_ratio: int, shape: Any = (-1, 1)) -> Value:
    """[bins, samples], or with the bins laid out in `shape`. A bin with no samples gets one that is far off the map."""
    g, bin_size = start.graph, extent / float(bins)
    wanted = g.constant([float(sampling_ratio)]) if sampling_ratio else g.Ceil(bin_size)
    samples = g.Max(wanted, 1.0)
    offsets = (g.arange(samples.to(INT64)).to(FLOAT) + 0.5) * bin_size / samples
    return g.Where(wanted >= 1.0, start + bin_size * np.arange(float(bins)).reshape(shape) + offsets, -1e9)


def _grid(image: Value, box: Value, height: int, width: int, scale: float, sampling_ratio: int, aligned: int) -> Value:
    """[C, height, samples, width, samples]."""
    corners = box * scale - 0.5 * aligned
    start, extent = corners.narrow(0, 2), corners.narrow(2, 4) - corners.narrow(0, 2)
    extent = extent if aligned else box.graph.Max(extent, 1.0)
    y = _positions(start.narrow(1, 2), extent.narrow(1, 2), height, sampling_ratio)
    x = _positions(start.narrow(0, 1), extent.narrow(0, 1), width, sampling_ratio)
    return _interpolate(image, y.unsqueeze(2, 3), x.unsqueeze(0, 1))


def roi_align_max(
    g: Graph,
    regions: Value,
    image_index: Value,
    features: Value,
    *,
    output_height: int,
    output_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    aligned: int,
) -> list[Value]:
    def pool(step: Graph, image: Value, box: Value) -> Value:
        return step.ReduceMax(
            _grid(image, box, output_height, output_width, spatial_scale, sampling_ratio, aligned), [2, 4]
        )

    return _each_region(g, regions, image_index, features, pool, output_height, output_width)


def ps_roi_align(
    g: Graph,
    regions: Value,
    image_index: Value,
    features: Value,
    *,
    output_height: int,
    output_width: int,
    spatial_scale: float,
    sampling_ratio: int,
) -> list[Value]:
    def pool(step: Graph, image: Value, box: Value) -> Value:
        return step.ReduceMean(_grid(image, box, output_height, output_width, spatial_scale, sampling_ratio, 1), [2, 4])

    return _each_region(g, regions, image_index, features, pool, output_height, output_width, own_channels=True)


def _memberships(image: Value, box: Value, height: int, width: int, scale: float, extra: float) -> list[Value]:
    """[height, H] and [width, W] bool: which pixels each bin holds."""
    g = box.graph
    corners = g.Sign(box) * g.Floor(g.Abs(box * scale) + 0.5)
    members = []
    for axis, bins in ((1, height), (2, width)):
        start, size = corners.narrow(2 - axis, 3 - axis), image.size(axis)
        bin_size = g.Max(corners.narrow(4 - axis, 5 - axis) - start + extra, 1.0) / float(bins)
        edges, pixel = bin_size * np.arange(bins + 1.0)[:, None], g.arange(size).to(FLOAT)
        past = g.Min(g.Ceil(edges.narrow(1, bins + 1, 0)) + start, size.to(FLOAT) + (extra - 1))
        members.append((pixel >= g.Floor(edges.narrow(0, bins, 0)) + start) & (pixel < past))
    return members


def roi_pool(
    g: Graph,
    regions: Value,
    image_index: Value,
    features: Value,
    *,
    output_height: int,
    output_width: int,
    spatial_scale: float,
) -> list[Value]:
    def pool(step: Graph, image: Value, box: Value) -> Value:
        rows, columns = _memberships(image, box, output_height, output_width, spatial_scale, 1.0)
        by_row = step.ReduceMax(step.Where(rows.unsqueeze(2), image.unsqueeze(1), -np.inf), [2])
        best = step.ReduceMax(step.Where(columns, by_row, -np.inf), [3], keepdims=0)
        return step.Where(best > -np.inf, best, 0.0)

    return _each_region(g, regions, image_index, features, pool, output_height, output_width)


def ps_roi_pool(
    g: Graph,
    regions: Value,
    image_index: Value,
    features: Value,
    *,
    output_height: int,
    output_width: int,
    spatial_scale: float,
) -> list[Value]:
    def pool(step: Graph, image: Value, box: Value) -> Value:
        members = (
            member.to(FLOAT) for member in _memberships(image, box, output_height, output_width, spatial_scale, 0.0)
        )
        rows, columns = (member / step.Max(step.ReduceSum(member, [1]), 1.0) for member in members)
        return step.MatMul(rows, step.MatMul(image, step.Transpose(columns)))

    return _each_region(g, regions, image_index, features, pool, output_height, output_width, own_channels=True)


def legacy_roi_align(
    g: Graph,
    regions: Value,
    image_index: Value,
    features: Value,
    *,
    output_height: int,
    output_width: int,
    spatial_scale: float,
    takes_max: int,
) -> list[Value]:
    def pool(step: Graph, image: Value, box: Value) -> Value:
        def along(axis: int, bins: int, shape: Any) -> tuple[Value, Value, Value]:
            start, end, size = (
                box.narrow(2 - axis, 3 - axis) * spatial_scale,
                box.narrow(4 - axis, 5 - axis) * spatial_scale,
                image.size(axis).to(FLOAT),
            )
            at = step.Max(end - start + 1.0, 0.0) / float(bins) * np.arange(bins + 1.0).reshape(shape) + start
            return at, step.Max(step.Min(at, size - 2.0), 0.0).to(INT64), (at >= 0.0) & (at < size)

        (y, top, y_inside), (x, left, x_inside) = along(1, output_height, (-1, 1)), along(2, output_width, (1, -1))
        points = step.Where(y_inside & x_inside, _blend(image, y, x, top, left), 0.0).unsqueeze(0)
        return step.node("MaxPool" if takes_max else "AveragePool", points, kernel_shape=[2, 2])[0]

    return _each_region(g, regions, image_index, features, pool, output_height, output_width)


def roi_align_rotated(
    g: Graph,
    regions: Value,
    image_index: Value,
    features: Value,
    *,
    output_height: int,
    output_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    aligned: int,
    degrees: int,
    clockwise: int,
) -> list[Value]:
    def pool(step: Graph, image: Value, box: Value) -> Value:
        centre, size = box.narrow(0, 2) * spatial_scale - 0.5 * aligned, box.narrow(2, 4) * spatial_scale
        size = size if aligned else step.Max(size, 1.0)
        angle = step.Mod(box.narrow(4, 5), 360.0, fmod=1) * (math.pi / 180) if degrees else box.narrow(4, 5)
        angle = angle if clockwise else step.Neg(angle)
        cos, sin = step.Cos(angle), step.Sin(angle)
        down = _positions(size.narrow(1, 2) * -0.5, size.narrow(1, 2), output_height, sampling_ratio).unsqueeze(2, 3)
        across = _positions(size.narrow(0, 1) * -0.5, size.narrow(0, 1), output_width, sampling_ratio).unsqueeze(0, 1)
        y, x = across * sin + down * cos + centre.narrow(1, 2), across * cos - down * sin + centre.narrow(0, 1)
        return step.ReduceMean(_interpolate(image, y, x), [2, 4])

    return _each_region(g, regions, image_index, features, pool, output_height, output_width)


def affine_crop(
    g: Graph,
    regions: Value,
    image_index: Value,
    features: Value,
    *,
    output_height: int,
    output_width: int,
    align_corners: int,
) -> list[Value]:
    def normalised(bins: int) -> Any:
        return (2 * np.arange(bins) - (bins - 1)) / max(bins - align_corners, 1)

    base = np.stack(np.broadcast_arrays(normalised(output_width), normalised(output_height)[:, None], 1.0), axis=-1)

    def pool(step: Graph, image: Value, theta: Value) -> Value:
        grid = step.MatMul(base[None], step.Transpose(theta.reshape(2, 3)))
        return step.GridSample(image.unsqueeze(0), grid, align_corners=align_corners)

    return _each_region(g, regions, image_index, features, pool, output_height, output_width)


def deform_roi_pool(
    g: Graph,
    regions: Value,
    image_index: Value,
    offsets: Value,
    features: Value,
    *,
    output_height: int,
    output_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    gamma: float,
) -> list[Value]:
    bins = output_height * output_width

    def pool(step: Graph, image: Value, region: Value) -> Value:
        corners = region.narrow(0, 4) * spatial_scale - 0.5

        def along(axis: int, count: int, shape: tuple[int, int, int]) -> Value:
            """[height, width, samples]."""
            start = corners.narrow(axis, axis + 1)
            extent = corners.narrow(axis + 2, axis + 3) - start
            offset = region.narrow(4 + axis * bins, 4 + (axis + 1) * bins).reshape(output_height, output_width, 1)
            return _positions(start + extent * gamma * offset, extent, count, sampling_ratio, shape)

        y, x = along(1, output_height, (-1, 1, 1)), along(0, output_width, (1, -1, 1))
        return step.ReduceMean(_interpolate(image, y.unsqueeze(3), x.unsqueeze(2)), [3, 4])

    # A bin whose offset is not finite is off the map.
    moves, count = offsets.is_finite().all().unsqueeze(1), regions.size(0)
    regions = g.Concat(regions, g.Where(moves, offsets, 0.0).reshape(count, 2 * bins), axis=1)
    [pooled] = _each_region(g, regions, image_index, features.to(FLOAT), pool, output_height, output_width)
    return [g.CastLike(g.Where(moves, pooled, 0.0), features)]


def prroi_pool(
    g: Graph,
    regions: Value,
    image_index: Value,
    features: Value,
    *,
    output_height: int,
    output_width: int,
    spatial_scale: float,
) -> list[Value]:
    def pool(step: Graph, image: Value, box: Value) -> Value:
        def weights(axis: int, bins: int) -> Value:
            """[bins, size]: what each pixel gets from the cell after it and from the one before."""
            start, size = box.narrow(2 - axis, 3 - axis) * spatial_scale, image.size(axis)
            bin_size = (box.narrow(4 - axis, 5 - axis) * spatial_scale - start) / float(bins)
            begin, end = (start + bin_size * np.arange(first, first + bins)[:, None] for first in (0.0, 1.0))
            cell = step.arange(size + 1).to(FLOAT) - 1.0
            low, high = (step.Min(step.Max(edge, cell), cell + 1.0) for edge in (begin, end))
            share = step.Where(end > begin, (high - low) / (end - begin), 0.0)
            upper = share * (low - cell + (high - cell)) * 0.5
            return step.Slice(share - upper, [1], size + 1, [1]) + upper.narrow(0, -1)

        return step.MatMul(weights(1, output_height), step.MatMul(image, step.Transpose(weights(2, output_width))))

    return _each_region(g, regions, image_index, features, pool, output_height, output_width)
