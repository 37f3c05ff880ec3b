"""A whole detector from a backbone."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.rpn import RPNHead

from ..head import RoIHead, Sampler, SmoothL1Loss
from ..head.box.oriented import MidpointCoder
from ..ops.presets import TORCHVISION
from .backbone import Pyramid, timm_backbone
from .model import Detector
from .rpn import RegionProposals
from .transform import Transform

_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def build_detector(
    backbone: nn.Module | str,
    num_classes: int,
    masks: bool = False,
    oriented: bool = False,
    *,
    pretrained: bool = False,
    width: int = 256,
    min_size: int | Sequence[int] = 800,
    max_size: int = 1333,
    image_mean: Sequence[float] | None = None,
    image_std: Sequence[float] | None = None,
    anchor_sizes: Sequence[float | Sequence[float]] | None = None,
    aspect_ratios: Sequence[float] = (0.5, 1.0, 2.0),
    proposals: tuple[int, int] = (2000, 1000),
    **head: Any,
) -> Detector:
    """Puts an FPN, an RPN and a `RoIHead` on a backbone. The result is called as a converted model is.

    The defaults are those of torchvision's `fasterrcnn_resnet50_fpn`.

    Args:
        backbone: a timm model's name, or a module that gives a [B, C, H, W] map or a list, a tuple or a dict of them.
            The pyramid has a level for each stride from 4 up, which is 4, 8, 16 and 32 for most.
        num_classes: with the background.
        oriented: makes it an Oriented R-CNN, whose boxes have 5 numbers, as in `RoIHead`.
        pretrained: whether timm loads its weights.
        width: the pyramid's channels, and so the head's `in_channels`.
        min_size, max_size: an image's shorter side, and the limit on its longer one. Of several `min_size`, training
            draws one for each image, and inference takes the last.
        image_mean, image_std: for each channel of the images. By default the timm model's, or else ImageNet's.
        anchor_sizes: one or several for each level, and for one more that is twice as coarse. By default 8 times
            the level's stride. With fewer than four levels the sizes from 32 to 512 are shared out among them.
        proposals: how many the RPN gives for an image, in training and in inference.
        head: any other arguments of `RoIHead`.
    """
    if measured := head.keys() & {"in_channels", "strides"}:
        raise TypeError(f"build_detector works out {measured.pop()} itself")
    if "coder" in head and getattr(head["coder"], "box_width", 4) != 4:
        raise ValueError(
            "the RPN proposes boxes of 4 numbers, so the coder's box_width must be 4. Or give oriented=True"
        )
    if isinstance(backbone, str):
        backbone = timm_backbone(backbone, pretrained, 3 if image_mean is None else len(image_mean))
    elif pretrained:
        raise ValueError("pretrained is for a timm name. A module keeps the weights that it has")
    usual = _IMAGENET | getattr(backbone, "pretrained_cfg", {})
    mean, std = (usual[name] if given is None else given for name, given in (("mean", image_mean), ("std", image_std)))
    if len(mean) != len(std):
        raise ValueError(f"got {len(mean)} numbers in image_mean, but {len(std)} in image_std")
    least = [min_size] if isinstance(min_size, int) else list(min_size)
    side = -(-max_size // 32) * 32 if least == [max_size] else 256  # a backbone may be made for one size
    pyramid = Pyramid(backbone, (len(mean), side, side), width)
    strides = pyramid.strides
    transform = Transform(least, max_size, mean, std, max(32, int(strides[-1])))
    rpn = _rpn([*strides, 2 * strides[-1]], width, anchor_sizes, aspect_ratios, proposals)
    if oriented:
        orient(rpn)
    return Detector(
        transform, pyramid, rpn, RoIHead(width, num_classes, strides, masks=masks, oriented=oriented, **head)
    )


def orient(rpn: RegionProposals) -> None:
    """Makes an upright RPN propose by midpoint offsets. Its last layer keeps what it knows of the upright boxes."""
    layer = [layer for layer in rpn.head.modules() if isinstance(layer, nn.Conv2d)][-1]
    for name, values in list(layer.named_parameters()):
        by_anchor = values.detach().unflatten(0, (-1, 4))
        setattr(layer, name, nn.Parameter(torch.cat([by_anchor, by_anchor[:, :2] * 0], dim=1).flatten(0, 1)))
    layer.out_channels = len(layer.weight)
    # Slanted neighbours have much the same upright box, so NMS must allow more.
    rpn.coder, rpn.nms_thresh = MidpointCoder((*rpn.coder.weights, 2.0, 2.0)), 0.8
    rpn.regression_loss = SmoothL1Loss()


def _rpn(
    strides: list[float],
    width: int,
    sizes: Sequence[float | Sequence[float]] | None,
    ratios: Sequence[float],
    proposals: tuple[int, int],
) -> RegionProposals:
    if sizes is None:
        each = -(-5 // len(strides))
        steps = [32 * 16 ** (step / max(each * len(strides) - 1, 1)) for step in range(each * len(strides))]
        sizes = [8 * s for s in strides] if each == 1 else [steps[i : i + each] for i in range(0, len(steps), each)]
    by_level = [tuple(size) if isinstance(size, Sequence) else (size,) for size in sizes]
    if len(by_level) != len(strides) or len({len(size) for size in by_level}) != 1:
        raise ValueError(f"anchor_sizes needs equally many for each of the strides {strides}, but is {sizes}")
    anchors = AnchorGenerator(by_level, [tuple(ratios)] * len(strides)).cell_anchors
    preset = dataclasses.replace(TORCHVISION, coder_weights=(1.0, 1.0, 1.0, 1.0), min_size=0.001)
    sampler = Sampler(256, 0.5, 0.7, 0.3, keep_best=True)
    layers = RPNHead(width, len(anchors[0]))
    return RegionProposals(layers, anchors, sampler, proposals, proposals, 0.7, 0.0, preset, [int(s) for s in strides])
