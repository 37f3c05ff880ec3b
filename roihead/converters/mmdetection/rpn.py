"""The section `rpn_head`."""

import math

import torch
from torch import Tensor

from ...ops.presets import MMDETECTION, Preset
from ...ops.proposals import MAX_CELL_ANCHORS
from ..description import Proposer
from ..settings import Settings
from .layers import type_of
from .rotated import read_midpoints
from .stages import coder_preset, proposal_options
from .training import regression_loss, weight_of


def read_rpn(rpn: Settings, train: Settings, test: Settings) -> tuple[Proposer, dict[str, float]]:
    """And its losses' weights."""
    oriented = type_of(rpn, ["RPNHead", "OrientedRPNHead"]) != "RPNHead"
    rpn.choice("loss_cls.use_sigmoid", "loss_cls" not in rpn, [True])
    rpn.skip("num_classes", "in_channels")
    rpn.not_followed("loss_cls.type", usual="CrossEntropyLoss")
    strides, (loss, weight) = rpn.wholes("anchor_generator.strides"), regression_loss(rpn, 1 / 9, oriented)
    options = proposal_options(strides, MMDETECTION if oriented else read_coder(rpn, [1, 1, 1, 1]), train, test)
    options["regression_loss"] = loss
    if oriented:
        rpn.skip("version")  # which only says how to write a box
        options["coder"] = read_midpoints(rpn["bbox_coder"])
    widths = [rpn.whole("feat_channels", 256)] * rpn.whole("num_convs", 1, most=64)
    proposer = Proposer(widths, _cell_anchors(rpn["anchor_generator"], strides), range(len(strides)), options)
    return proposer, {"loss_objectness": weight_of(rpn.of_training("loss_cls")), "loss_rpn_box_reg": weight}


def read_coder(head: Settings, stds: list[float]) -> Preset:
    coder = head["bbox_coder"]
    type_of(coder, ["DeltaXYWHBBoxCoder"], "DeltaXYWHBBoxCoder")
    coder.usual(clip_border=True, add_ctr_clamp=False)
    coder.skip("ctr_clamp", "use_box_type")
    stds = coder.reals("target_stds", [1, 1, 1, 1] if coder.is_given else stds, 4)
    return coder_preset(coder.reals("target_means", [0, 0, 0, 0], 4, -math.inf), stds)


def _cell_anchors(anchors: Settings, strides: list[int]) -> list[Tensor]:
    type_of(anchors, ["AnchorGenerator"])
    anchors.skip("use_box_type")
    if "octave_base_scale" in anchors:
        steps = anchors.whole("scales_per_octave", most=MAX_CELL_ANCHORS)
        scales = torch.tensor([anchors.real("octave_base_scale") * 2 ** (step / steps) for step in range(steps)])
    else:
        scales = torch.tensor(anchors.reals("scales"))
    tall = torch.tensor(anchors.reals("ratios")).sqrt()
    if len(scales) * len(tall) * len(strides) > MAX_CELL_ANCHORS:
        anchors.refuse("ratios", f"with the scales and levels that passes the limit of {MAX_CELL_ANCHORS} anchors")
    shapes = torch.stack([1 / tall, tall], dim=1)[:, None] * scales[:, None]  # [ratios, scales, 2]
    halves = (shapes if anchors.flag("scale_major", True) else shapes.transpose(0, 1)).flatten(0, 1) / 2
    corners = torch.cat([-halves, halves], dim=1) + anchors.real("center_offset", 0, most=1)
    return [corners * size for size in anchors.reals("base_sizes", strides, len(strides))]
