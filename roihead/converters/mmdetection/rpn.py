"""Reads the section `rpn_head`, and the parts of `train_cfg` and `test_cfg` that go with it."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ...ops.presets import MMDETECTION, Preset, just_above
from ...ops.proposals import MAX_CELL_ANCHORS
from ..common import MAX_LAYERS
from ..description import PrecomputedProposals, RpnSpec
from ..settings import Settings
from .coders import read_coder, read_midpoint_coder
from .layers import read_type
from .postprocessing import read_nms_threshold
from .training import read_loss_weight, read_regression_loss, read_rpn_sampler

PRECOMPUTED_PROPOSALS = PrecomputedProposals(max_proposals=2000)  # MMDetection itself has no limit
_NO_LIMIT = 2**31 - 1  # the largest int32


def read_rpn(rpn: Settings, train: Settings, test: Settings) -> RpnSpec:
    """Reads a config's RPN. `train` is `train_cfg`, and `test` is `test_cfg.rpn`."""
    is_rotated = read_type(rpn, ["RPNHead", "OrientedRPNHead"]) == "OrientedRPNHead"
    rpn.skip("num_classes", "in_channels")
    strides = rpn.get_ints("anchor_generator.strides")
    rotated_coder = None
    if is_rotated:
        rpn.skip("version")  # `version` only says how a box is written
        preset = MMDETECTION
        rotated_coder = read_midpoint_coder(rpn["bbox_coder"])
    else:
        preset = read_coder(rpn["bbox_coder"], stds_if_absent=[1, 1, 1, 1])

    widths = [rpn.get_int("feat_channels", 256)] * rpn.get_int("num_convs", 1, maximum=MAX_LAYERS)
    cell_anchors = _read_cell_anchors(rpn["anchor_generator"], strides)
    spec = make_rpn(widths, cell_anchors, strides, preset, train, test)
    spec.rotated_coder = rotated_coder
    read_rpn_losses(rpn, spec)
    return spec


def read_rpn_losses(rpn: Settings, spec: RpnSpec) -> None:
    """Reads the RPN's two losses into `spec`."""
    # An RPN without `loss_cls` uses a sigmoid, but a `loss_cls` without `use_sigmoid` uses a softmax.
    uses_sigmoid_by_default = "loss_cls" not in rpn
    rpn.get_choice("loss_cls.use_sigmoid", uses_sigmoid_by_default, [True])
    rpn.warn_in_training("loss_cls.type", supported_value="CrossEntropyLoss")
    is_rotated = spec.rotated_coder is not None
    spec.regression_loss, box_weight = read_regression_loss(rpn, beta_if_absent=1 / 9, is_rotated=is_rotated)
    spec.loss_weights = {"loss_objectness": read_loss_weight(rpn["loss_cls"]), "loss_rpn_box_reg": box_weight}


def make_rpn(
    layers: nn.Module | Sequence[int],
    cell_anchors: Sequence[Tensor],
    strides: Sequence[int],
    preset: Preset,
    train: Settings,
    test: Settings,
) -> RpnSpec:
    """Returns an RPN, with the sampler and limits from `train` (`train_cfg`) and `test` (`test_cfg.rpn`)."""
    read_type(test["nms"], ["nms"], "nms")
    test.require_default("nms_across_levels", False)
    test.require_default("nms.class_agnostic", False)
    test_top_per_level = test.get_int("nms_pre", -1, minimum=-1)
    test_max_proposals = test.get_int(test.first_present("max_per_img", "max_num", "nms_post"))
    nms_thresh = read_nms_threshold(test, default=0.7)
    min_box_size = test.get_float("min_bbox_size", -1, minimum=-1)

    proposals = train["rpn_proposal"]
    train_top_per_level = proposals.get_int("nms_pre", test_top_per_level, minimum=-1)
    limit_key = "max_per_img" if "max_per_img" in proposals else "max_num"
    train_max_proposals = proposals.get_int(limit_key, test_max_proposals)
    proposals.skip("nms.type", "nms_across_levels", "nms_post")
    proposals.warn_in_training("nms.iou_threshold", "nms_thr", supported_value=nms_thresh)
    proposals.warn_in_training("min_bbox_size", supported_value=min_box_size)

    # MMDetection keeps the boxes that are strictly larger, or all boxes if the size is negative.
    min_size = just_above(min_box_size) if min_box_size >= 0 else 0
    return RpnSpec(
        layers=layers,
        cell_anchors=cell_anchors,
        sampler=read_rpn_sampler(train),
        top_per_level=(_unlimited_unless_positive(train_top_per_level), _unlimited_unless_positive(test_top_per_level)),
        max_proposals=(train_max_proposals, test_max_proposals),
        nms_thresh=nms_thresh,
        preset=dataclasses.replace(preset, min_size=min_size),
        strides=strides,
        levels=range(len(strides)),
    )


def _unlimited_unless_positive(limit: int) -> int:
    return limit if limit > 0 else _NO_LIMIT


def _read_cell_anchors(anchors: Settings, strides: list[int]) -> list[Tensor]:
    """Returns each level's anchors [A, 4] in its top left cell."""
    read_type(anchors, ["AnchorGenerator"])
    anchors.skip("use_box_type")
    if "octave_base_scale" in anchors:
        steps = anchors.get_int("scales_per_octave", maximum=MAX_CELL_ANCHORS)
        base_scale = anchors.get_float("octave_base_scale")
        scales = torch.tensor([base_scale * 2 ** (step / steps) for step in range(steps)])
    else:
        scales = torch.tensor(anchors.get_floats("scales"))
    ratios = torch.tensor(anchors.get_floats("ratios"))
    if len(scales) * len(ratios) * len(strides) > MAX_CELL_ANCHORS:
        anchors.refuse("ratios", f"the number of ratios times scales times levels must be at most {MAX_CELL_ANCHORS}")

    # A ratio is height / width, so a box of area 1 has the height sqrt(ratio).
    heights = ratios.sqrt()
    unit_shapes = torch.stack([1 / heights, heights], dim=1)  # [ratios, 2]: widths and heights of area 1
    shapes = unit_shapes[:, None] * scales[:, None]  # [ratios, scales, 2]
    if not anchors.get_bool("scale_major", True):
        shapes = shapes.transpose(0, 1)
    half_shapes = shapes.flatten(0, 1) / 2
    boxes = torch.cat([-half_shapes, half_shapes], dim=1) + anchors.get_float("center_offset", 0, maximum=1)
    return [boxes * size for size in anchors.get_floats("base_sizes", strides, length=len(strides))]
