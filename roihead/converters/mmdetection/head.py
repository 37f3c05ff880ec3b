"""Reads the section `roi_head`, whose type says how its parts fit together."""

import math
from collections.abc import Sequence

from ...head.box.double import DoublePooler
from ..description import HeadSpec, MaskChainSpec, NeckFactory, existing
from ..settings import Settings
from .boxes import read_box_stage, read_shared_head
from .context import read_context
from .layers import DEFAULT_NUM_CLASSES, read_type
from .masks import read_mask_head, read_mask_scoring, read_point_rend
from .poolers import Pooler, read_pooler
from .postprocessing import read_postprocessing
from .training import read_head_sampler, read_mask_loss_weight, read_stage_iou, set_loss_weight

HTC = "HybridTaskCascadeRoIHead"
SCNET = "SCNetRoIHead"
CASCADE_TYPES = ("CascadeRoIHead", HTC, SCNET)
# These heads differ from `StandardRoIHead` only in training. roihead trains them as a `StandardRoIHead`, and warns.
TYPES_WITH_OTHER_TRAINING = ("DynamicRoIHead", "PISARoIHead", "TridentRoIHead")
_SINGLE_STAGE_TYPES = (
    "StandardRoIHead",
    "OrientedStandardRoIHead",
    "DoubleHeadRoIHead",
    "MaskScoringRoIHead",
    "PointRendRoIHead",
    *TYPES_WITH_OTHER_TRAINING,
)
_MASK_HEAD_TYPES = {HTC: "HTCMaskHead", SCNET: "SCNetMaskHead"}
_MAX_STAGES = 16  # this limit keeps a typing error from asking for a huge model
_MIN_ROI_SCALE_FACTOR = 1e-3  # a factor of 0 would shrink each box to a point


def read_head(
    roi_head: Settings, train: Settings, test: Settings, is_version_2: bool
) -> tuple[HeadSpec, list[NeckFactory]]:
    """Returns the head, and the necks that must follow the model's necks to give HTC and SCNet their context.

    `train` is `train_cfg`, and `test` is `test_cfg.rcnn`. `is_version_2` says whether the config is MMDetection 2's.
    """
    head_type = read_type(roi_head, [*_SINGLE_STAGE_TYPES, *CASCADE_TYPES])
    num_stages = roi_head.get_int("num_stages", maximum=_MAX_STAGES) if head_type in CASCADE_TYPES else 1
    if head_type in TYPES_WITH_OTHER_TRAINING:
        roi_head.warn_in_training("type")
    if head_type == "TridentRoIHead":
        roi_head.skip("num_branch", "test_branch_idx")

    box_sections = _section_per_stage(roi_head, "bbox_head", num_stages)
    box_pooler = _read_shared_pooler(roi_head, "bbox_roi_extractor", num_stages)
    head = HeadSpec(
        num_classes=box_sections[0].get_int("num_classes", DEFAULT_NUM_CLASSES),
        strides=box_pooler.strides,
        box_pool=box_pooler.make,
        sampler=read_head_sampler(train),
        postprocessing=read_postprocessing(test, box_pooler.roi_align.oriented),
    )
    _add_box_stages(head, roi_head, box_sections, box_pooler, train)
    if head_type == "DoubleHeadRoIHead":
        roi_head.require_default("bbox_roi_extractor.roi_layer.type", "RoIAlign")
        scale_factor = roi_head.get_float("reg_roi_scale_factor", minimum=_MIN_ROI_SCALE_FACTOR)
        head.box_pool = existing(DoublePooler(box_pooler.roi_align, scale_factor))

    first_stage_training = train.sections("rcnn")[0]
    mask_pooler = box_pooler
    if head_type == "PointRendRoIHead":
        head.branches["point_rend"] = read_point_rend(roi_head, head.num_classes, first_stage_training, test)
        mask_weight = read_mask_loss_weight(roi_head["mask_head.loss_mask"])
        point_weight = read_mask_loss_weight(roi_head["point_head.loss_point"])
        set_loss_weight(head, "loss_mask", stage_index=0, weight=mask_weight)
        set_loss_weight(head, "loss_mask_point", stage_index=0, weight=point_weight)
    elif "mask_head" in roi_head:
        head.mask_pool = head.box_pool
        if "mask_roi_extractor" in roi_head:
            mask_pooler = _read_shared_pooler(roi_head, "mask_roi_extractor", num_stages)
            head.mask_pool = mask_pooler.make
            # Both poolers start at the finest map, so the longer list of strides covers the maps of both.
            head.strides = max(head.strides, mask_pooler.strides, key=len)
        _add_masks(head, roi_head, head_type, is_version_2)
    else:
        roi_head.skip("mask_roi_extractor")

    if head_type == "MaskScoringRoIHead":
        head.branches["scoring"] = read_mask_scoring(roi_head["mask_iou_head"], mask_pooler.roi_align, head.num_classes)
        first_stage_training.require_default("mask_thr_binary", 0.5)
    necks = []
    if head_type in (HTC, SCNET):
        necks = read_context(roi_head, head, box_pooler.roi_align, mask_pooler.roi_align)
    return head, necks


