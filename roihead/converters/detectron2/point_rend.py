"""Reads PointRend's mask head, from a YAML config or from a live model."""

import functools
import math
from typing import Any

from torch import nn

from ...head.branches.point_rend import PointRend
from ..common import MAX_LAYERS, MAX_POOLED_SIZE
from ..description import ModuleFactory
from ..live import require_builtin
from ..settings import Settings
from .common import MapStrides

_MAX_SUBDIVISION_STEPS = 8  # each step doubles the mask's side, so more would need a huge mask


def read_point_rend(mask: Settings, point: Settings, num_classes: int, maps: MapStrides) -> ModuleFactory:
    """Reads the sections ROI_MASK_HEAD and POINT_HEAD."""
    mask.get_choice("POOLER_TYPE", "ROIAlignV2", [""])
    mask.get_choice("POINT_HEAD_ON", False, [True])
    mask.skip("NUM_CONV", "NORM", "POOLER_SAMPLING_RATIO", "CLS_AGNOSTIC_MASK")
    point.require_defaults(NAME="StandardPointHead", CLS_AGNOSTIC_MASK=False)
    point.get_choice("NUM_CLASSES", 80, [num_classes])
    point.skip("COARSE_SEM_SEG_HEAD_NAME")
    [map_name] = mask.get_choice("IN_FEATURES", ["p2"], [[name] for name in maps])
    point.get_choice("IN_FEATURES", ["p2"], [[map_name]])

    coarse_side = mask.get_int("OUTPUT_SIDE_RESOLUTION", 7, maximum=MAX_POOLED_SIZE)
    num_points = point.get_int("SUBDIVISION_NUM_POINTS", 784)
    num_steps = point.get_int("SUBDIVISION_STEPS", 5, minimum=0, maximum=_MAX_SUBDIVISION_STEPS)
    conv_width = mask.get_int("CONV_DIM", 256)
    make = functools.partial(
        PointRend,
        classes=num_classes,
        level=list(maps).index(map_name),
        stride=maps[map_name],
        pooled=mask.get_int("POOLER_RESOLUTION", 14, minimum=2, maximum=MAX_POOLED_SIZE),
        side=coarse_side,
        width=conv_width,
        fc_widths=[mask.get_int("FC_DIM", 1024)] * mask.get_int("NUM_FC", 2, maximum=MAX_LAYERS),
        point_widths=[point.get_int("FC_DIM", 256)] * point.get_int("NUM_FC", 3, maximum=MAX_LAYERS),
        repeat_coarse_logits=point.get_bool("COARSE_PRED_EACH_LAYER", True),
        counts=_points_per_step(coarse_side, num_steps, num_points),
        training_points=(
            point.get_int("TRAIN_NUM_POINTS", 196),
            point.get_float("IMPORTANCE_SAMPLE_RATIO", 0.75, maximum=1),
            point.get_float("OVERSAMPLE_RATIO", 3, minimum=1),
        ),
    )
    # detectron2 adds a 1x1 convolution only if the input is wider than `conv_width`.
    return lambda channels: make(channels, reduce_channels=channels > conv_width)


def read_live_point_rend(source: Any, settings: Settings, maps: MapStrides) -> ModuleFactory:
    """Reads a live `PointRendMaskHead`, whose attributes are in `settings`. The branch runs that head's own layers."""
    from detectron2.projects.point_rend.mask_head import ConvFCHead, PointRendMaskHead
    from detectron2.projects.point_rend.point_head import StandardPointHead

    require_builtin(source, "roi_heads.mask_head", PointRendMaskHead)
    settings.require_default("mask_point_on", True)
    coarse_head = source.coarse_head
    point_head = source.point_head
    require_builtin(coarse_head, "roi_heads.mask_head.coarse_head", ConvFCHead, ["forward"])
    require_builtin(point_head, "roi_heads.mask_head.point_head", StandardPointHead, ["forward"])
    [map_name] = settings.get_choice("roi_pooler_in_features", None, [[name] for name in maps])
    settings.require_default("mask_point_in_features", [map_name])

    num_classes, coarse_side, _ = coarse_head.output_shape
    if point_head.predictor.out_channels != num_classes:
        raise ValueError("cannot convert roi_heads.mask_head.point_head: roihead needs a mask for each class")
    # detectron2 starts at a larger size than the coarse mask's, and subtracts the doublings that it skips from its
    # number of steps. Add those doublings back.
    skipped_steps = round(math.log2(source.mask_point_subdivision_init_resolution / coarse_side))
    num_steps = skipped_steps + source.mask_point_subdivision_steps

    def make(channels: int) -> Any:
        branch: Any = PointRend(
            channels,
            num_classes,
            level=list(maps).index(map_name),
            stride=maps[map_name],
            pooled=source.roi_pooler_size,
            side=coarse_side,
            width=coarse_head.reduce_spatial_dim_conv.out_channels,
            reduce_channels=False,
            fc_widths=[layer.out_features for layer in coarse_head.fcs],
            point_widths=[layer.out_channels for layer in point_head.fc_layers],
            repeat_coarse_logits=point_head.coarse_pred_each_layer,
            counts=_points_per_step(coarse_side, num_steps, source.mask_point_subdivision_num_points),
            training_points=(
                source.mask_point_train_num_points,
                source.mask_point_importance_sample_ratio,
                source.mask_point_oversample_ratio,
            ),
        )
        # Replace the branch's new layers by the live model's.
        branch.halve = nn.Sequential(*coarse_head.conv_layers)
        branch.coarse.fcs = nn.ModuleList(coarse_head.fcs)
        branch.prediction = coarse_head.prediction
        branch.fcs = nn.ModuleList(point_head.fc_layers)
        branch.predictor = point_head.predictor
        return branch

    return make


def _points_per_step(coarse_side: int, num_steps: int, num_points: int) -> list[int]:
    """Returns how many points are predicted at the coarse size, and after each doubling of it.

    detectron2 starts at the largest size that has no more than `num_points` pixels, and predicts every pixel there.
    """
    areas = [(coarse_side * 2**step) ** 2 for step in range(num_steps + 1)]
    first_area = max((area for area in areas if area <= num_points), default=areas[0])
    counts = []
    for area in areas:
        if area < first_area:
            counts.append(0)
        elif area == first_area:
            counts.append(area)
        else:
            counts.append(num_points)
    return counts
