"""The designed models `nano`, `small` and `medium`: each one's backbone, and the sizes of its neck and heads.

Checkpoints rebuild their model from its name, so a design that has been released cannot change.
"""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from torchvision.models.detection.rpn import RPNHead

from ..head import (
    BoxCoder,
    BoxLayers,
    CascadeStage,
    Classifier,
    KeypointLayers,
    MaskLayers,
    MaskPredictor,
    Matcher,
    QualityLoss,
    RoIHead,
    Sampler,
    SmoothL1Loss,
)
from ..head.box.cascade import later_coder
from ..head.box.layers import default_predictor
from ..head.box.oriented import OrientedCoder
from ..head.poolers import EnlargedPooler
from ..head.probe import probe
from ..head.roi_head import refuse_upright_parts
from ..ops import Preset, PyramidRoIAlign
from ..ops.single_map import FirstMap, MapPooler
from .backbone import timm_backbone
from .rpn import RegionProposals


@dataclass(frozen=True)
class Design:
    """A detector that was sized by its latency in ONNX Runtime against its AP.

    Attributes:
        backbone: timm's name of the backbone and its weights. All are under the Apache 2.0 licence.
        drops_last_stage: whether timm's last stage only widens the map for a classifier, and so is left out.
        width: the channels of the neck, and of the box head's convolution.
        fine_depth: the neck's convolutions at its finest level, where they cost most. Every other level has two.
        box_features: the outputs of each of the box head's two linear layers.
        mask_width, mask_depth: the channels and the number of the mask head's convolutions.
        keypoint_width: the channels of the keypoint head's four convolutions.
        cascade: whether a second box stage refines the first one's boxes.
    """

    backbone: str
    drops_last_stage: bool
    width: int
    fine_depth: int
    box_features: int
    mask_width: int
    mask_depth: int
    keypoint_width: int
    cascade: bool


DESIGNS = {
    "nano": Design(
        backbone="mobilenetv4_conv_small.e2400_r224_in1k",
        drops_last_stage=True,
        width=32,
        fine_depth=2,
        box_features=128,
        mask_width=32,
        mask_depth=3,
        keypoint_width=48,
        cascade=False,
    ),
    "small": Design(
        backbone="efficientnet_lite0.ra_in1k",
        drops_last_stage=False,
        width=48,
        fine_depth=1,
        box_features=256,
        mask_width=32,
        mask_depth=4,
        keypoint_width=64,
        cascade=False,
    ),
    "medium": Design(
        backbone="efficientnet_lite0.ra_in1k",
        drops_last_stage=False,
        width=64,
        fine_depth=2,
        box_features=256,
        mask_width=64,
        mask_depth=4,
        keypoint_width=96,
        cascade=True,
    ),
}

PRESET = Preset(aligned=True, box_loss_beta=0.0)
PROPOSALS = (500, 300)  # in training, and in inference
_SECOND_STAGE_IOU = 0.6
_SECOND_STAGE_CODER_WEIGHTS = (20.0, 20.0, 10.0, 10.0)
_BOX_POOL_SIZE = 7
_BOX_POOL_FACTOR = 1.3  # the box head sees an object's edges even where its proposal cuts them off
_REGRESSION_WEIGHT = 2.0
_JITTERED_COPIES = 2
_UPSAMPLED_MASK_WIDTH = 16
_KEYPOINT_DEPTH = 4


def design_backbone(design: Design, pretrained: bool, channels: int = 3, file: str | None = None) -> nn.Module:
    """Creates the design's backbone. The other arguments are those of `timm_backbone`."""
    backbone = timm_backbone(design.backbone, pretrained, channels, file)
    if design.drops_last_stage:
        stages: Any = backbone.blocks
        stages[-1] = nn.Sequential(nn.Identity())
    return backbone


def design_rpn(rpn: RegionProposals, width: int) -> None:
    """Gives an upright RPN the designs' layers and training settings, in place."""
    anchors_per_cell = len(rpn.cell_anchors) // (4 * len(rpn.strides))
    rpn.head = RPNHead(width, anchors_per_cell, conv_depth=0)
    # At the usual 0.7, most small objects would have only their one best anchor to learn from.
    rpn.sampler.matcher = Matcher(foreground_iou=0.55, background_iou=0.3, keep_best=True)
    rpn.regression_loss = SmoothL1Loss(beta=0, weight=_REGRESSION_WEIGHT)


