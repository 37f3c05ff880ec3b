"""A live detectron2 R-CNN. Its backbone and layers are kept, and every setting is read from it."""

import copy
import dataclasses
import math
from typing import Any

from torch import Tensor, nn

from ...detector import Detector, RegionProposals
from ...head import CascadeStage, RoIHead, Sampler
from ...ops import PyramidRoIAlign
from ...ops.presets import DETECTRON2, Preset, just_above
from ..live import assume_usual_sizes, require_all_weights, require_stock, take_mode
from ..settings import Settings, four
from .parts import resizing, test_sizes


class _Layers(nn.Module):
    """The layers of a mask or keypoint head, whose own `forward` goes on to a loss or to `Instances`."""

    def __init__(self, head: Any) -> None:
        super().__init__()
        self.head = head

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.head.layers(x)
        return logits


def from_model(source: Any, config: Any) -> Detector:
    _check_parts(source)
    model, settings = copy.deepcopy(source), Settings(config)
    if "INPUT" not in settings:
        assume_usual_sizes()
    order = model.input_format or settings.raw("INPUT.FORMAT", None)
    if order not in ("BGR", "RGB", "L"):
        raise ValueError(f"cannot convert input_format: it is {order!r}, not 'BGR', 'RGB' or 'L'")
    # Padding to a multiple of the side of a square gives that square, for any image that fits it.
    square = getattr(model.backbone, "padding_constraints", {}).get("square_size", 0)
    mean, std = model.pixel_mean.flatten().tolist(), model.pixel_std.flatten().tolist()
    transform = resizing(test_sizes(settings), mean, std, order, model.backbone.size_divisibility or 1, square)

    maps = model.backbone.output_shape()
    detector = Detector(
        transform, model.backbone, _rpn(model.proposal_generator, list(maps)), _head(model.roi_heads, maps)
    )
    require_all_weights(model, detector)
    return take_mode(detector, model.training, [model])


def _check_parts(model: Any) -> None:
    from detectron2.modeling import GeneralizedRCNN, StandardROIHeads
    from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
    from detectron2.modeling.proposal_generator import RPN
    from detectron2.modeling.roi_heads.cascade_rcnn import CascadeROIHeads

    require_stock(model, "the model", GeneralizedRCNN)
    require_stock(model.proposal_generator, "proposal_generator", RPN)
    anchors = model.proposal_generator.anchor_generator
    require_stock(anchors, "proposal_generator.anchor_generator", DefaultAnchorGenerator, ["forward", "_grid_anchors"])
    is_cascade = isinstance(model.roi_heads, CascadeROIHeads)
    methods = [
        "forward",
        "forward_with_given_boxes",
        "_forward_box",
        "_forward_mask",
        "_forward_keypoint",
        "_run_stage",
    ]
    require_stock(model.roi_heads, "roi_heads", CascadeROIHeads if is_cascade else StandardROIHeads, methods)


def _coder(owner: Any, path: str) -> Preset:
    from detectron2.modeling.box_regression import Box2BoxTransform

    coder = owner.box2box_transform
    if type(coder).__name__ != Box2BoxTransform.__name__:  # by name, since scripting the class may wrap it
        raise TypeError(f"cannot convert {path}.box2box_transform: it is a {type(coder).__name__}")
    return dataclasses.replace(
        DETECTRON2,
        coder_weights=four(coder.weights),
        max_log_scale=coder.scale_clamp,
        box_loss_beta=owner.smooth_l1_beta,
    )


def _sampler(stage: Any, matcher: Any) -> Sampler:
    background, foreground = matcher.thresholds[1], matcher.thresholds[-2]  # between two infinities
    return Sampler(
        stage.batch_size_per_image, stage.positive_fraction, foreground, background, matcher.allow_low_quality_matches
    )


