"""Reads the sections of `roi_head` that serve masks."""

import functools
import math

from ...head import MaskScoring
from ...head.box.predictors import NormalisedConv2d
from ...head.branches.point_rend import PointRend
from ...ops import PyramidRoIAlign
from ..common import MAX_LAYERS, MAX_POOLED_SIZE
from ..description import MaskSpec, ModuleFactory
from ..settings import Settings
from .boxes import read_normalisation
from .layers import read_style, read_type, require_num_classes

_MAX_SUBDIVISION_STEPS = 8  # each step doubles the mask's side, so more would need a huge mask


def read_mask_head(mask: Settings, head_type: str, num_classes: int) -> MaskSpec:
    """Reads a mask head, which must be of the type `head_type`."""
    read_type(mask, [head_type])
    if "upsample_cfg" in mask:
        read_type(mask["upsample_cfg"], ["deconv"])
    mask.require_default("upsample_cfg.scale_factor", 2)
    mask.skip("roi_feat_size", "in_channels", "with_conv_res")

    logits_layer = None
    predictor = mask["predictor_cfg"]
    if read_type(predictor, ["Conv", "Conv2d", "NormedConv2d"], "Conv") == "NormedConv2d":
        predictor.skip("norm_over_kernel")  # this key changes nothing in a kernel of size 1
        logits_layer = functools.partial(NormalisedConv2d, **read_normalisation(predictor))

    if mask.get_bool("class_agnostic", False):
        mask.skip("num_classes")
        num_masks = 1
    else:
        require_num_classes(mask, num_classes)
        num_masks = num_classes
    width = mask.get_int("conv_out_channels", 256)
    return MaskSpec(
        conv_widths=[width] * mask.get_int("num_convs", 4, minimum=0, maximum=MAX_LAYERS),
        upsample_width=width,
        num_masks=num_masks,
        style=read_style(mask),
        kernel_size=mask.get_choice("conv_kernel_size", 3, [1, 3, 5, 7]),
        is_residual=head_type == "SCNetMaskHead" and mask.get_bool("conv_to_res", True),
        logits_layer=logits_layer,
    )


def read_mask_scoring(section: Settings, mask_pool: PyramidRoIAlign, num_classes: int) -> ModuleFactory:
    """Reads the section `mask_iou_head`."""
    read_type(section, ["MaskIoUHead"])
    section.require_defaults(num_convs=4, num_fcs=2, roi_feat_size=14)
    require_num_classes(section, num_classes)
    section.skip("in_channels")
    section.warn_in_training("loss_iou", supported_value={"type": "MSELoss", "loss_weight": 0.5})
    conv_width = section.get_int("conv_out_channels", 256)
    fc_width = section.get_int("fc_out_channels", 1024)

    def make(channels: int) -> MaskScoring:
        scoring = MaskScoring(channels, num_classes, width=conv_width, hidden=fc_width)
        scoring.pool = mask_pool
        scoring.bounds = (-math.inf, math.inf)  # MMDetection does not clamp the predicted IoU
        return scoring

    return make


def read_point_rend(roi_head: Settings, num_classes: int, train: Settings, test: Settings) -> ModuleFactory:
    """Reads PointRend's extractor and its two heads. `train` and `test` are the sections `rcnn` of their configs."""
    extractor = roi_head["mask_roi_extractor"]
    read_type(extractor, ["GenericRoIExtractor", "SingleRoIExtractor"])
    read_type(extractor["roi_layer"], ["SimpleRoIAlign"])
    extractor.skip("aggregation", "out_channels")
    extractor.require_default("roi_layer.aligned", True)

    coarse = roi_head["mask_head"]
    read_type(coarse, ["CoarseMaskHead"])
    coarse.require_defaults(num_convs=0, downsample_factor=2, class_agnostic=False)
    point = roi_head["point_head"]
    read_type(point, ["MaskPointHead"])
    point.require_default("class_agnostic", False)
    for section in (coarse, point):
        section.skip("in_channels", "roi_feat_size")
        require_num_classes(section, num_classes)

    test.require_default("scale_factor", 2)
    pooled_side = extractor.get_int("roi_layer.output_size", maximum=MAX_POOLED_SIZE)
    coarse_side = pooled_side // 2  # 2 is the head's downsample_factor
    num_steps = test.get_int("subdivision_steps", maximum=_MAX_SUBDIVISION_STEPS)
    [stride] = extractor.get_ints("featmap_strides", length=1)
    return functools.partial(
        PointRend,
        classes=num_classes,
        level=0,
        stride=stride,
        pooled=pooled_side,
        side=coarse_side,
        width=coarse.get_int("conv_out_channels", 256),
        reduce_channels=False,
        fc_widths=[coarse.get_int("fc_out_channels", 1024)] * coarse.get_int("num_fcs", 2, maximum=MAX_LAYERS),
        point_widths=[point.get_int("fc_channels", 256)] * point.get_int("num_fcs", 3, maximum=MAX_LAYERS),
        repeat_coarse_logits=point.get_bool("coarse_pred_each_layer", True),
        counts=_points_per_step(coarse_side, num_steps, test.get_int("subdivision_num_points")),
        training_points=(
            train.get_int("num_points", 196),
            train.get_float("importance_sample_ratio", 0.75, maximum=1),
            train.get_float("oversample_ratio", 3, minimum=1),
        ),
    )


def _points_per_step(coarse_side: int, num_steps: int, num_points: int) -> list[int]:
    """Returns how many points are predicted at the coarse size, and after each doubling of that size.

    MMDetection predicts no points at the coarse size. It also skips a step if the next step, which has four times the
    area, will predict every pixel anyway.
    """
    counts = [0]
    for step in range(1, num_steps + 1):
        area = (coarse_side * 2**step) ** 2
        next_step_predicts_all = step < num_steps and num_points >= 4 * area
        counts.append(0 if next_step_predicts_all else min(num_points, area))
    return counts
