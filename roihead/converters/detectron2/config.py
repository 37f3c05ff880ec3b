"""Describes the R-CNN of a YAML config, which has the section MODEL."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...detector.backbones.convolutions import Deformable
from ...detector.backbones.resnet import DEPTHS, Bottleneck, ResNet, Stage, basic_block
from ...detector.necks.pyramids import FPN
from ...head.box.oriented import from_upright
from ...head.layers import Style
from ..common import suffixes
from ..description import BackboneSpec, CheckpointKeys, Description, PrecomputedProposals, RpnSpec
from ..settings import Settings
from . import common, keys
from .common import NORMS, MapStrides
from .config_head import HEAD_SECTIONS, read_head

# These keys serve neither training nor detection, or only models that another key would have to switch on.
_UNUSED_KEYS = (
    "MODEL.DEVICE",
    "MODEL.WEIGHTS",
    "MODEL.SEM_SEG_HEAD",
    "MODEL.PANOPTIC_FPN",
    "MODEL.RETINANET",
    "MODEL.IMPLICIT_POINTREND",
    "MODEL.ANCHOR_GENERATOR.ANGLES",
    "MODEL.ROI_BOX_HEAD.FED_LOSS_FREQ_WEIGHT_POWER",
    "MODEL.ROI_BOX_HEAD.FED_LOSS_NUM_CLASSES",
    "INPUT.MIN_SIZE_TRAIN_SAMPLING",
    "INPUT.MASK_FORMAT",
    "INPUT.COLOR_AUG_SSD",
    "TEST.EXPECTED_RESULTS",
    "TEST.EVAL_PERIOD",
    "TEST.KEYPOINT_OKS_SIGMAS",
    "TEST.PRECISE_BN",
    "TEST.AUG",
)
# The schedule and the augmentation, for which roihead's training has its own options.
_TRAINING_RECIPE_KEYS = ("SOLVER", "INPUT.MIN_SIZE_TRAIN", "INPUT.MAX_SIZE_TRAIN", "INPUT.RANDOM_FLIP", "INPUT.CROP")
_STAGE_NAMES = ["res2", "res3", "res4", "res5"]


@dataclass
class _Backbone:
    spec: BackboneSpec | None  # None if the section RESNETS was refused
    last_stage: Stage | None  # res5, or None if the section RESNETS was refused
    maps: MapStrides
    first_level: int  # the number in the name of the finest map: 2 for res2
    has_fpn: bool


def describe(values: Mapping[str, Any]) -> Description:
    """Returns the description of the config's model, or raises `UnsupportedSetting` with every refused key."""
    config = Settings(values, collect_errors=True)
    model = config["MODEL"]
    config.skip(*_UNUSED_KEYS)
    config.warn_in_training(*_TRAINING_RECIPE_KEYS)
    model.require_default("META_ARCHITECTURE", "GeneralizedRCNN")
    config.require_default("TEST.AUG.ENABLED", False)
    image_format = config.get_choice("INPUT.FORMAT", "BGR", common.IMAGE_FORMATS)
    mean, std = common.read_mean_and_std(model, str.upper, image_format)

    backbone = _read_backbone(model, in_channels=len(mean))
    rpn, stored_anchors = _read_proposal_generator(config, backbone.maps)
    max_detections = config.get_int("TEST.DETECTIONS_PER_IMAGE", 100)
    head = model["ROI_HEADS"].try_read(read_head, model, backbone.maps, backbone.last_stage, max_detections)
    if head is None:
        model.skip(*HEAD_SECTIONS)
    size_multiple = 32 if backbone.has_fpn else 1  # detectron2 pads for an FPN to the stride of res5
    transform = common.make_image_transform(common.read_test_sizes(config), mean, std, image_format, size_multiple)

    for section in ("MODEL", "INPUT", "TEST"):
        config[section].check_all_read()
    unsupported_training_keys = config.finish()
    assert backbone.spec is not None  # otherwise `finish` would have raised
    assert rpn is not None
    assert head is not None

    body_path = "backbone.bottom_up" if backbone.has_fpn else "backbone"
    is_cascade = model.get("ROI_HEADS.NAME", "") == "CascadeROIHeads"
    checkpoint_keys = CheckpointKeys(
        renames=[*keys.RESNET, *keys.model_renames(body_path, backbone.first_level, rpn, head, is_cascade)],
        unused=keys.UNUSED,
        older_release_renames=keys.OLDER_RELEASE_RENAMES,
        implied=common.implied_tensors(mean, std, stored_anchors),
    )
    return Description(transform, backbone.spec, rpn, head, unsupported_training_keys, checkpoint_keys)


