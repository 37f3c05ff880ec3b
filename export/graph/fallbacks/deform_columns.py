"""The columns of a deformable convolution in standard ONNX, by gathering each sample's four pixels.

GridSample would round the positions once more, on their way to -1..1 and back.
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
    images, channels, height, width = map(features.size, range(4))
    rows, columns, taps = offsets.size(2), offsets.size(3), kernel_height * kernel_width
    groups = offsets.size(1) // (taps * (2 + modulated))
    parts, samples, depth, split = images * groups, rows * columns * taps, channels // groups, groups * (2 * taps)

    # [B * groups, taps, h, w]
    pairs = g.Slice(offsets, [0], split, [1]).reshape(parts, taps, 2, rows, columns)
    tap_y, tap_x = np.divmod(np.arange(taps)[:, None, None], kernel_width)
    y = (g.arange(rows).unsqueeze(1) * stride_y + (tap_y * dilation_y - padding_y)).to(FLOAT) + pairs.take(0, axis=2)
    x = (g.arange(columns) * stride_x + (tap_x * dilation_x - padding_x)).to(FLOAT) + pairs.take(1, axis=2)
    y, x = y.reshape(parts, 1, samples), x.reshape(parts, 1, samples)
    inside = (y >= -1.0) & (y < height.to(FLOAT)) & (x >= -1.0) & (x < width.to(FLOAT))
    y, x = g.Where(inside, y, -1.0), g.Where(inside, x, -1.0)
    mask = g.Slice(offsets, split, offsets.size(1), [1]).reshape(parts, 1, samples) if modulated else 1.0

    pitch, top, left = width + 2, g.Floor(y), g.Floor(x)
    maps = g.Pad(features.to(FLOAT), [0, 0, 1, 1] * 2).reshape(parts, depth, (height + 2) * pitch)
    first = (top.to(INT64) + 1) * pitch + left.to(INT64) + 1
    down, across = y - top, x - left
    corners = [
        g.GatherElements(maps, g.full([parts, depth, samples], row + step), axis=2)
        * g.Where(inside, row_weight * column_weight * mask, 0.0)
        for row, row_weight in ((first, g.Sub(1.0, down)), (first + pitch, down))
        for step, column_weight in ((0, g.Sub(1.0, across)), (1, across))
    ]
    return [g.CastLike(g.Sum(*corners).reshape(images, channels * taps, rows, columns), features)]
