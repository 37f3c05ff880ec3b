"""The sections of `roi_head` that serve masks."""

import functools
import math

from ...head import MaskScoring
from ...head.box.predictors import NormalisedConv2d
from ...head.branches.point_rend import PointRend
from ...ops import PyramidRoIAlign
from ..description import Masks, Part
from ..settings import Settings
from .boxes import normalising
from .layers import style_of, type_of
from .training import weight_of


def mask_weight(mask: Settings, key: str = "loss_mask") -> float:
    mask.not_followed(f"{key}.type", usual="CrossEntropyLoss")
    return weight_of(mask.of_training(key))


def read_masks(mask: Settings, kind: str, classes: int) -> Masks:
    type_of(mask, [kind])
    type_of(mask["upsample_cfg"], ["deconv"], None if "upsample_cfg" in mask else "deconv")
    mask.only("upsample_cfg.scale_factor", 2)
    mask.skip("roi_feat_size", "in_channels", "with_conv_res")
    logits = None
    if type_of(given := mask["predictor_cfg"], ["Conv", "Conv2d", "NormedConv2d"], "Conv") == "NormedConv2d":
        given.skip("norm_over_kernel")  # whose size is 1
        logits = functools.partial(NormalisedConv2d, **normalising(given))
    if is_agnostic := mask.flag("class_agnostic", False):
        mask.skip("num_classes")
    width = mask.whole("conv_out_channels", 256)
    return Masks(
        [width] * mask.whole("num_convs", 4, 0, 64),
        width,
        1 if is_agnostic else mask.choice("num_classes", 80, [classes]),
        style_of(mask),
        mask.choice("conv_kernel_size", 3, [1, 3, 5, 7]),
        kind == "SCNetMaskHead" and mask.flag("conv_to_res", True),
        logits,
    )


def read_scoring(section: Settings, pool: PyramidRoIAlign, classes: int) -> Part:
    type_of(section, ["MaskIoUHead"])
    section.usual(num_convs=4, num_fcs=2, roi_feat_size=14)
    section.choice("num_classes", 80, [classes])
    section.skip("in_channels")
    section.not_followed("loss_iou", usual={"type": "MSELoss", "loss_weight": 0.5})
    width, hidden = section.whole("conv_out_channels", 256), section.whole("fc_out_channels", 1024)

    def make(channels: int) -> MaskScoring:
        scoring = MaskScoring(channels, classes, width=width, hidden=hidden)
        scoring.pool, scoring.bounds = pool, (-math.inf, math.inf)
        return scoring

    return make


def read_point_rend(head: Settings, classes: int, train: Settings, test: Settings) -> Part:
    extractor, coarse, point = head["mask_roi_extractor"], head["mask_head"], head["point_head"]
    type_of(extractor, ["GenericRoIExtractor", "SingleRoIExtractor"])
    type_of(extractor["roi_layer"], ["SimpleRoIAlign"])
    extractor.skip("aggregation", "out_channels")
    extractor.only("roi_layer.aligned", True)
    type_of(coarse, ["CoarseMaskHead"])
    coarse.usual(num_convs=0, downsample_factor=2, class_agnostic=False)
    type_of(point, ["MaskPointHead"])
    point.only("class_agnostic", False)
    for section in (coarse, point):
        section.skip("in_channels", "roi_feat_size")
        section.choice("num_classes", 80, [classes])
    test.only("scale_factor", 2)
    pooled, steps = extractor.whole("roi_layer.output_size", most=256), test.whole("subdivision_steps", most=8)
    points, areas = test.whole("subdivision_num_points"), [(pooled // 2 << step) ** 2 for step in range(steps + 1)]
    # A size is passed over if the next would be predicted whole.
    counts = [
        min(points, area) * (step > 0 and (step == steps or points < 4 * area)) for step, area in enumerate(areas)
    ]
    share, times = train.real("importance_sample_ratio", 0.75, most=1), train.real("oversample_ratio", 3, 1)
    return functools.partial(
        PointRend,
        classes=classes,
        level=0,
        stride=extractor.wholes("featmap_strides", count=1)[0],
        pooled=pooled,
        side=pooled // 2,
        width=coarse.whole("conv_out_channels", 256),
        narrows=False,
        fc_widths=[coarse.whole("fc_out_channels", 1024)] * coarse.whole("num_fcs", 2, most=64),
        point_widths=[point.whole("fc_channels", 256)] * point.whole("num_fcs", 3, most=64),
        repeats=point.flag("coarse_pred_each_layer", True),
        counts=counts,
        training_points=(train.whole("num_points", 196), share, times),
    )
