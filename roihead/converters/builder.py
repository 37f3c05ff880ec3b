"""Builds the detector that a description describes. Layers that are not a live model's get random weights."""

import functools
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ..detector import Detector, RegionProposals
from ..detector.necks import WithNecks
from ..detector.precomputed_proposals import GivenProposals
from ..head import CascadeStage, MaskPredictor, RoIHead
from ..head.branches.hybrid import MaskChain
from ..head.layers import DEFAULT_STYLE
from .description import (
    BoxStageSpec,
    Description,
    ExistingBackbone,
    ExistingMaskLayers,
    HeadSpec,
    MaskChainSpec,
    MaskSpec,
    RpnSpec,
)


def build(description: Description) -> Detector:
    """Returns the described detector, in training mode."""
    if isinstance(description.backbone, ExistingBackbone):
        backbone = description.backbone.module
        channels = description.backbone.channels
    else:
        backbone = WithNecks(description.backbone.body(), description.backbone.necks)
        channels = backbone.channels
    _check_parts_fit(description, num_maps=len(channels))

    rpn: nn.Module
    if isinstance(description.rpn, RpnSpec):
        rpn = _build_rpn(description.rpn, channels)
        loss_weights = description.rpn.loss_weights | description.head.loss_weights
    else:
        rpn = GivenProposals(description.rpn.max_proposals)
        loss_weights = description.head.loss_weights
    head = _build_head(description.head, channels[description.head.pooled_level])

    detector = Detector(description.transform, backbone, rpn, head)
    detector.loss_weights = tuple((name, float(weight)) for name, weight in loss_weights.items() if weight != 1)
    if description.unsupported_training_keys:
        # The detector gives its `advice` as a warning when it is trained.
        detector.advice = (
            f"training does not follow these settings of the config: {', '.join(description.unsupported_training_keys)}"
        )
    return detector


def _check_parts_fit(description: Description, num_maps: int) -> None:
    rpn = description.rpn
    head = description.head
    if len(head.strides) > num_maps:
        raise ValueError(f"the head pools {len(head.strides)} maps, but the backbone gives {num_maps}")

    rpn_is_rotated = isinstance(rpn, RpnSpec) and rpn.rotated_coder is not None
    head_is_rotated = head.stages[0].rotated_coder is not None
    is_rotated_cascade = head_is_rotated and len(head.stages) > 1
    if rpn_is_rotated != head_is_rotated or is_rotated_cascade:
        raise ValueError("oriented boxes need both an oriented RPN and an oriented head of one stage")

    if isinstance(rpn, RpnSpec) and any(level >= num_maps for level in rpn.levels):
        raise ValueError(f"the RPN has anchors for {len(rpn.levels)} maps, but the backbone gives {num_maps}")


