"""Describes the R-CNN of a Python config, or of the YAML that its run saves."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ...head.layers import ConvFcLayers
from ...ops import PyramidRoIAlign
from ...ops.presets import DETECTRON2, just_above
from ..description import Description, Head, Masks, Proposer
from ..parts import as_it_is, shared_stage
from ..settings import Settings, four
from . import keys, parts
from .lazy_backbones import read_backbone, read_whole_stage, style_of, target_of
from .parts import Maps

_PROPOSALS = 1000  # precomputed ones


def describe(values: Mapping[str, Any]) -> Description:
    config = Settings(values, gathers=True)
    target_of(model := config["model"], ["GeneralizedRCNN"])
    config.not_followed("dataloader.train", "optimizer", "lr_multiplier")
    model.skip("vis_period")
    # The model's own `input_format` only serves to draw, and some configs leave it wrong.
    formats = "dataloader.test.mapper.image_format", "model.input_format"
    order = config.choice(formats[formats[0] not in config], None, ["BGR", "RGB", "L"])
    config.skip(formats[1])
    (mean, std), sizes = parts.statistics(model, str.lower, order), config["dataloader.test.mapper"].part(_sizes)
    backbone = model["backbone"].part(read_backbone, len(mean))
    maps: Any = backbone and backbone.maps
    rpn: Any = model["proposal_generator"].part(_rpn, maps) if "proposal_generator" in model else (_PROPOSALS, {}, [])
    head = model["roi_heads"].part(_head, maps)
    model.check_all_read()
    unfollowed = config.finish()

    transform = parts.resizing(sizes, mean, std, order, backbone.multiple, backbone.square)
    octave, is_cascade = round(math.log2(min(maps.values()))), "box_heads" in model["roi_heads"]
    renames = [*backbone.renames, *keys.renames(backbone.path, octave, rpn[0], head, is_cascade)]
    notes = renames, keys.UNUSED, unfollowed, keys.UPDATES, parts.implied(mean, std, rpn[2])
    return Description(transform, backbone.body, backbone.necks, rpn[0], head, rpn[1], *notes)


def _sizes(mapper: Settings) -> tuple[int, int]:
    if not mapper.is_given:
        mapper.refuse("", "roihead needs it, since it says how images are resized")
    if not mapper["augmentations"].peek():
        return 0, 1333
    step, *others = mapper.sections("augmentations")
    target_of(step, ["ResizeShortestEdge"])
    if others:
        others[0].refuse("", "roihead supports only one ResizeShortestEdge")
    step.skip("sample_style")
    step.only("interp", 2)
    most, sizes = step.whole("max_size", 1 << 62, most=1 << 63), step.sections("short_edge_length")
    if len(least := {size.whole("", least=0) for size in sizes}) > 1:
        step.refuse("short_edge_length", "roihead supports only one size")
    step.check_all_read()
    return least.pop(), most


def _overlaps(matcher: Settings, is_rpn: bool) -> list[float]:
    matcher = matcher.of_training()
    matcher.skip("_target_")
    matcher.usual(labels=[0, -1, 1] if is_rpn else [0, 1], allow_low_quality_matches=is_rpn)
    return matcher.reals("thresholds", [0.3, 0.7] if is_rpn else [0.5], least=0)


def _coder_weights(owner: Settings) -> list[float]:
    target_of(coder := owner["box2box_transform"], ["Box2BoxTransform"])
    coder.only("scale_clamp", DETECTRON2.max_log_scale)
    return coder.reals("weights", count=4)


def _loss_weights(owner: Settings, names: Mapping[str, str]) -> dict[str, float]:
    """`names` has ours for each of detectron2's. One number serves them all."""
    is_dict, training = isinstance(owner["loss_weight"].peek(), dict), owner.of_training()
    return {ours: training.real("loss_weight" + f".{theirs}" * is_dict, 1) for theirs, ours in names.items()}


def _rpn(rpn: Settings, maps: Maps) -> tuple[Proposer, dict[str, float], list[Tensor]]:
    """And its losses' weights, and its anchors as a checkpoint has them."""
    target_of(rpn, ["RPN"])
    target_of(layers := rpn["head"], ["StandardRPNHead"])
    target_of(anchors := rpn["anchor_generator"], ["DefaultAnchorGenerator"])
    layers.skip("in_channels", "num_anchors")
    layers.only("box_dim", 4)
    rpn.not_followed("anchor_boundary_thresh", usual=-1)
    levels, _ = parts.levels(rpn, "in_features", maps)
    strides, cells = anchors.wholes("strides", count=len(levels)), parts.cell_anchors(anchors, str.lower, len(levels))
    least, offset = just_above(rpn.real("min_box_size", 0)), anchors.real("offset", 0.5, most=1)
    options = {
        "sampler": parts.sampler(rpn, str.lower, _overlaps(rpn["anchor_matcher"], True), is_rpn=True),
        "top_per_level": tuple(rpn.wholes("pre_nms_topk", count=2)),
        "max_proposals": tuple(rpn.wholes("post_nms_topk", count=2)),
        "nms_thresh": rpn.real("nms_thresh", 0.7, most=1),
        "score_thresh": 0.0,
        "preset": dataclasses.replace(DETECTRON2, coder_weights=four(_coder_weights(rpn)), min_size=least),
        "strides": strides,
        "regression_loss": parts.box_loss(rpn, "box_reg_loss_type", "smooth_l1_beta"),
    }
    moved = [cell + offset * stride for cell, stride in zip(cells, strides, strict=True)]
    losses = _loss_weights(rpn, {"loss_rpn_cls": "loss_objectness", "loss_rpn_loc": "loss_rpn_box_reg"})
    return Proposer(layers.wholes("conv_dims", [-1], least=-1), moved, levels, options), losses, cells


