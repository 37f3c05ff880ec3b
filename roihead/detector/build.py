"""Builds a whole detector around a backbone."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.rpn import RPNHead
from torchvision.ops.feature_pyramid_network import FeaturePyramidNetwork, LastLevelMaxPool

from .._files import PathLike
from .._numbers import round_up
from ..head import RoIHead, Sampler
from ..ops.presets import TORCHVISION
from .backbone import Pyramid, timm_backbone
from .designs import DESIGNS, PROPOSALS, design_backbone, design_head, design_rpn
from .model import Detector
from .necks.light import LightFPN
from .rpn import RegionProposals
from .transform import Transform

_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_WIDTH = 256
_PROPOSALS = (2000, 1000)
_MIN_SIZE_MULTIPLE = 32  # batches are padded to a multiple of this, as in torchvision, or of a coarser stride
_PROBE_SIDE = 256  # the side of the dummy image whose feature maps show the backbone's strides
# torchvision's anchors: five sizes, each 8 times its level's stride.
_NUM_ANCHOR_SIZES = 5
_MIN_ANCHOR_SIZE = 32
_MAX_ANCHOR_SIZE = 512
_ANCHOR_SIZE_PER_STRIDE = 8


def build_detector(
    backbone: nn.Module | str,
    num_classes: int,
    masks: bool = False,
    oriented: bool = False,
    *,
    pretrained: bool | PathLike = False,
    width: int | None = None,
    min_size: int | Sequence[int] = 800,
    max_size: int = 1333,
    image_mean: Sequence[float] | None = None,
    image_std: Sequence[float] | None = None,
    anchor_sizes: Sequence[float | Sequence[float]] | None = None,
    aspect_ratios: Sequence[float] = (0.5, 1.0, 2.0),
    proposals: tuple[int, int] | None = None,
    **head: Any,
) -> Detector:
    """Puts an FPN, an RPN and a `RoIHead` on a backbone. The result is called as a converted model is.

    The defaults are those of torchvision's `fasterrcnn_resnet50_fpn`. A designed model brings its own neck, RPN and
    head, and any part that you give replaces the design's. The second box stage of "medium" follows the preset, coder,
    classifier and regression loss that you give. It keeps its own layers, unless you give `cascade`.

    Args:
        backbone: "nano", "small" or "medium" for a designed model, a timm model's name, or a module that gives a
            [B, C, H, W] map or a list, a tuple or a dict of them. The pyramid has a level for each stride from 4 up,
            which is 4, 8, 16 and 32 for most.
        num_classes: the number of classes, counting the background.
        oriented: makes it an Oriented R-CNN, whose boxes have 5 numbers, as in `RoIHead`.
        pretrained: whether timm loads the backbone's published weights, or the path of a file to load them from.
        width: the pyramid's channels, and so the head's `in_channels`. By default 256, or the design's.
        min_size, max_size: an image's shorter side after resizing, and the limit on its longer side. If `min_size` has
            several values, training draws one for each image, and inference takes the last.
        image_mean, image_std: one number for each channel of the images. By default the timm model's statistics, or
            else ImageNet's.
        anchor_sizes: a size, or a list of sizes, for each level of the RPN. The RPN has the pyramid's levels and one
            more that is twice as coarse. By default a size is 8 times its level's stride. If the pyramid has fewer than
            four levels, sizes from 32 to 512 are shared out among the RPN's levels.
        proposals: how many proposals the RPN gives for an image, in training and in inference. By default 2,000
            and 1,000, or 500 and 300 for a designed model.
        head: any other arguments of `RoIHead`.
        masks: whether the head has a mask branch.
        aspect_ratios: each anchor's height over its width. Every size is used with every ratio.
    """
    for name in ("in_channels", "strides"):
        if name in head:
            raise TypeError(f"build_detector works out {name} itself")
    if "coder" in head and getattr(head["coder"], "box_width", 4) != 4:
        raise ValueError(
            "the RPN proposes boxes of 4 numbers, so the coder's box_width must be 4. Or give oriented=True"
        )
    design = DESIGNS.get(backbone) if isinstance(backbone, str) else None
    channels = 3 if image_mean is None else len(image_mean)
    weights_file = os.fspath(pretrained) if isinstance(pretrained, str | os.PathLike) else None
    neck: Callable[[list[int]], nn.Module]
    if design:
        width = width or design.width
        proposals = proposals or PROPOSALS
        design = dataclasses.replace(design, width=width)
        backbone = design_backbone(design, bool(pretrained), channels, weights_file)
        neck = functools.partial(LightFPN, width=width, fine_depth=design.fine_depth)
    else:
        width = width or _WIDTH
        proposals = proposals or _PROPOSALS
        neck = functools.partial(FeaturePyramidNetwork, out_channels=width, extra_blocks=LastLevelMaxPool())
        if isinstance(backbone, str):
            backbone = timm_backbone(backbone, bool(pretrained), channels, weights_file)
        elif pretrained:
            raise ValueError("pretrained is for a timm name. A module keeps the weights that it has")
    default_statistics = _IMAGENET | getattr(backbone, "pretrained_cfg", {})
    mean = default_statistics["mean"] if image_mean is None else image_mean
    std = default_statistics["std"] if image_std is None else image_std
    if len(mean) != len(std):
        raise ValueError(f"got {len(mean)} numbers in image_mean, but {len(std)} in image_std")

    min_sizes = [min_size] if isinstance(min_size, int) else list(min_size)
    # If `min_size` equals `max_size`, the backbone may accept only that size, so the dry run uses that size too.
    probe_side = round_up(max_size, _MIN_SIZE_MULTIPLE) if min_sizes == [max_size] else _PROBE_SIDE
    pyramid = Pyramid(backbone, (len(mean), probe_side, probe_side), neck)
    strides = pyramid.strides
    transform = Transform(min_sizes, max_size, mean, std, size_multiple=max(_MIN_SIZE_MULTIPLE, int(strides[-1])))
    rpn = _build_rpn([*strides, 2 * strides[-1]], width, anchor_sizes, aspect_ratios, proposals)
    if design:
        design_rpn(rpn, width)
        roi_heads = design_head(design, num_classes, strides, masks, oriented, head)
    else:
        roi_heads = RoIHead(width, num_classes, strides, masks=masks, oriented=oriented, **head)
    if oriented:
        rpn.make_oriented()
    return Detector(transform, pyramid, rpn, roi_heads)


def _default_anchor_sizes(strides: list[float]) -> list[list[float]]:
    """Returns the anchor sizes for each level of the RPN.

    With fewer than five levels, each level gets several sizes. The sizes then grow by a constant factor from the
    smallest of torchvision's sizes to the largest.
    """
    per_level = math.ceil(_NUM_ANCHOR_SIZES / len(strides))
    if per_level == 1:
        return [[_ANCHOR_SIZE_PER_STRIDE * stride] for stride in strides]
    count = per_level * len(strides)
    growth = _MAX_ANCHOR_SIZE / _MIN_ANCHOR_SIZE
    sizes = [_MIN_ANCHOR_SIZE * growth ** (step / (count - 1)) for step in range(count)]
    return [sizes[start : start + per_level] for start in range(0, count, per_level)]


def _build_rpn(
    strides: list[float],
    width: int,
    anchor_sizes: Sequence[float | Sequence[float]] | None,
    aspect_ratios: Sequence[float],
    proposals: tuple[int, int],
) -> RegionProposals:
    """Builds an RPN with torchvision's layers and settings."""
    if anchor_sizes is None:
        anchor_sizes = _default_anchor_sizes(strides)
    by_level = [tuple(sizes) if isinstance(sizes, Sequence) else (sizes,) for sizes in anchor_sizes]
    if len(by_level) != len(strides) or len({len(sizes) for sizes in by_level}) != 1:
        raise ValueError(f"anchor_sizes needs equally many for each of the strides {strides}, but is {anchor_sizes}")
    cell_anchors = AnchorGenerator(by_level, [tuple(aspect_ratios)] * len(strides)).cell_anchors
    return RegionProposals(
        RPNHead(width, len(cell_anchors[0])),
        cell_anchors,
        Sampler(samples_per_image=256, positive_fraction=0.5, foreground_iou=0.7, background_iou=0.3, keep_best=True),
        top_per_level=proposals,
        max_proposals=proposals,
        nms_thresh=0.7,
        score_thresh=0.0,
        preset=dataclasses.replace(TORCHVISION, coder_weights=(1.0, 1.0, 1.0, 1.0), min_size=0.001),
        strides=[int(stride) for stride in strides],
    )
