"""Describes the R-CNN of a Python config, or of the YAML that its run saves.

Most sections of such a config are calls: a `_target_` and its arguments.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ...head.layers import ConvFcLayers
from ...ops import PyramidRoIAlign
from ...ops.presets import DETECTRON2
from ..common import DEFAULT_MAX_SIZE, MAX_POOLED_SIZE, MAX_SAMPLING_RATIO, shared_resnet_stage
from ..description import (
    BoxStageSpec,
    CheckpointKeys,
    Description,
    HeadSpec,
    MaskSpec,
    ModuleFactory,
    Postprocessing,
    PrecomputedProposals,
    RpnSpec,
    existing,
)
from ..settings import Settings
from . import common, keys
from .common import Levels, MapStrides
from .lazy_backbones import read_backbone, read_make_stage, read_style, read_target

_NO_MAX_SIZE = 1 << 62  # longer than any image's side, and still within an int64
_NO_RESIZE = 0  # a shorter side of 0 means that images are not resized
_PILLOW_BILINEAR = 2  # the value of PIL.Image.BILINEAR


def describe(values: Mapping[str, Any]) -> Description:
    """Returns the description of the config's model, or raises `UnsupportedSetting` with every refused key."""
    config = Settings(values, collect_errors=True)
    model = config["model"]
    read_target(model, ["GeneralizedRCNN"])
    config.warn_in_training("dataloader.train", "optimizer", "lr_multiplier")
    model.skip("vis_period")
    image_format = _read_image_format(config)
    mean, std = common.read_mean_and_std(model, str.lower, image_format)
    sizes = config["dataloader.test.mapper"].try_read(read_mapper_sizes)

    backbone = model["backbone"].try_read(read_backbone, len(mean))
    maps = None if backbone is None else backbone.maps
    rpn, stored_anchors = _read_proposal_generator(model["proposal_generator"], maps)
    head = model["roi_heads"].try_read(_read_head, maps)

    model.check_all_read()
    unsupported_training_keys = config.finish()
    assert sizes is not None  # otherwise `finish` would have raised
    assert backbone is not None
    assert rpn is not None
    assert head is not None

    transform = common.make_image_transform(
        sizes, mean, std, image_format, backbone.size_multiple, backbone.square_side
    )
    first_level = round(math.log2(min(backbone.maps.values())))
    is_cascade = "box_heads" in model["roi_heads"]
    checkpoint_keys = CheckpointKeys(
        renames=[*backbone.renames, *keys.model_renames(backbone.body_path, first_level, rpn, head, is_cascade)],
        unused=keys.UNUSED,
        older_release_renames=keys.OLDER_RELEASE_RENAMES,
        implied=common.implied_tensors(mean, std, stored_anchors),
    )
    return Description(transform, backbone.spec, rpn, head, unsupported_training_keys, checkpoint_keys)


def _read_image_format(config: Settings) -> str:
    """Returns the test mapper's channel order, or else the model's.

    detectron2 uses the model's `input_format` only to draw images, and some configs leave it wrong.
    """
    config.skip("model.input_format")
    key = "dataloader.test.mapper.image_format"
    if key not in config:
        key = "model.input_format"
    return config.get_choice(key, None, common.IMAGE_FORMATS)


def read_mapper_sizes(mapper: Settings) -> tuple[int, int]:
    """Returns the shorter side of a resized image, or 0 for no resize, and the limit on its longer side."""
    if not mapper.is_present:
        mapper.refuse("", "roihead needs the test mapper, which says how images are resized")
    if not mapper["augmentations"].peek():
        return _NO_RESIZE, DEFAULT_MAX_SIZE

    resize, *other_steps = mapper.sections("augmentations")
    read_target(resize, ["ResizeShortestEdge"])
    if other_steps:
        other_steps[0].refuse("", "roihead supports only one ResizeShortestEdge")
    resize.skip("sample_style")
    resize.require_default("interp", _PILLOW_BILINEAR)
    max_size = resize.get_int("max_size", _NO_MAX_SIZE, maximum=common.MAX_IMAGE_SIDE)
    min_sizes = {size.get_int("", minimum=0) for size in resize.sections("short_edge_length")}
    if len(min_sizes) > 1:
        resize.refuse("short_edge_length", "roihead supports only one size")
    resize.check_all_read()
    return min_sizes.pop(), max_size


def _read_iou_thresholds(matcher: Settings, is_rpn: bool) -> list[float]:
    matcher = matcher.warn_only_section()
    matcher.skip("_target_")
    # A label for each range of IoU: 0 is background, -1 is ignored and 1 is foreground.
    matcher.require_defaults(labels=[0, -1, 1] if is_rpn else [0, 1], allow_low_quality_matches=is_rpn)
    return matcher.get_floats("thresholds", [0.3, 0.7] if is_rpn else [0.5], minimum=0)