def _read_backbone(model: Settings, in_channels: int) -> _Backbone:
    plain_name = "build_resnet_backbone"
    fpn_name = "build_resnet_fpn_backbone"
    has_fpn = model.get_choice("BACKBONE.NAME", plain_name, [plain_name, fpn_name]) == fpn_name
    stages = model["RESNETS"].try_read(_read_resnet_stages)

    necks = []
    if has_fpn:
        model.skip("RESNETS.OUT_FEATURES")
        model.require_default("FPN.FUSE_TYPE", "sum")
        output_names = model.get_choice("FPN.IN_FEATURES", _STAGE_NAMES, suffixes(_STAGE_NAMES))
        # The pyramid has a map pN of stride 2**N for each input resN, and then p6, which is pooled from p5.
        levels = [int(name.removeprefix("res")) for name in output_names] + [6]
        maps = {f"p{level}": 2**level for level in levels}
        width = model.get_int("FPN.OUT_CHANNELS", 256)
        style = Style(NORMS[model.get_choice("FPN.NORM", "", NORMS)])
        necks.append(functools.partial(FPN, width=width, levels=len(maps), style=style))
    else:
        model.skip("FPN")
        output_names = model.get_choice("RESNETS.OUT_FEATURES", ["res4"], [[name] for name in _STAGE_NAMES])
        res5_is_dilated = stages is not None and stages[-1].stride == 1
        strides = {"res2": 4, "res3": 8, "res4": 16, "res5": 16 if res5_is_dilated else 32}
        maps = {name: strides[name] for name in output_names}

    outputs = [_STAGE_NAMES.index(name) for name in output_names]
    first_level = outputs[0] + 2  # stage 0 is res2
    frozen = model.get_int("BACKBONE.FREEZE_AT", 2, minimum=-1)
    if stages is None:
        return _Backbone(spec=None, last_stage=None, maps=maps, first_level=first_level, has_fpn=has_fpn)
    stem_width = model.get_int("RESNETS.STEM_OUT_CHANNELS", 64)
    used_stages = stages[: outputs[-1] + 1]
    body = functools.partial(ResNet, used_stages, outputs, stem_width, frozen=frozen, in_channels=in_channels)
    return _Backbone(BackboneSpec(body, necks), stages[-1], maps, first_level, has_fpn)


def _read_resnet_stages(resnet: Settings) -> list[Stage]:
    norm_names = [name for name in NORMS if name]
    style = Style(NORMS[resnet.get_choice("NORM", "FrozenBN", norm_names)])
    depth = resnet.get_choice("DEPTH", 50, DEPTHS)
    has_bottlenecks = depth >= 50  # ResNet-18 and ResNet-34 have basic blocks
    groups = resnet.get_int("NUM_GROUPS", 1)
    res2_width = resnet.get_int("RES2_OUT_CHANNELS", 256, minimum=4)
    res2_inner_width = groups * resnet.get_int("WIDTH_PER_GROUP", 64)
    stride_in_1x1 = resnet.get_bool("STRIDE_IN_1X1", True)
    res5_dilation = resnet.get_int("RES5_DILATION", 1, maximum=2)
    strides = [1, 2, 2, 1 if res5_dilation == 2 else 2]
    dilations = [1, 1, 1, res5_dilation]
    deformable_conv = functools.partial(
        Deformable,
        offset_groups=resnet.get_int("DEFORM_NUM_GROUPS", 1),
        modulated=resnet.get_bool("DEFORM_MODULATED", False),
    )

    stages = []
    for index, num_blocks in enumerate(DEPTHS[depth]):
        is_deformable = has_bottlenecks and resnet.get_bool(f"DEFORM_ON_PER_STAGE.{index}", False)
        stage = Stage(
            blocks=num_blocks,
            width=res2_width * 2**index,
            inner=res2_inner_width * 2**index,
            style=style,
            stride=strides[index],
            dilation=dilations[index],
            groups=groups,
            stride_first=stride_in_1x1,
            block=Bottleneck if has_bottlenecks else basic_block,
            middle=deformable_conv if is_deformable else None,
        )
        stages.append(stage)
    resnet.skip("DEFORM_ON_PER_STAGE")
    return stages


