"""Turns an upright detector into one of oriented boxes."""

import math
from collections.abc import Sequence

import torch
from torch import nn

from ..detector import Detector
from ..detector.rpn import RegionProposals
from ..head import Matcher, SmoothL1Loss
from ..head.box.oriented import OrientedCoder
from ..head.resizing import WEIGHT_STD
from ..ops import Preset

_ANCHOR_ANGLES = (-60.0, -30.0, 0.0, 30.0, 60.0, 90.0)  # checkpoints' weights depend on these
_RPN_MATCH_IOUS = (0.5, 0.3)  # of the foreground and the background. Few rotated anchors would reach the usual 0.7
_RPN_REGRESSION_WEIGHT = 4.0
_JITTERED_COPIES = 6


def make_oriented(model: Detector, anchor_elongations: Sequence[float] | None) -> None:
    """Makes the head and the RPN predict rotated boxes, in place.

    Oriented R-CNN's RPN regresses an angle from upright anchors. Its targets jump where a box is nearly upright, and
    its first proposals are squares at 45 degrees, so the head gets little foreground for hundreds of steps. With
    rotated anchors the RPN only has to choose among angles, which it learns much sooner.

    Args:
        anchor_elongations: each rotated anchor's long side over its short side, or None for Oriented R-CNN's RPN.
    """
    try:
        model.roi_heads.make_oriented()
    except ValueError as error:
        raise ValueError(f"{error}. Choose another --model") from error
    if not anchor_elongations:
        model.rpn.make_oriented()
        return
    _rotate_anchors(model.rpn, anchor_elongations)
    model.roi_heads.sampler.jittered_copies = _JITTERED_COPIES
    for stage in (model.roi_heads, *model.roi_heads.cascade):
        stage.box_loss.regression_loss = SmoothL1Loss(beta=0)


def _rotate_anchors(rpn: RegionProposals, elongations: Sequence[float]) -> None:
    """Gives each size of anchor these shapes at every angle. The last two convolutions change with them."""
    *_, objectness_layer, delta_layer = [layer for layer in rpn.head.modules() if isinstance(layer, nn.Conv2d)]
    old_anchors = torch.tensor(rpn.cell_anchors, dtype=torch.float64).view(-1, objectness_layer.out_channels, 4)
    widths, heights = (old_anchors[..., 2:] - old_anchors[..., :2]).unbind(-1)
    # Every size comes in every aspect ratio, so the anchors of the squarest ratio have each size once.
    skew = (widths[-1] / heights[-1]).log()
    is_squarest = (skew - skew[skew.abs().argmin()]).abs() < 0.05
    sides = (widths * heights).sqrt()[:, is_squarest]  # [levels, sizes]

    rpn.cell_anchors = []
    for side in sides.flatten().tolist():
        for elongation in elongations:
            half_width = side * math.sqrt(elongation) / 2
            half_height = side / math.sqrt(elongation) / 2
            rpn.cell_anchors += [-half_width, -half_height, half_width, half_height] * len(_ANCHOR_ANGLES)
    rpn.angles = list(_ANCHOR_ANGLES)
    rpn.coder = OrientedCoder(Preset(coder_weights=(1.0, 1.0, 1.0, 1.0)), as_detectron2=True)
    rpn.sampler.matcher = Matcher(*_RPN_MATCH_IOUS, keep_best=True)
    rpn.regression_loss = SmoothL1Loss(beta=0, weight=_RPN_REGRESSION_WEIGHT)

    # Each new anchor starts with the objectness of the old anchor of its size, and with deltas near zero.
    anchors_per_size = len(elongations) * len(_ANCHOR_ANGLES)
    for name, parameter in list(objectness_layer.named_parameters()):
        rows = parameter.detach()[is_squarest].repeat_interleave(anchors_per_size, dim=0)
        setattr(objectness_layer, name, nn.Parameter(rows))
    objectness_layer.out_channels = len(objectness_layer.weight)
    delta_layer.out_channels = rpn.coder.width * objectness_layer.out_channels
    delta_layer.weight = nn.Parameter(WEIGHT_STD * torch.randn(delta_layer.out_channels, *delta_layer.weight.shape[1:]))
    delta_layer.bias = nn.Parameter(torch.zeros(delta_layer.out_channels))