def _read_coder_weights(coder: Settings) -> list[float]:
    read_target(coder, ["Box2BoxTransform"])
    coder.require_default("scale_clamp", DETECTRON2.max_log_scale)
    return coder.get_floats("weights", length=4)


def _read_proposal_generator(
    section: Settings, maps: MapStrides | None
) -> tuple[RpnSpec | PrecomputedProposals | None, list[Tensor]]:
    """Returns the source of proposals, or None if it was refused, and its anchors as a checkpoint stores them."""
    if not section.is_present:
        return PrecomputedProposals(common.DEFAULT_PRECOMPUTED_PROPOSALS), []
    rpn_and_anchors = section.try_read(_read_rpn, maps)
    if rpn_and_anchors is None:
        return None, []
    return rpn_and_anchors


def _read_rpn(rpn: Settings, maps: MapStrides | None) -> tuple[RpnSpec, list[Tensor]]:
    """Returns the RPN, and its anchors as a checkpoint stores them."""
    layers = rpn["head"]
    anchors = rpn["anchor_generator"]
    read_target(rpn, ["RPN"])
    read_target(layers, ["StandardRPNHead"])
    read_target(anchors, ["DefaultAnchorGenerator"])
    layers.skip("in_channels", "num_anchors")
    layers.require_default("box_dim", 4)
    rpn.warn_in_training("anchor_boundary_thresh", supported_value=-1)

    levels = common.read_levels(rpn, "in_features", maps).indices
    strides = anchors.get_ints("strides", length=len(levels))
    cell_anchors = common.read_cell_anchors(anchors, str.lower, len(levels))
    offset = anchors.get_float("offset", 0.5, maximum=1)
    iou_thresholds = _read_iou_thresholds(rpn["anchor_matcher"], is_rpn=True)
    pre_nms_train, pre_nms_test = rpn.get_ints("pre_nms_topk", length=2)
    post_nms_train, post_nms_test = rpn.get_ints("post_nms_topk", length=2)
    preset = common.coder_preset(_read_coder_weights(rpn["box2box_transform"]))
    spec = RpnSpec(
        layers=layers.get_ints("conv_dims", [-1], minimum=-1),
        cell_anchors=common.shift_anchors(cell_anchors, offset, strides),
        sampler=common.read_sampler(rpn, str.lower, iou_thresholds, is_rpn=True),
        top_per_level=(pre_nms_train, pre_nms_test),
        max_proposals=(post_nms_train, post_nms_test),
        nms_thresh=rpn.get_float("nms_thresh", 0.7, maximum=1),
        preset=common.with_min_box_size(preset, rpn.get_float("min_box_size", 0)),
        strides=strides,
        levels=levels,
        regression_loss=common.read_box_loss(rpn, "box_reg_loss_type", "smooth_l1_beta"),
        loss_weights=common.read_loss_weights(rpn, common.RPN_LOSS_NAMES),
    )
    return spec, cell_anchors


def _read_pooler(heads: Settings, prefix: str, maps: MapStrides | None) -> PyramidRoIAlign:
    """Reads the keys `pooler` and `in_features`, each with `prefix` in front."""
    pooler = heads[f"{prefix}pooler"]
    read_target(pooler, ["ROIPooler"])
    indices = common.read_levels(heads, f"{prefix}in_features", maps).indices
    strides = [round(1 / scale) for scale in pooler.get_floats("scales", length=len(indices))]
    return common.make_pooler(
        size=pooler.get_int("output_size", maximum=MAX_POOLED_SIZE),
        sampling_ratio=pooler.get_int("sampling_ratio", minimum=-1, maximum=MAX_SAMPLING_RATIO),
        pooler_type=pooler.get_choice("pooler_type", None, ["ROIAlignV2", "ROIAlign"]),
        levels=Levels(indices, strides),
        canonical_scale=pooler.get_float("canonical_box_size", 224, minimum=1),
        canonical_level=pooler.get_int("canonical_level", 4),
    )