def _section_per_stage(roi_head: Settings, key: str, num_stages: int) -> list[Settings]:
    """Returns each stage's section. A single section in the config serves every stage."""
    sections = roi_head.sections(key)
    if len(sections) == 1:
        return sections * num_stages
    if len(sections) != num_stages:
        roi_head.refuse(key, f"there must be a single section, or a section for each of the {num_stages} stages")
    return sections


def _read_shared_pooler(roi_head: Settings, key: str, num_stages: int) -> Pooler:
    """Reads the extractor that all stages share."""
    first, *later = _section_per_stage(roi_head, key, num_stages)
    pooler = read_pooler(first)
    has_weights = first["roi_layer.type"].peek() != "RoIAlign" or "pre_cfg" in first
    for extractor in later:
        if extractor.get("") != first.peek() or has_weights:
            extractor.refuse("", "roihead supports only one extractor for all stages, which must have no weights")
    return pooler


def _add_box_stages(
    head: HeadSpec, roi_head: Settings, box_sections: list[Settings], pooler: Pooler, train: Settings
) -> None:
    input_size = pooler.roi_align.output_size
    if "shared_head" in roi_head:
        head.shared_layers = roi_head["shared_head"].try_read(read_shared_head)
        stride = roi_head.get_int("shared_head.stride", 2)
        input_size = [math.ceil(side / stride) for side in input_size]

    num_stages = len(box_sections)
    stage_weights = roi_head.get_floats("stage_loss_weights", [1] * num_stages, length=num_stages, minimum=0)
    for index, section in enumerate(box_sections):
        stage, loss_weights = read_box_stage(section, input_size, head.num_classes, pooler.roi_align.oriented)
        stage.foreground_iou = read_stage_iou(train, index)
        stage.loss_weight = stage_weights[index]
        head.stages.append(stage)
        for name, weight in loss_weights.items():
            set_loss_weight(head, name, index, weight)


def _add_masks(head: HeadSpec, roi_head: Settings, head_type: str, is_version_2: bool) -> None:
    num_mask_heads = 1 if head_type == SCNET else len(head.stages)
    sections = _section_per_stage(roi_head, "mask_head", num_mask_heads)
    mask_head_type = _MASK_HEAD_TYPES.get(head_type, "FCNMaskHead")
    specs = [section.try_read(read_mask_head, mask_head_type, head.num_classes) for section in sections]
    set_mask_loss_weights(head, head_type, sections)
    if head_type == HTC:
        read_htc_options(roi_head)
        # Version 2 averages the masks of all stages, and version 3 takes the last.
        chain = [spec for spec in specs if spec is not None]
        head.stages[0].masks = MaskChainSpec(chain, averages_stages=is_version_2)
    else:
        # SCNet has a single mask head, which goes to the first stage.
        for stage, spec in zip(head.stages, specs, strict=False):
            stage.masks = spec


def read_htc_options(roi_head: Settings) -> None:
    """Checks that each of HTC's mask heads feeds the next head, and makes training warn that it differs from HTC's."""
    roi_head.require_default("mask_info_flow", True)
    roi_head.warn_in_training("mask_info_flow", "interleaved")


def set_mask_loss_weights(head: HeadSpec, head_type: str, mask_heads: Sequence[Settings]) -> None:
    weights = [read_mask_loss_weight(mask_head["loss_mask"]) for mask_head in mask_heads]
    if head_type in (HTC, SCNET):
        # roihead has one mask loss for these heads, so that loss gets the sum of the stages' weights.
        head.loss_weights["loss_mask"] = weights[0] * sum(stage.loss_weight for stage in head.stages)
        return
    for index, weight in enumerate(weights):
        set_loss_weight(head, "loss_mask", index, weight)
