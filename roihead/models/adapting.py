"""Adapts a detector to a data set: its classes, keypoints, sizes and limits."""

import math
from typing import Any

import torch
from torch import nn

from ..converters import convert
from ..detector import Detector
from ..head import (
    MaskScoring,
    SeesawClassifier,
    SmoothL1Loss,
)
from ..head.box.oriented import OrientedCoder
from ..head.branches.hybrid import MaskChain
from ..head.branches.point_rend import PointRend
from ..ops import Detections, Preset, PyramidRoIAlign
from .spec import ModelSpec


def adapt_to_dataset(source: nn.Module, plan: ModelSpec) -> Detector:
    """The model with the plan's classes, keypoints, sizes and limits. One that is ours already is changed in place."""
    model = source if isinstance(source, Detector) else convert(source)
    head, rpn, classes = model.roi_heads, model.rpn, len(plan.class_names) + 1
    if plan.oriented and not head.oriented:
        _orient(model)
    if (before := head.num_classes) != classes:
        for stage in (head, *head.cascade):
            for name in ("cls_score", "bbox_pred"):
                per_class = 1 if name == "cls_score" else head.coder.width
                _refit(
                    getattr(stage.box_predictor, name, None),
                    before,
                    classes,
                    per_class,
                    0.01 / per_class,
                    name == "cls_score",
                )
            if isinstance(stage.classifier, SeesawClassifier):
                stage.classifier.seen = torch.zeros(classes, dtype=torch.int64)
            stage.classifier.class_weights = None
        chained = [link.predictor for link in head.mask_head.stages] if isinstance(head.mask_head, MaskChain) else []
        for layers in chained or (head.mask_predictor, *(stage.mask_layers for stage in head.cascade)):
            if layers is not None:
                _refit(_last_layer(layers), before, classes, 1, 0.01)
        for branch in head.branches.values():
            if isinstance(branch, MaskScoring | PointRend):
                branch.set_classes(classes - head.background_last)
        head.num_classes = classes
    if head.num_keypoints not in (0, plan.keypoints):
        _resize(_last_layer(head.keypoint_predictor), plan.keypoints, 0.01)
        head.num_keypoints = plan.keypoints

    head.detections_per_img = max(head.detections_per_img, plan.detections)
    for name in ("top_per_level", "max_proposals"):
        setattr(rpn, name, tuple(max(limit, 3 * plan.detections) for limit in getattr(rpn, name)))
    if plan.size:
        model.transform.min_size, model.transform.max_size = [plan.size[0]], plan.size[1]
    if plan.anchor:
        factor = plan.anchor / anchor_sides(model)[0]
        rpn.cell_anchors = [factor * number for number in rpn.cell_anchors]
        for pooler in (layer for layer in head.modules() if isinstance(layer, PyramidRoIAlign)):
            pooler.level_areas = [factor**2 * area for area in pooler.level_areas]
    transform = model.transform
    transform.tile, transform.bands, transform.value_range = plan.tile, plan.bands, plan.value_range
    if plan.mean and plan.std:
        if len(plan.mean) != len(transform.image_mean):
            _take_channels(next(x for x in model.backbone.modules() if isinstance(x, nn.Conv2d)), len(plan.mean))
        transform.image_mean, transform.image_std = list(plan.mean), list(plan.std)
    return model


def _orient(model: Detector) -> None:
    """It keeps all its weights but those that refine a box."""
    from ..detector.build import orient

    head = model.roi_heads
    if len(head.output_names) > len(Detections._fields) or type(head.box_roi_pool) is not PyramidRoIAlign:
        raise ValueError(
            "only a model that finds boxes alone, by RoIAlign, can be made oriented. Choose another --model"
        )
    orient(model.rpn)
    for stage in (head, *head.cascade):
        stage.coder, stage.box_loss.regression_loss = (
            OrientedCoder(Preset(coder_weights=stage.coder.weights)),
            SmoothL1Loss(),
        )
        _resize(stage.box_predictor.bbox_pred, stage.box_predictor.bbox_pred.out_features // 4 * 5, 0.001)
    head.oriented = head.box_roi_pool.oriented = head.box_roi_pool.aligned = True
    head.output_kinds["boxes"], head.suppression = "oriented", None


def _take_channels(layer: nn.Conv2d, count: int) -> None:
    """The layer takes their mean for a grey image. Training begins by weighing them, in `weigh_bands`."""
    weight = layer.weight.detach().sum(1, keepdim=True).repeat(1, count, 1, 1) / count
    layer.weight, layer.in_channels = nn.Parameter(weight), count


def anchor_sides(model: Detector) -> list[float]:
    """Each anchor's, as that of a square of its area, from the least."""
    cells = torch.tensor(model.rpn.cell_anchors, dtype=torch.float64).view(-1, 4).tolist()
    return sorted(math.sqrt((x2 - x1) * (y2 - y1)) for x1, y1, x2, y2 in cells)


def _last_layer(module: nn.Module) -> nn.Module | None:
    return [None, *(x for x in module.modules() if isinstance(x, nn.Linear | nn.Conv2d | nn.ConvTranspose2d))][-1]


def _refit(layer: Any, before: int, classes: int, per_class: int, spread: float, always: bool = False) -> None:
    """A layer keeps its form: one output for all classes, or one for each, with or without the background."""
    if getattr(layer, "bias", None) is None:
        raise ValueError(f"the model has {before - 1} classes and the data {classes - 1}, and its predictor is its own")
    had = len(layer.bias) // per_class
    if had > 1 or always:
        _resize(layer, (classes - (before - had)) * per_class, spread)


def _resize(layer: Any, outputs: int, spread: float) -> None:
    shape = list(layer.weight.shape)
    shape[isinstance(layer, nn.ConvTranspose2d)] = outputs
    layer.weight, layer.bias = nn.Parameter(torch.randn(shape) * spread), nn.Parameter(torch.zeros(outputs))
    setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", outputs)
