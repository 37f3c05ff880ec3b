"""Describes the R-CNN of a YAML config with the section MODEL."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...detector.backbones.convolutions import Deformable
from ...detector.backbones.resnet import DEPTHS, Bottleneck, ResNet, Stage, basic_block
from ...detector.necks.pyramids import FPN
from ...head.box.oriented import OrientedCoder, from_upright
from ...head.branches.point_rend import PointRend
from ...head.layers import ConvFcLayers, Style
from ...ops import PyramidRoIAlign
from ...ops.presets import DETECTRON2, just_above
from ..description import Description, Head, Masks, Part, Proposer
from ..parts import as_it_is, shared_stage
from ..settings import Settings, four
from . import keys, parts
from .parts import NORMS, Maps

# These serve only models that another key would have to switch on, or neither training nor detecting.
_IDLE = {
    "MODEL": "DEVICE WEIGHTS SEM_SEG_HEAD PANOPTIC_FPN RETINANET IMPLICIT_POINTREND ANCHOR_GENERATOR.ANGLES",
    "MODEL.ROI_BOX_HEAD": "FED_LOSS_FREQ_WEIGHT_POWER FED_LOSS_NUM_CLASSES",
    "INPUT": "MIN_SIZE_TRAIN_SAMPLING MASK_FORMAT COLOR_AUG_SSD",
    "TEST": "EXPECTED_RESULTS EVAL_PERIOD KEYPOINT_OKS_SIGMAS PRECISE_BN AUG",
}
_RECIPE = "SOLVER INPUT.MIN_SIZE_TRAIN INPUT.MAX_SIZE_TRAIN INPUT.RANDOM_FLIP INPUT.CROP"
_OF_POINT_REND = "IN_FEATURES FC_DIM NUM_FC OUTPUT_SIDE_RESOLUTION POINT_HEAD_ON"
_CASCADE_WEIGHTS: list[list[float]] = [[10, 10, 5, 5], [20, 20, 10, 10], [30, 30, 15, 15]]
_STAGES = ["res2", "res3", "res4", "res5"]


def describe(values: Mapping[str, Any]) -> Description:
    config = Settings(values, gathers=True)
    model = config["MODEL"]
    for section, idle in _IDLE.items():
        config[section].skip(*idle.split())
    config.not_followed(*_RECIPE.split())
    model.only("META_ARCHITECTURE", "GeneralizedRCNN")
    config.only("TEST.AUG.ENABLED", False)
    order = config.choice("INPUT.FORMAT", "BGR", ["BGR", "RGB", "L"])
    mean, std = parts.statistics(model, str.upper, order)

    names = "build_resnet_backbone", "build_resnet_fpn_backbone"
    has_fpn = model.choice("BACKBONE.NAME", names[0], names) == names[1]
    stages, stem = model["RESNETS"].part(_stages) or (None, 0)
    strides = [4, 8, 16, 16 if stages and stages[3].stride == 1 else 32]
    if has_fpn:
        model.skip("RESNETS.OUT_FEATURES")
        model.only("FPN.FUSE_TYPE", "sum")
        taken = model.choice("FPN.IN_FEATURES", _STAGES, [_STAGES[first:] for first in range(4)])
        maps, width = (
            {f"p{octave}": 1 << octave for octave in range(6 - len(taken), 7)},
            model.whole("FPN.OUT_CHANNELS", 256),
        )
        necks = [functools.partial(FPN, width=width, levels=len(maps), style=_style(model["FPN"]))]
    else:
        model.skip("FPN")
        taken, necks = model.choice("RESNETS.OUT_FEATURES", ["res4"], [[name] for name in _STAGES]), []
        maps = {name: strides[_STAGES.index(name)] for name in taken}
    outputs, frozen = [_STAGES.index(name) for name in taken], model.whole("BACKBONE.FREEZE_AT", 2, -1)

    kinds = "RPN", "RRPN", "PrecomputedProposals"
    rpn: Any = config.whole("DATASETS.PRECOMPUTED_PROPOSAL_TOPK_TEST", 1000), {}, []
    model.skip("LOAD_PROPOSALS", "PROPOSAL_GENERATOR.MIN_SIZE")
    if (kind := model.choice("PROPOSAL_GENERATOR.NAME", kinds[0], kinds)) != kinds[2]:
        rpn = model["RPN"].part(_rpn, model, maps, kind == "RRPN")
    if not rpn or isinstance(rpn[0], int):
        model.skip("RPN", "ANCHOR_GENERATOR")
    head = model["ROI_HEADS"].part(_head, model, maps, stages, config.whole("TEST.DETECTIONS_PER_IMAGE", 100))
    if not head:
        model.skip(
            "ROI_BOX_HEAD", "ROI_BOX_CASCADE_HEAD", "ROI_MASK_HEAD", "ROI_KEYPOINT_HEAD", "MASK_ON", "KEYPOINT_ON"
        )
    transform = parts.resizing(parts.test_sizes(config), mean, std, order, 32 if has_fpn else 1)
    for section in ("MODEL", "INPUT", "TEST"):
        config[section].check_all_read()
    unfollowed = config.finish()

    assert stages is not None
    backbone = functools.partial(ResNet, stages[: outputs[-1] + 1], outputs, stem, frozen=frozen, in_channels=len(mean))
    body, is_cascade = (
        "backbone.bottom_up" if has_fpn else "backbone",
        model.raw("ROI_HEADS.NAME", "") == "CascadeROIHeads",
    )
    renames = [*keys.RESNET, *keys.renames(body, outputs[0] + 2, rpn[0], head, is_cascade)]
    notes = renames, keys.UNUSED, unfollowed, keys.UPDATES, parts.implied(mean, std, rpn[2])
    return Description(transform, backbone, necks, rpn[0], head, rpn[1], *notes)


def _style(section: Settings) -> Style:
    return Style(NORMS[section.choice("NORM", "", NORMS)])


def _stages(net: Settings) -> tuple[list[Stage], int]:
    """And the stem's width."""
    style = Style(NORMS[net.choice("NORM", "FrozenBN", [name for name in NORMS if name])])
    depth, groups, dilation = (
        net.choice("DEPTH", 50, DEPTHS),
        net.whole("NUM_GROUPS", 1),
        net.whole("RES5_DILATION", 1, 1, 2),
    )
    options: dict[str, Any] = {
        "offset_groups": net.whole("DEFORM_NUM_GROUPS", 1),
        "modulated": net.flag("DEFORM_MODULATED", False),
    }
    deforms = [depth >= 50 and net.flag(f"DEFORM_ON_PER_STAGE.{index}", False) for index in range(4)]
    net.skip("DEFORM_ON_PER_STAGE")
    stages = [
        Stage(
            blocks,
            net.whole("RES2_OUT_CHANNELS", 256, 4) << index,
            groups * net.whole("WIDTH_PER_GROUP", 64) << index,
            style,
            (1, 2, 2, 3 - dilation)[index],
            dilation if index == 3 else 1,
            groups,
            net.flag("STRIDE_IN_1X1", True),
            block=Bottleneck if depth >= 50 else basic_block,
            middle=functools.partial(Deformable, **options) if deforms[index] else None,
        )
        for index, blocks in enumerate(DEPTHS[depth])
    ]
    return stages, net.whole("STEM_OUT_CHANNELS", 64)


