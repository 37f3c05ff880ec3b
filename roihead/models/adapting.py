"""Adapts a detector to a data set: its classes, keypoints, sizes and limits."""

import math

import torch
from torch import nn

from ..converters import convert
from ..detector import Detector
from ..detector.designs import DESIGNS
from ..head.branches.attributes import set_attributes
from ..ops import PyramidRoIAlign
from .orienting import make_oriented
from .spec import ModelSpec

# Many proposals are background or duplicates, so the RPN must give several for each detection that is wanted.
_PROPOSALS_PER_DETECTION = 3
_DESIGNED_PROPOSALS_PER_DETECTION = 2


def adapt_to_dataset(source: nn.Module, spec: ModelSpec) -> Detector:
    """Returns the model with the spec's classes, keypoints, sizes and limits. A `Detector` is changed in place."""
    model = source if isinstance(source, Detector) else convert(source)
    # The next three steps draw random weights. Reordering them would change the results of a seeded run.
    if spec.oriented and not model.roi_heads.oriented:
        make_oriented(model, spec.anchor_elongations)
    model.roi_heads.set_classes(len(spec.class_names) + 1)  # the extra class is the background
    model.roi_heads.set_keypoints(spec.keypoints)
    if spec.keypoint_visibility:
        model.roi_heads.add_keypoint_visibility()

    proposals_per_detection = _DESIGNED_PROPOSALS_PER_DETECTION if spec.source in DESIGNS else _PROPOSALS_PER_DETECTION
    _raise_limits(model, spec.detections, proposals_per_detection * spec.detections)
    if spec.lowers_detections:
        model.roi_heads.detections_per_img = spec.detections
    if spec.anchor:
        smallest_side = anchor_sides(model)[0]
        _scale_anchors(model, factor=spec.anchor / smallest_side)
    _adapt_input(model, spec)
    if spec.attributes:
        set_attributes(model.roi_heads, spec.attributes)
    model.trained_on = spec.trained_on
    model.class_thresholds = spec.thresholds_by_label(model.roi_heads.background_last)
    model.skeleton = spec.skeleton
    if spec.nms_across_classes is not None:
        model.roi_heads.nms_across_classes = spec.nms_across_classes
    return model


def anchor_sides(model: Detector) -> list[float]:
    """Returns the square root of each anchor's area, in ascending order."""
    anchors = torch.tensor(model.rpn.cell_anchors, dtype=torch.float64).view(-1, 4).tolist()
    return sorted(math.sqrt((x2 - x1) * (y2 - y1)) for x1, y1, x2, y2 in anchors)


def _raise_limits(model: Detector, detections: int, min_proposals: int) -> None:
    """Raises the model's limits, where needed, to allow this many detections and proposals in an image."""
    model.roi_heads.detections_per_img = max(model.roi_heads.detections_per_img, detections)
    model.rpn.top_per_level = tuple(max(limit, min_proposals) for limit in model.rpn.top_per_level)
    model.rpn.max_proposals = tuple(max(limit, min_proposals) for limit in model.rpn.max_proposals)


def _scale_anchors(model: Detector, factor: float) -> None:
    """Scales the anchors, and with them the box sizes at which the poolers move to the next level."""
    model.rpn.cell_anchors = [factor * coordinate for coordinate in model.rpn.cell_anchors]
    for module in model.roi_heads.modules():
        if isinstance(module, PyramidRoIAlign):
            module.level_areas = [factor**2 * area for area in module.level_areas]


def _adapt_input(model: Detector, spec: ModelSpec) -> None:
    """Sets the images' size, tiles, bands and statistics. The backbone gets an input channel for each mean."""
    transform = model.transform
    if spec.size:
        transform.min_size = [spec.size[0]]
        transform.max_size = spec.size[1]
    transform.tile = spec.tile
    transform.bands = spec.bands
    transform.value_range = spec.value_range
    if spec.mean and spec.std:
        if len(spec.mean) != len(transform.image_mean):
            first_conv = next(layer for layer in model.backbone.modules() if isinstance(layer, nn.Conv2d))
            _set_in_channels(first_conv, len(spec.mean))
        transform.image_mean = list(spec.mean)
        transform.image_std = list(spec.std)


def _set_in_channels(layer: nn.Conv2d, channels: int) -> None:
    """Gives a convolution another number of input channels, in place.

    The new layer responds to an image as the old layer would to a grey image of the channels' mean. So the pretrained
    filters stay useful, and every channel starts with an equal weight.
    """
    grey_weight = layer.weight.detach().sum(1, keepdim=True)
    layer.weight = nn.Parameter(grey_weight.repeat(1, channels, 1, 1) / channels)
    layer.in_channels = channels