def _read_head(heads: Settings, maps: MapStrides | None) -> HeadSpec:
    head_type = read_target(heads, ["StandardROIHeads", "CascadeROIHeads", "Res5ROIHeads"])
    is_c4 = head_type == "Res5ROIHeads"
    num_classes = heads.get_int("num_classes")
    box_pool = _read_pooler(heads, "" if is_c4 else "box_", maps)

    # A cascade has lists under the keys box_heads, box_predictors and proposal_matchers.
    plural = "s" if head_type == "CascadeROIHeads" else ""
    box_heads = heads.sections(f"box_head{plural}")
    predictors = heads.sections(f"box_predictor{plural}")
    matchers = heads.sections(f"proposal_matcher{plural}")
    if not len(box_heads) == len(predictors) == len(matchers):
        heads.refuse("box_heads", "box_heads, box_predictors and proposal_matchers must have the same length")
    iou_thresholds = [_read_iou_thresholds(matcher, is_rpn=False) for matcher in matchers]
    heads.warn_in_training("proposal_append_gt", supported_value=True)
    heads.warn_in_training("train_on_pred_boxes", supported_value=False)

    head = HeadSpec(
        num_classes=num_classes,
        strides=[] if maps is None else list(maps.values()),
        box_pool=existing(box_pool),
        sampler=common.read_sampler(heads, str.lower, iou_thresholds[0], is_rpn=False),
        postprocessing=Postprocessing(
            score_thresh=predictors[-1].get_float("test_score_thresh", 0, maximum=1),
            nms_thresh=predictors[-1].get_float("test_nms_thresh", 0.5, maximum=1),
            detections_per_img=predictors[-1].get_int("test_topk_per_image", 100),
        ),
        pooled_level=box_pool.levels[0],
    )
    if is_c4:
        head.shared_layers = shared_resnet_stage(read_make_stage(heads["res5"]))

    for index, predictor in enumerate(predictors):
        layers = common.AVERAGE_POOLING if is_c4 else _read_box_layers(box_heads[index], box_pool)
        head.stages.append(_read_box_stage(predictor, layers, num_classes, max(iou_thresholds[index])))
        head.loss_weights |= common.read_loss_weights(predictor, common.box_loss_names(index))

    if "mask_head" in heads and (is_c4 or "mask_in_features" in heads):
        _add_masks(heads, head, maps)
    else:
        heads.skip("mask_head", "mask_pooler")
    if "keypoint_in_features" in heads:
        _add_keypoints(heads, head, maps)
    return head


def _read_box_layers(box: Settings, pool: PyramidRoIAlign) -> ModuleFactory:
    read_target(box, ["FastRCNNConvFCHead"])
    box.skip("input_shape")
    return functools.partial(
        ConvFcLayers,
        size=pool.output_size,
        widths=box.get_ints("conv_dims", []),
        fc_widths=box.get_ints("fc_dims", []),
        style=read_style(box, "conv_norm", default=""),
    )


def _read_box_stage(predictor: Settings, layers: ModuleFactory, num_classes: int, iou: float) -> BoxStageSpec:
    read_target(predictor, ["FastRCNNOutputLayers"])
    predictor.get_choice("num_classes", None, [num_classes])
    predictor.skip("input_shape", "test_score_thresh", "test_nms_thresh", "test_topk_per_image")
    predictor.skip("get_fed_loss_cls_weights", "fed_loss_num_classes")
    predictor.warn_in_training("use_fed_loss", supported_value=False)
    return common.make_box_stage(
        layers,
        num_classes=num_classes,
        class_agnostic=predictor.get_bool("cls_agnostic_bbox_reg", False),
        uses_sigmoid=predictor.get_bool("use_sigmoid_ce", False),
        coder_weights=_read_coder_weights(predictor["box2box_transform"]),
        foreground_iou=iou,
        regression_loss=common.read_box_loss(predictor, "box_reg_loss_type", "smooth_l1_beta"),
    )


def _add_masks(heads: Settings, head: HeadSpec, maps: MapStrides | None) -> None:
    mask = heads["mask_head"]
    read_target(mask, ["MaskRCNNConvUpsampleHead"])
    mask.skip("input_shape", "vis_period")
    *conv_widths, upsample_width = mask.get_ints("conv_dims")
    num_masks = mask.get_choice("num_classes", None, [head.num_classes, 1])
    # detectron2 has one mask head, even in a cascade. `RoIHead` takes that head from the first stage.
    head.stages[0].masks = MaskSpec(conv_widths, upsample_width, num_masks, read_style(mask, "conv_norm", default=""))
    is_c4 = head.shared_layers is not None
    head.mask_pool = head.box_pool if is_c4 else existing(_read_pooler(heads, "mask_", maps))
    head.loss_weights |= common.read_loss_weights(mask, {"loss_mask": "loss_mask"})


def _add_keypoints(heads: Settings, head: HeadSpec, maps: MapStrides | None) -> None:
    keypoint = heads["keypoint_head"]
    read_target(keypoint, ["KRCNNConvDeconvUpsampleHead"])
    keypoint.skip("input_shape")
    keypoint.warn_in_training("loss_normalizer", supported_value="visible")
    head.keypoints = common.make_keypoints(
        _read_pooler(heads, "keypoint_", maps),
        conv_widths=keypoint.get_ints("conv_dims"),
        num_keypoints=keypoint.get_int("num_keypoints"),
    )
    head.loss_weights |= common.read_loss_weights(keypoint, {"loss_keypoint": "loss_keypoint"})