def _overlaps(section: Settings, default: list[float]) -> list[float]:
    section.not_followed("IOU_LABELS", usual=[0, -1, 1] if len(default) > 1 else [0, 1])
    return section.of_training().reals("IOU_THRESHOLDS", default, least=0)


def _rpn(rpn: Settings, model: Settings, maps: Maps, oriented: bool) -> tuple[Proposer, dict[str, float], list[Tensor]]:
    """And its losses' weights, and its anchors as a checkpoint has them."""
    anchors = model["ANCHOR_GENERATOR"]
    rpn.only("HEAD_NAME", "StandardRPNHead")
    rpn.not_followed("BOUNDARY_THRESH", usual=-1)
    anchors.choice(
        "NAME", "DefaultAnchorGenerator", ["RotatedAnchorGenerator" if oriented else "DefaultAnchorGenerator"]
    )
    levels, strides = parts.levels(rpn, "IN_FEATURES", maps)
    cells, offset = parts.cell_anchors(anchors, str.upper, len(levels)), anchors.real("OFFSET", 0, most=1)
    least, weights = (
        model.real("PROPOSAL_GENERATOR.MIN_SIZE", 0),
        rpn.reals("BBOX_REG_WEIGHTS", [1] * (4 + oriented), 4 + oriented),
    )
    options: dict[str, Any] = {
        "sampler": parts.sampler(rpn, str.upper, _overlaps(rpn, [0.3, 0.7]), is_rpn=True),
        "top_per_level": (rpn.whole("PRE_NMS_TOPK_TRAIN", 12000), rpn.whole("PRE_NMS_TOPK_TEST", 6000)),
        "max_proposals": (rpn.whole("POST_NMS_TOPK_TRAIN", 2000), rpn.whole("POST_NMS_TOPK_TEST", 1000)),
        "nms_thresh": rpn.real("NMS_THRESH", 0.7, most=1),
        "score_thresh": 0.0,
        "preset": dataclasses.replace(DETECTRON2, coder_weights=four(weights[:4]), min_size=just_above(least)),
        "strides": strides,
        "regression_loss": parts.box_loss(rpn, "BBOX_REG_LOSS_TYPE", "SMOOTH_L1_BETA", oriented),
    }
    stored = cells
    if oriented:
        angles = parts.angles(anchors, sum(map(len, cells)))
        cells = [cell.repeat_interleave(len(angles), 0) for cell in cells]
        stored = [from_upright(cell, torch.tensor(angles * (len(cell) // len(angles)))) for cell in cells]
        options |= {"angles": angles, "coder": OrientedCoder(options["preset"], weights[4], as_detectron2=True)}
    moved, weight = (
        [cell + offset * step for cell, step in zip(cells, strides, strict=True)],
        rpn.real("LOSS_WEIGHT", 1),
    )
    losses = {"loss_objectness": weight, "loss_rpn_box_reg": weight * rpn.real("BBOX_REG_LOSS_WEIGHT", 1)}
    return Proposer(rpn.wholes("CONV_DIMS", [-1], least=-1), moved, levels, options), losses, stored


def _pooler(section: Settings, places: tuple[list[int], list[int]], oriented: bool = False) -> PyramidRoIAlign:
    size, ratio = section.whole("POOLER_RESOLUTION", 14, most=256), section.whole("POOLER_SAMPLING_RATIO", 0, -1, 64)
    return parts.pooler(
        size,
        ratio,
        section.choice("POOLER_TYPE", "ROIAlignV2", ["ROIAlignRotated"] if oriented else ["ROIAlignV2", "ROIAlign"]),
        places,
    )


def _widths(section: Settings) -> list[int]:
    return [section.whole("CONV_DIM", 256)] * section.whole("NUM_CONV", 0, 0, 64)


def _head(heads: Settings, model: Settings, maps: Maps, resnet: list[Stage] | None, detections: int) -> Head:
    box, cascade = model["ROI_BOX_HEAD"], model["ROI_BOX_CASCADE_HEAD"]
    kind = heads.choice("NAME", "Res5ROIHeads", ["StandardROIHeads", "CascadeROIHeads", "Res5ROIHeads", "RROIHeads"])
    oriented = kind == "RROIHeads"
    classes, places = heads.whole("NUM_CLASSES", 80), parts.levels(heads, "IN_FEATURES", maps)
    pool, weights, overlaps = (
        _pooler(box, places, oriented),
        [box.reals("BBOX_REG_WEIGHTS", _CASCADE_WEIGHTS[0] + [1] * oriented, 4 + oriented)],
        [0.5],
    )
    if kind == "CascadeROIHeads":
        overlaps, weights = cascade.reals("IOUS", [0.5, 0.6, 0.7]), _CASCADE_WEIGHTS
        if "BBOX_REG_WEIGHTS" in cascade:
            weights = [stage.reals("", count=4) for stage in cascade.sections("BBOX_REG_WEIGHTS")]
        if len(weights) != len(overlaps):
            cascade.refuse("IOUS", f"BBOX_REG_WEIGHTS has {len(weights)} stages")
    else:
        cascade.skip("")
    heads.not_followed("PROPOSAL_APPEND_GT", usual=True)
    box.not_followed("TRAIN_ON_PRED_BOXES", "USE_FED_LOSS", usual=False)
    options = {
        "sampler": parts.sampler(heads, str.upper, _overlaps(heads, [0.5]), is_rpn=False),
        "score_thresh": heads.real("SCORE_THRESH_TEST", 0.05, most=1),
        "nms_thresh": heads.real("NMS_THRESH_TEST", 0.5, most=1),
        "detections_per_img": detections,
    }
    head = Head(classes, list(maps.values())[: places[0][-1] + 1], as_it_is(pool), [], options, {}, places[0][0])
    layers = functools.partial(ConvFcLayers, size=None)
    if kind == "Res5ROIHeads":
        box.skip("NAME", "FC_DIM", "NUM_FC", "CONV_DIM", "NUM_CONV", "NORM")
        if resnet:
            head.shared = shared_stage(dataclasses.replace(resnet[3], blocks=3, stride=2, dilation=1, block=Bottleneck))
    else:
        box.choice("NAME", "", ["FastRCNNConvFCHead"])
        fc_widths = [box.whole("FC_DIM", 1024)] * box.whole("NUM_FC", 0, 0, 64)
        layers = functools.partial(
            layers, size=pool.output_size, widths=_widths(box), fc_widths=fc_widths, style=_style(box)
        )
    rules = classes, box.flag("CLS_AGNOSTIC_BBOX_REG", False), box.flag("USE_SIGMOID_CE", False)
    for index, own in enumerate(weights):
        loss = parts.box_loss(box, "BBOX_REG_LOSS_TYPE", "SMOOTH_L1_BETA", oriented)
        head.stages.append(parts.box_stage(layers, *rules, own, overlaps[index], loss))
        head.loss_weights["loss_box_reg" + f"_{index + 1}" * bool(index)] = box.real("BBOX_REG_LOSS_WEIGHT", 1)

    mask, keypoint = model["ROI_MASK_HEAD"], model["ROI_KEYPOINT_HEAD"]
    if model.flag("MASK_ON", False):
        mask.part(_masks, model, head, maps, places)
    else:
        mask.skip("")
    if model.flag("KEYPOINT_ON", False) and kind != "Res5ROIHeads":
        keypoint.only("NAME", "KRCNNConvDeconvUpsampleHead")
        keypoint.not_followed("MIN_KEYPOINTS_PER_IMAGE", usual=0)
        keypoint.not_followed("NORMALIZE_LOSS_BY_VISIBLE_KEYPOINTS", usual=True)
        head.loss_weights["loss_keypoint"] = keypoint.real("LOSS_WEIGHT", 1)
        widths, count = keypoint.wholes("CONV_DIMS", [512] * 8), keypoint.whole("NUM_KEYPOINTS", 17)
        head.keypoints = as_it_is(_pooler(keypoint, places)), widths, count
    else:
        keypoint.skip("")
    if "point_rend" not in head.branches and "POINT_HEAD.NAME" in model:  # which every run of that project saves
        model.skip("POINT_HEAD")
    return head


def _masks(mask: Settings, model: Settings, head: Head, maps: Maps, places: tuple[list[int], list[int]]) -> None:
    kinds = "MaskRCNNConvUpsampleHead", "PointRendMaskHead"
    if mask.choice("NAME", kinds[0], kinds) == kinds[1]:
        head.branches["point_rend"] = _point_rend(mask, model["POINT_HEAD"], head.classes, maps)
        return
    mask.skip(*_OF_POINT_REND.split())
    count, pool = 1 if mask.flag("CLS_AGNOSTIC_MASK", False) else head.classes, _pooler(mask, places)
    head.mask_pool = head.box_pool if head.shared else as_it_is(pool)
    head.stages[0].masks = Masks(_widths(mask), mask.whole("CONV_DIM", 256), count, _style(mask))


def _point_rend(mask: Settings, point: Settings, classes: int, maps: Maps) -> Part:
    mask.choice("POOLER_TYPE", "ROIAlignV2", [""])
    mask.choice("POINT_HEAD_ON", False, [True])
    mask.skip("NUM_CONV", "NORM", "POOLER_SAMPLING_RATIO", "CLS_AGNOSTIC_MASK")
    point.usual(NAME="StandardPointHead", CLS_AGNOSTIC_MASK=False)
    point.choice("NUM_CLASSES", 80, [classes])
    point.skip("COARSE_SEM_SEG_HEAD_NAME")
    [name] = mask.choice("IN_FEATURES", ["p2"], [[name] for name in maps])
    point.choice("IN_FEATURES", ["p2"], [[name]])
    side, points = mask.whole("OUTPUT_SIDE_RESOLUTION", 7, most=256), point.whole("SUBDIVISION_NUM_POINTS", 784)
    areas = [(side << step) ** 2 for step in range(point.whole("SUBDIVISION_STEPS", 5, 0, 8) + 1)]
    # It starts by predicting the whole of the largest size that has no more points.
    start = max([areas[0], *(area for area in areas if area <= points)])
    share, times = point.real("IMPORTANCE_SAMPLE_RATIO", 0.75, most=1), point.real("OVERSAMPLE_RATIO", 3, 1)
    width = mask.whole("CONV_DIM", 256)
    make = functools.partial(
        PointRend,
        classes=classes,
        level=list(maps).index(name),
        stride=maps[name],
        pooled=mask.whole("POOLER_RESOLUTION", 14, 2, 256),
        side=side,
        width=width,
        fc_widths=[mask.whole("FC_DIM", 1024)] * mask.whole("NUM_FC", 2, most=64),
        point_widths=[point.whole("FC_DIM", 256)] * point.whole("NUM_FC", 3, most=64),
        repeats=point.flag("COARSE_PRED_EACH_LAYER", True),
        counts=[area if area == start else points * (area > start) for area in areas],
        training_points=(point.whole("TRAIN_NUM_POINTS", 196), share, times),
    )
    return lambda channels: make(channels, narrows=channels > width)
