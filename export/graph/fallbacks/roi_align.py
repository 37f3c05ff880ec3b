"""Pyramid RoIAlign as one standard RoiAlign for each level."""

from typing import Any

from .boxes import box_sizes
from .graph import FLOAT, INT64, Graph, Value

_UINT8_ZERO_POINT = 128.0  # the integer that stands for 0.0 in uint8. In int8 the zero point is 0


def pyramid_roi_align(
    g: Graph,
    boxes: Value,
    image_index: Value,
    features: list[Value],
    *,
    output_height: int,
    output_width: int,
    scales: list[float],
    level_areas: list[float],
    sampling_ratio: int,
    aligned: int,
) -> list[Value]:
    sizes = box_sizes(boxes)
    valid = sizes.is_finite().all(1)
    if aligned and sampling_ratio == 0:  # a reversed box has no samples
        valid &= (sizes > 0.0).all(1)
    levels = assign_levels(g, boxes, sizes.take(0, axis=1) * sizes.take(1, axis=1), level_areas)

    pooled = g.full([boxes.size(0), features[0].size(1), output_height, output_width], 0.0)
    for level, (feature_map, scale) in enumerate(zip(features, scales, strict=True)):
        index = g.nonzero(valid & g.Equal(levels, level))
        pooled_at_level = g.RoiAlign(
            feature_map.to(FLOAT),
            boxes.take(index),
            image_index.take(index).to(INT64),
            output_height=output_height,
            output_width=output_width,
            sampling_ratio=sampling_ratio,
            spatial_scale=scale,
            coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        )
        pooled = g.ScatterND(pooled, index.unsqueeze(1), pooled_at_level)
    return [g.CastLike(pooled, features[0])]


def quantised_roi_align(
    g: Graph, boxes: Value, image_index: Value, features: list[Value], **attributes: Any
) -> list[Value]:
    # A body is not told its inputs' type. 200 stays positive in uint8, and wraps to a negative number in int8.
    is_unsigned = g.CastLike(200, features[0]).to(FLOAT) > 0.0
    zero_point = g.Where(is_unsigned, _UINT8_ZERO_POINT, 0.0)
    maps = [g.Transpose(feature_map.to(FLOAT) - zero_point, perm=[0, 3, 1, 2]) for feature_map in features]
    [pooled] = pyramid_roi_align(g, boxes, image_index, maps, **attributes)
    return [g.CastLike(g.Transpose(g.Round(pooled) + zero_point, perm=[0, 2, 3, 1]), features[0])]


def assign_levels(g: Graph, boxes: Value, areas: Value, level_areas: list[float]) -> Value:
    """Returns each box's level [N], which is the number of `level_areas` that its area reaches."""
    levels = g.full([boxes.size(0)], 0)
    for min_area in level_areas:
        levels += (areas >= min_area).to(INT64)
    return levels