def _rpn(rpn: Any, maps: list[str]) -> RegionProposals:
    anchors = rpn.anchor_generator
    return RegionProposals(
        rpn.rpn_head,
        [cell + anchors.offset * stride for cell, stride in zip(anchors.cell_anchors, anchors.strides, strict=True)],
        _sampler(rpn, rpn.anchor_matcher),
        top_per_level=(rpn.pre_nms_topk[True], rpn.pre_nms_topk[False]),
        max_proposals=(rpn.post_nms_topk[True], rpn.post_nms_topk[False]),
        nms_thresh=rpn.nms_thresh,
        score_thresh=0.0,
        preset=dataclasses.replace(_coder(rpn, "proposal_generator"), min_size=just_above(rpn.min_box_size)),
        strides=anchors.strides,
        levels=[maps.index(name) for name in rpn.in_features],
    )


def _pooler(heads: Any, branch: str, maps: list[str]) -> PyramidRoIAlign:
    from detectron2.layers import ROIAlign
    from detectron2.modeling.poolers import ROIPooler

    pooler, path = getattr(heads, f"{branch}_pooler"), f"roi_heads.{branch}_pooler"
    require_stock(pooler, path, ROIPooler)
    require_stock(first := pooler.level_poolers[0], f"{path}.level_poolers", ROIAlign)
    preset = dataclasses.replace(
        DETECTRON2,
        aligned=first.aligned,
        sampling_ratio=first.sampling_ratio,
        canonical_scale=pooler.canonical_box_size,
        canonical_level=pooler.canonical_level,
    )
    strides = [1 / level.spatial_scale for level in pooler.level_poolers]
    levels = [maps.index(name) for name in getattr(heads, f"{branch}_in_features")]
    return PyramidRoIAlign(pooler.output_size, strides, levels=levels, preset=preset)


def _head(heads: Any, maps: dict[str, Any]) -> RoIHead:
    from detectron2.modeling import BaseKeypointRCNNHead, BaseMaskRCNNHead, FastRCNNOutputLayers

    parts: dict[str, Any] = {"box_pool": _pooler(heads, "box", list(maps))}
    for branch, stock in (("mask", BaseMaskRCNNHead), ("keypoint", BaseKeypointRCNNHead)):
        if getattr(heads, f"{branch}_on"):
            require_stock(layers := getattr(heads, f"{branch}_head"), f"roi_heads.{branch}_head", stock, ["forward"])
            parts[f"{branch}_pool"] = _pooler(heads, branch, list(maps))
            parts |= {f"{branch}_head": _Layers(layers), f"{branch}_predictor": nn.Identity()}

    is_cascade = hasattr(heads, "proposal_matchers")
    box_heads, predictors = (list(part) if is_cascade else [part] for part in (heads.box_head, heads.box_predictor))
    for predictor in predictors:
        methods = ["inference", "predict_boxes", "predict_probs"]
        require_stock(predictor, "roi_heads.box_predictor", FastRCNNOutputLayers, methods)
        if getattr(predictor, "use_sigmoid_ce", False):
            raise ValueError("cannot convert roi_heads.box_predictor.use_sigmoid_ce: roihead supports only softmax")
    presets, last = [_coder(predictor, "roi_heads.box_predictor") for predictor in predictors], predictors[-1]
    if not 0 < last.test_topk_per_image < math.inf:
        raise ValueError("cannot convert roi_heads.box_predictor.test_topk_per_image: roihead needs a limit")
    stages = [
        CascadeStage(
            box_head=box_heads[stage],
            box_predictor=predictors[stage],
            iou=heads.proposal_matchers[stage].thresholds[-2],
            coder_weights=presets[stage].coder_weights,
            preset=presets[stage],
        )
        for stage in range(1, len(predictors))
    ]
    return RoIHead(
        in_channels=maps[heads.box_in_features[0]].channels,
        num_classes=last.num_classes + 1,
        strides=[shape.stride for shape in maps.values()],
        box_head=box_heads[0],
        box_predictor=predictors[0],
        cascade=stages,
        **parts,
        sampler=_sampler(heads, heads.proposal_matcher),
        score_thresh=last.test_score_thresh,
        nms_thresh=last.test_nms_thresh,
        detections_per_img=last.test_topk_per_image,
        preset=presets[0],
    )