def design_head(
    design: Design, num_classes: int, strides: Sequence[float], masks: bool, oriented: bool, given: Mapping[str, Any]
) -> RoIHead:
    """Builds the design's head. `given` are the caller's arguments of `RoIHead`, which replace the design's."""
    given = {name: part for name, part in given.items() if part is not None}
    preset = given.setdefault("preset", PRESET)
    coder = given.setdefault("coder", OrientedCoder(preset) if oriented else BoxCoder(preset))
    pool = given.setdefault("box_pool", _box_pooler(strides, preset, oriented))
    if isinstance(pool, MapPooler):
        pool = FirstMap(pool)
    pooled_shape = probe(pool, [], design.width, coder.box_width).shape
    sampler = Sampler(samples_per_image=128, positive_fraction=0.5)
    sampler.jittered_copies = _JITTERED_COPIES
    parts: dict[str, Any] = {"sampler": sampler}
    if "box_head" not in given:
        parts["box_head"] = _box_layers(design, pooled_shape)
    if "box_loss" not in given:
        regression_loss = given.pop("regression_loss", None) or _regression_loss(preset)
        if oriented:
            refuse_upright_parts(regression_loss=regression_loss)
        given["box_loss"] = QualityLoss(preset, coder=coder, regression_loss=regression_loss)
    if design.cascade and "cascade" not in given:
        parts["cascade"] = [_second_stage(design, num_classes, pooled_shape, given)]
    if masks or any(name.startswith("mask_") for name in given):
        parts["mask_head"] = MaskLayers(design.width, design.mask_width, design.mask_depth)
        if "mask_head" not in given:
            parts["mask_predictor"] = _mask_predictor(design.mask_width, num_classes)
    if given.get("num_keypoints") or "keypoint_predictor" in given:
        parts["keypoint_head"] = KeypointLayers(design.width, design.keypoint_width, _KEYPOINT_DEPTH)
    return RoIHead(design.width, num_classes, strides, oriented=oriented, **(parts | given))


def _box_pooler(strides: Sequence[float], preset: Preset, oriented: bool) -> EnlargedPooler:
    if oriented:  # as in `RoIHead`
        preset = dataclasses.replace(preset, aligned=True)
    return EnlargedPooler(PyramidRoIAlign(_BOX_POOL_SIZE, strides, preset=preset, oriented=oriented), _BOX_POOL_FACTOR)


def _box_layers(design: Design, pooled_shape: Sequence[int]) -> nn.Module:
    """Returns a convolution and two linear layers. With no padding, the convolution halves the work of both."""
    if len(pooled_shape) != 4 or min(pooled_shape[2:]) < 3:
        raise ValueError(
            f"a designed box head needs crops of at least 3 by 3, but box_pool gives {list(pooled_shape[1:])}. Give "
            "box_head too, and cascade if the design has one"
        )
    _, channels, height, width = pooled_shape
    convolution = nn.Conv2d(channels, design.width, kernel_size=3)
    in_features = design.width * (height - 2) * (width - 2)
    return nn.Sequential(convolution, nn.ReLU(inplace=True), BoxLayers(in_features, design.box_features))


def _regression_loss(preset: Preset) -> SmoothL1Loss:
    return SmoothL1Loss(preset.box_loss_beta, weight=_REGRESSION_WEIGHT)


def _second_stage(
    design: Design, num_classes: int, pooled_shape: Sequence[int], first: Mapping[str, Any]
) -> CascadeStage:
    """Makes a stage with copies of the coder, the classifier and the regression loss among the `first` one's parts."""
    preset = dataclasses.replace(first["preset"], coder_weights=_SECOND_STAGE_CODER_WEIGHTS)
    coder = later_coder(first["coder"], preset)
    box_loss = first["box_loss"]  # a custom one may have neither part
    classifier = copy.deepcopy(first.get("classifier") or getattr(box_loss, "classifier", Classifier()))
    regression_loss = copy.deepcopy(getattr(box_loss, "regression_loss", _regression_loss(preset)))
    return CascadeStage(
        _box_layers(design, pooled_shape),
        default_predictor(design.box_features, num_classes, coder, classifier, class_agnostic=True),
        _SECOND_STAGE_IOU,
        _SECOND_STAGE_CODER_WEIGHTS,
        box_loss=QualityLoss(preset, coder=coder, classifier=classifier, regression_loss=regression_loss),
        preset=preset,
        coder=coder,
    )


def _mask_predictor(width: int, num_classes: int) -> MaskPredictor:
    predictor = MaskPredictor(width, num_classes, _UPSAMPLED_MASK_WIDTH)
    # With few classes, torchvision's initial weights give logits so large that the first steps only shrink them.
    nn.init.normal_(predictor.get_parameter("mask_fcn_logits.weight"), std=0.01)
    return predictor