def _read_proposal_generator(
    config: Settings, maps: MapStrides
) -> tuple[RpnSpec | PrecomputedProposals | None, list[Tensor]]:
    """Returns the source of proposals, or None if it was refused, and its anchors as a checkpoint stores them."""
    model = config["MODEL"]
    max_precomputed = config.get_int("DATASETS.PRECOMPUTED_PROPOSAL_TOPK_TEST", common.DEFAULT_PRECOMPUTED_PROPOSALS)
    model.skip("LOAD_PROPOSALS", "PROPOSAL_GENERATOR.MIN_SIZE")
    name = model.get_choice("PROPOSAL_GENERATOR.NAME", "RPN", ["RPN", "RRPN", "PrecomputedProposals"])
    if name == "PrecomputedProposals":
        model.skip("RPN", "ANCHOR_GENERATOR")
        return PrecomputedProposals(max_precomputed), []

    rpn_and_anchors = model["RPN"].try_read(_read_rpn, model, maps, name == "RRPN")
    if rpn_and_anchors is None:
        model.skip("ANCHOR_GENERATOR")
        return None, []
    return rpn_and_anchors


def _read_rpn(rpn: Settings, model: Settings, maps: MapStrides, is_rotated: bool) -> tuple[RpnSpec, list[Tensor]]:
    """Returns the RPN, and its anchors as a checkpoint stores them."""
    rpn.require_default("HEAD_NAME", "StandardRPNHead")
    rpn.warn_in_training("BOUNDARY_THRESH", supported_value=-1)
    anchors = model["ANCHOR_GENERATOR"]
    generator_name = "RotatedAnchorGenerator" if is_rotated else "DefaultAnchorGenerator"
    anchors.get_choice("NAME", "DefaultAnchorGenerator", [generator_name])
    levels = common.read_levels(rpn, "IN_FEATURES", maps)
    cell_anchors = common.read_cell_anchors(anchors, str.upper, len(levels.indices))
    offset = anchors.get_float("OFFSET", 0, maximum=1)

    angles: list[float] = []
    stored_anchors = cell_anchors
    if is_rotated:
        angles = common.read_anchor_angles(anchors, num_shapes=sum(len(level) for level in cell_anchors))
        # Each shape is repeated once for each angle, so the angle changes fastest, as in detectron2.
        angle_of_each_anchor = torch.tensor(angles).repeat(len(cell_anchors[0]))
        cell_anchors = [level.repeat_interleave(len(angles), dim=0) for level in cell_anchors]
        stored_anchors = [from_upright(level, angle_of_each_anchor) for level in cell_anchors]

    num_deltas = 5 if is_rotated else 4
    coder_weights = rpn.get_floats("BBOX_REG_WEIGHTS", [1] * num_deltas, length=num_deltas)
    min_box_size = model.get_float("PROPOSAL_GENERATOR.MIN_SIZE", 0)
    preset = common.with_min_box_size(common.coder_preset(coder_weights), min_box_size)

    # detectron2's labels for the three ranges of IoU: background, ignored and foreground.
    rpn.warn_in_training("IOU_LABELS", supported_value=[0, -1, 1])
    iou_thresholds = rpn.warn_only_section().get_floats("IOU_THRESHOLDS", [0.3, 0.7], minimum=0)
    loss_weight = rpn.get_float("LOSS_WEIGHT", 1)
    spec = RpnSpec(
        layers=rpn.get_ints("CONV_DIMS", [-1], minimum=-1),
        cell_anchors=common.shift_anchors(cell_anchors, offset, levels.strides),
        sampler=common.read_sampler(rpn, str.upper, iou_thresholds, is_rpn=True),
        top_per_level=(rpn.get_int("PRE_NMS_TOPK_TRAIN", 12000), rpn.get_int("PRE_NMS_TOPK_TEST", 6000)),
        max_proposals=(rpn.get_int("POST_NMS_TOPK_TRAIN", 2000), rpn.get_int("POST_NMS_TOPK_TEST", 1000)),
        nms_thresh=rpn.get_float("NMS_THRESH", 0.7, maximum=1),
        preset=preset,
        strides=levels.strides,
        levels=levels.indices,
        regression_loss=common.read_box_loss(rpn, "BBOX_REG_LOSS_TYPE", "SMOOTH_L1_BETA", is_rotated),
        angles=angles,
        rotated_coder=common.rotated_coder(preset, coder_weights),
        loss_weights={
            "loss_objectness": loss_weight,
            "loss_rpn_box_reg": loss_weight * rpn.get_float("BBOX_REG_LOSS_WEIGHT", 1),
        },
    )
    return spec, stored_anchors