def _pooler(heads: Settings, branch: str, maps: Maps) -> PyramidRoIAlign:
    target_of(call := heads[f"{branch}pooler"], ["ROIPooler"])
    levels, _ = parts.levels(heads, f"{branch}in_features", maps)
    return parts.pooler(
        call.whole("output_size", most=256),
        call.whole("sampling_ratio", least=-1, most=64),
        call.choice("pooler_type", None, ["ROIAlignV2", "ROIAlign"]),
        (levels, [round(1 / scale) for scale in call.reals("scales", count=len(levels))]),
        canonical_scale=call.real("canonical_box_size", 224, 1),
        canonical_level=call.whole("canonical_level", 4),
    )


def _head(heads: Settings, maps: Maps) -> Head:
    kind = target_of(heads, ["StandardROIHeads", "CascadeROIHeads", "Res5ROIHeads"])
    is_c4, many = kind == "Res5ROIHeads", "s" * (kind == "CascadeROIHeads")
    classes, pool = heads.whole("num_classes"), _pooler(heads, "" if is_c4 else "box_", maps)
    predictors = heads.sections(f"box_predictor{many}")
    overlaps = [_overlaps(matcher, False) for matcher in heads.sections(f"proposal_matcher{many}")]
    if not len(predictors) == len(overlaps) == len(boxes := heads.sections(f"box_head{many}")):
        heads.refuse("box_heads", "each needs one of box_predictors, and one of proposal_matchers")
    heads.not_followed("proposal_append_gt", usual=True)
    heads.not_followed("train_on_pred_boxes", usual=False)
    options = {
        "sampler": parts.sampler(heads, str.lower, overlaps[0], is_rpn=False),
        "score_thresh": predictors[-1].real("test_score_thresh", 0, most=1),
        "nms_thresh": predictors[-1].real("test_nms_thresh", 0.5, most=1),
        "detections_per_img": predictors[-1].whole("test_topk_per_image", 100),
    }
    head = Head(classes, list((maps or {}).values()), as_it_is(pool), [], options, {}, pool.levels[0])
    head.shared = shared_stage(read_whole_stage(heads["res5"])) if is_c4 else None
    for index, (box, predictor) in enumerate(zip(boxes, predictors, strict=True)):
        layers = functools.partial(ConvFcLayers, size=None) if is_c4 else _box_layers(box, pool)
        target_of(predictor, ["FastRCNNOutputLayers"])
        predictor.choice("num_classes", None, [classes])
        predictor.skip("input_shape", "test_score_thresh", "test_nms_thresh", "test_topk_per_image")
        predictor.skip("get_fed_loss_cls_weights", "fed_loss_num_classes")
        predictor.not_followed("use_fed_loss", usual=False)
        rules = classes, predictor.flag("cls_agnostic_bbox_reg", False), predictor.flag("use_sigmoid_ce", False)
        loss, suffix = parts.box_loss(predictor, "box_reg_loss_type", "smooth_l1_beta"), f"_{index + 1}" * bool(index)
        head.stages.append(parts.box_stage(layers, *rules, _coder_weights(predictor), max(overlaps[index]), loss))
        names = {"loss_cls": f"loss_classifier{suffix}", "loss_box_reg": f"loss_box_reg{suffix}"}
        head.loss_weights |= _loss_weights(predictor, names)
    _branches(heads, head, maps)
    return head


def _box_layers(box: Settings, pool: PyramidRoIAlign) -> Any:
    target_of(box, ["FastRCNNConvFCHead"])
    box.skip("input_shape")
    widths: dict[str, Any] = {"widths": box.wholes("conv_dims", []), "fc_widths": box.wholes("fc_dims", [])}
    return functools.partial(ConvFcLayers, size=pool.output_size, **widths, style=style_of(box, "conv_norm", ""))


def _branches(heads: Settings, head: Head, maps: Maps) -> None:
    mask, keypoint = heads["mask_head"], heads["keypoint_head"]
    if mask.is_given and (head.shared or "mask_in_features" in heads):
        target_of(mask, ["MaskRCNNConvUpsampleHead"])
        mask.skip("input_shape", "vis_period")
        *widths, last = mask.wholes("conv_dims")
        count = mask.choice("num_classes", None, [head.classes, 1])
        head.stages[0].masks = Masks(widths, last, count, style_of(mask, "conv_norm", ""))
        head.mask_pool = head.box_pool if head.shared else as_it_is(_pooler(heads, "mask_", maps))
        head.loss_weights |= _loss_weights(mask, {"loss_mask": "loss_mask"})
    else:
        heads.skip("mask_head", "mask_pooler")
    if "keypoint_in_features" in heads:
        target_of(keypoint, ["KRCNNConvDeconvUpsampleHead"])
        keypoint.skip("input_shape")
        keypoint.not_followed("loss_normalizer", usual="visible")
        pool = as_it_is(_pooler(heads, "keypoint_", maps))
        head.keypoints = pool, keypoint.wholes("conv_dims"), keypoint.whole("num_keypoints")
        head.loss_weights |= _loss_weights(keypoint, {"loss_keypoint": "loss_keypoint"})
