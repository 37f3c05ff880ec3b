"""Pyramid RoIAlign as one standard RoiAlign for each level."""

from typing import Any

from .graph import FLOAT, INT64, Graph, Value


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
    sides = boxes.narrow(2, 4) - boxes.narrow(0, 2)
    usable = sides.is_finite().all()
    if aligned and sampling_ratio == 0:  # a reversed box has no samples
        usable &= (sides > 0.0).all()
    area = sides.take(0, axis=1) * sides.take(1, axis=1)
    level = g.full([boxes.size(0)], 0)
    for threshold in level_areas:
        level += (area >= threshold).to(INT64)

    pooled = g.full([boxes.size(0), features[0].size(1), output_height, output_width], 0.0)
    for index, (level_map, scale) in enumerate(zip(features, scales, strict=True)):
        rows = g.where_true(usable & g.Equal(level, index))
        part = g.RoiAlign(
            level_map.to(FLOAT),
            boxes.take(rows),
            image_index.take(rows).to(INT64),
            output_height=output_height,
            output_width=output_width,
            sampling_ratio=sampling_ratio,
            spatial_scale=scale,
            coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        )
        pooled = g.ScatterND(pooled, rows.unsqueeze(1), part)
    return [g.CastLike(pooled, features[0])]


def quantised_roi_align(
    g: Graph, boxes: Value, image_index: Value, features: list[Value], **attributes: Any
) -> list[Value]:
    zero = g.Where(g.CastLike(200, features[0]).to(FLOAT) > 0.0, 128.0, 0.0)  # int8 cannot hold 200
    maps = [g.Transpose(level.to(FLOAT) - zero, perm=[0, 3, 1, 2]) for level in features]
    [pooled] = pyramid_roi_align(g, boxes, image_index, maps, **attributes)
    return [g.CastLike(g.Transpose(g.Round(pooled) + zero, perm=[0, 2, 3, 1]), features[0])]