class _RpnLayers(nn.Module):
    """Hidden convolutions, and then the objectness and the box deltas of each anchor."""

    def __init__(self, in_channels: int, hidden_widths: Sequence[int], num_anchors: int, num_deltas: int) -> None:
        super().__init__()
        widths = [in_channels]
        for width in hidden_widths:
            widths.append(width if width > 0 else widths[-1])  # -1 keeps the previous width
        self.convs = DEFAULT_STYLE.blocks(in_channels, widths[1:])
        self.objectness = nn.Conv2d(widths[-1], num_anchors, 1)
        self.deltas = nn.Conv2d(widths[-1], num_deltas * num_anchors, 1)

    def forward(self, features: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        hidden = [self.convs(level) for level in features]
        return [self.objectness(level) for level in hidden], [self.deltas(level) for level in hidden]


def _build_rpn(spec: RpnSpec, channels: Sequence[int]) -> RegionProposals:
    if isinstance(spec.layers, nn.Module):
        layers = spec.layers
    else:
        num_deltas = 4 if spec.rotated_coder is None else spec.rotated_coder.width
        layers = _RpnLayers(channels[spec.levels[0]], spec.layers, len(spec.cell_anchors[0]), num_deltas)
    return RegionProposals(
        layers,
        spec.cell_anchors,
        sampler=spec.sampler,
        top_per_level=spec.top_per_level,
        max_proposals=spec.max_proposals,
        nms_thresh=spec.nms_thresh,
        score_thresh=spec.score_thresh,
        preset=spec.preset,
        strides=spec.strides,
        levels=spec.levels,
        regression_loss=spec.regression_loss,
        coder=spec.rotated_coder,
        angles=spec.angles,
    )


def _build_head(spec: HeadSpec, channels: int) -> RoIHead:
    shared_layers = None
    roi_channels = channels
    if spec.shared_layers is not None:
        shared_layers = spec.shared_layers(channels)
        roi_channels = shared_layers.channels

    box_pool = spec.box_pool(channels)
    box_heads = [stage.layers(roi_channels) for stage in spec.stages]
    predictors = [_build_predictor(stage, box_head) for stage, box_head in zip(spec.stages, box_heads, strict=True)]
    branches = {name: make_branch(channels) for name, make_branch in spec.branches.items()}
    # `RoIHead` takes the parts of the first stage as arguments, and each later stage as a `CascadeStage`.
    first_stage = spec.stages[0]

    mask_pool = None
    mask_head = None
    mask_predictor = None
    if spec.mask_pool is not None:
        assert first_stage.masks is not None
        mask_head, mask_predictor = _build_mask_layers(first_stage.masks, roi_channels)
        mask_head = _after_shared_layers(shared_layers, mask_head)
        mask_pool = spec.mask_pool(channels)
        if spec.mask_relay is not None:
            mask_pool = spec.mask_relay(mask_pool, box_pool, box_heads[-1])

    keypoint_pool = None
    keypoint_head = None
    keypoint_predictor = None
    if spec.keypoints is not None:
        keypoint_pool = spec.keypoints.pool(channels)
        keypoint_head = spec.keypoints.head(channels)
        keypoint_predictor = spec.keypoints.predictor(channels)

    cascade = [
        _build_cascade_stage(spec.stages[index], box_heads[index], predictors[index], roi_channels)
        for index in range(1, len(spec.stages))
    ]
    head = RoIHead(
        channels,
        spec.num_classes + 1,  # the extra class is the background
        spec.strides,
        box_pool=box_pool,
        box_head=_after_shared_layers(shared_layers, box_heads[0]),
        box_predictor=predictors[0],
        cascade=cascade,
        mask_pool=mask_pool,
        mask_head=mask_head,
        mask_predictor=mask_predictor,
        keypoint_pool=keypoint_pool,
        keypoint_head=keypoint_head,
        keypoint_predictor=keypoint_predictor,
        branches=branches,
        preset=first_stage.preset,
        coder=first_stage.rotated_coder,
        classifier=first_stage.classifier,
        regression_loss=first_stage.regression_loss,
        sampler=spec.sampler,
        score_thresh=spec.postprocessing.score_thresh,
        nms_thresh=spec.postprocessing.nms_thresh,
        detections_per_img=spec.postprocessing.detections_per_img,
        nms_across_classes=spec.postprocessing.nms_across_classes,
        suppression=spec.postprocessing.suppression,
    )
    head.mask_threshold = spec.postprocessing.mask_threshold
    return head


def _after_shared_layers(shared_layers: nn.Module | None, layers: nn.Module) -> nn.Module:
    """Returns `layers` with a C4 model's shared layers in front, or unchanged for any other model."""
    if shared_layers is None:
        return layers
    # These two names are in the state-dict keys of stored checkpoints.
    return nn.Sequential(OrderedDict(shared=shared_layers, own=layers))


def _build_predictor(stage: BoxStageSpec, box_head: Any) -> nn.Module:
    if isinstance(stage.predictor, nn.Module):
        return stage.predictor
    predictor: nn.Module = stage.predictor(box_head.out_features)
    return predictor


def _build_cascade_stage(stage: BoxStageSpec, box_head: nn.Module, predictor: nn.Module, channels: int) -> CascadeStage:
    mask_layers = None
    if stage.masks is not None:
        mask_head, mask_predictor = _build_mask_layers(stage.masks, channels)
        # A live model's mask head is all in the predictor. A Sequential would add an index to its state-dict keys.
        is_one_module = isinstance(mask_head, nn.Identity)
        mask_layers = mask_predictor if is_one_module else nn.Sequential(mask_head, mask_predictor)
    return CascadeStage(
        box_head,
        predictor,
        stage.foreground_iou,
        stage.preset.coder_weights,
        loss_weight=stage.loss_weight,
        mask_layers=mask_layers,
        preset=stage.preset,
        classifier=stage.classifier,
        regression_loss=stage.regression_loss,
    )


def _build_mask_layers(
    spec: MaskSpec | ExistingMaskLayers | MaskChainSpec, channels: int
) -> tuple[nn.Module, nn.Module]:
    """Returns the mask head and the mask predictor."""
    if isinstance(spec, ExistingMaskLayers):
        return spec.head, spec.predictor
    if isinstance(spec, MaskChainSpec):
        # The chain holds its own predictors, and already returns logits.
        return _build_mask_chain(spec, channels), nn.Identity()

    if spec.is_residual:
        head = spec.style.residual_blocks(channels, len(spec.conv_widths))
    else:
        head = spec.style.blocks(channels, spec.conv_widths, spec.kernel_size)
    head_channels = spec.conv_widths[-1] if spec.conv_widths else channels
    predictor = MaskPredictor(head_channels, spec.num_masks, spec.upsample_width)
    if spec.logits_layer is not None:
        # The predictor is a Sequential whose last layer gives the logits.
        predictor[-1] = spec.logits_layer(spec.upsample_width, spec.num_masks)
    return head, predictor


def _build_mask_chain(spec: MaskChainSpec, channels: int) -> MaskChain:
    def build_stage(index: int, channels: int) -> tuple[nn.Module, nn.Module | None]:
        """Returns a stage's head, and its predictor or None if only the next stage uses its features."""
        head, predictor = _build_mask_layers(spec.stages[index], channels)
        is_last = index == len(spec.stages) - 1
        if spec.averages_stages or is_last:
            return head, predictor
        return head, None

    stages = [functools.partial(build_stage, index) for index in range(len(spec.stages))]
    return MaskChain(channels, stages, spec.stages[0].style)
