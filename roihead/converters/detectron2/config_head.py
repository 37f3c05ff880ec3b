"""Reads the sections of a YAML config that describe the RoI head."""

import dataclasses
import functools

from ...detector.backbones.resnet import Bottleneck, Stage
from ...head.layers import ConvFcLayers, Style
from ...ops import PyramidRoIAlign
from ..common import MAX_LAYERS, MAX_POOLED_SIZE, MAX_SAMPLING_RATIO, shared_resnet_stage, stage_loss_name
from ..description import HeadSpec, MaskSpec, ModuleFactory, Postprocessing, existing
from ..settings import Settings
from . import common
from .common import NORMS, Levels, MapStrides
from .point_rend import read_point_rend

# What `read_head` reads within MODEL, beside ROI_HEADS.
HEAD_SECTIONS = ("ROI_BOX_HEAD", "ROI_BOX_CASCADE_HEAD", "ROI_MASK_HEAD", "ROI_KEYPOINT_HEAD", "MASK_ON", "KEYPOINT_ON")

_HEAD_NAMES = ["StandardROIHeads", "CascadeROIHeads", "Res5ROIHeads", "RROIHeads"]
_CODER_WEIGHTS: list[float] = [10, 10, 5, 5]
_ROTATED_CODER_WEIGHTS: list[float] = [10, 10, 5, 5, 1]
_CASCADE_CODER_WEIGHTS: list[list[float]] = [[10, 10, 5, 5], [20, 20, 10, 10], [30, 30, 15, 15]]
_POINT_REND_KEYS = ("IN_FEATURES", "FC_DIM", "NUM_FC", "OUTPUT_SIDE_RESOLUTION", "POINT_HEAD_ON")


def read_head(heads: Settings, model: Settings, maps: MapStrides, res5: Stage | None, max_detections: int) -> HeadSpec:
    """Reads ROI_HEADS and the sections of its parts. `res5` is the ResNet's last stage, or None if refused."""
    name = heads.get_choice("NAME", "Res5ROIHeads", _HEAD_NAMES)
    is_c4 = name == "Res5ROIHeads"
    levels = common.read_levels(heads, "IN_FEATURES", maps)
    box = model["ROI_BOX_HEAD"]
    box_pool = _read_pooler(box, levels, is_rotated=name == "RROIHeads")

    heads.warn_in_training("PROPOSAL_APPEND_GT", supported_value=True)
    # detectron2's labels for the two ranges of IoU: background and foreground.
    heads.warn_in_training("IOU_LABELS", supported_value=[0, 1])
    iou_thresholds = heads.warn_only_section().get_floats("IOU_THRESHOLDS", [0.5], minimum=0)
    head = HeadSpec(
        num_classes=heads.get_int("NUM_CLASSES", 80),
        strides=list(maps.values())[: levels.indices[-1] + 1],
        box_pool=existing(box_pool),
        sampler=common.read_sampler(heads, str.upper, iou_thresholds, is_rpn=False),
        postprocessing=Postprocessing(
            score_thresh=heads.get_float("SCORE_THRESH_TEST", 0.05, maximum=1),
            nms_thresh=heads.get_float("NMS_THRESH_TEST", 0.5, maximum=1),
            detections_per_img=max_detections,
        ),
        pooled_level=levels.indices[0],
    )

    if is_c4:
        box.skip("NAME", "FC_DIM", "NUM_FC", "CONV_DIM", "NUM_CONV", "NORM")
        box_layers = common.AVERAGE_POOLING
        if res5 is not None:
            # detectron2 builds this stage with three bottlenecks and a stride of 2, whatever the backbone has.
            stage = dataclasses.replace(res5, blocks=3, stride=2, dilation=1, block=Bottleneck)
            head.shared_layers = shared_resnet_stage(stage)
    else:
        box_layers = _read_box_layers(box, box_pool)
    _add_box_stages(head, model, name, box_layers)

    if model.get_bool("MASK_ON", False):
        model["ROI_MASK_HEAD"].try_read(_add_masks, head, model["POINT_HEAD"], maps, levels)
    else:
        model.skip("ROI_MASK_HEAD")
    if model.get_bool("KEYPOINT_ON", False) and not is_c4:
        _add_keypoints(model["ROI_KEYPOINT_HEAD"], head, levels)
    else:
        model.skip("ROI_KEYPOINT_HEAD")
    # Every run of the PointRend project saves this section, whether or not its model uses it.
    if "point_rend" not in head.branches and "POINT_HEAD.NAME" in model:
        model.skip("POINT_HEAD")
    return head


def _read_pooler(section: Settings, levels: Levels, is_rotated: bool = False) -> PyramidRoIAlign:
    pooler_types = ["ROIAlignRotated"] if is_rotated else ["ROIAlignV2", "ROIAlign"]
    return common.make_pooler(
        size=section.get_int("POOLER_RESOLUTION", 14, maximum=MAX_POOLED_SIZE),
        sampling_ratio=section.get_int("POOLER_SAMPLING_RATIO", 0, minimum=-1, maximum=MAX_SAMPLING_RATIO),
        pooler_type=section.get_choice("POOLER_TYPE", "ROIAlignV2", pooler_types),
        levels=levels,
    )


def _read_conv_widths(section: Settings) -> list[int]:
    return [section.get_int("CONV_DIM", 256)] * section.get_int("NUM_CONV", 0, minimum=0, maximum=MAX_LAYERS)


def _read_style(section: Settings) -> Style:
    return Style(NORMS[section.get_choice("NORM", "", NORMS)])


def _read_box_layers(box: Settings, pool: PyramidRoIAlign) -> ModuleFactory:
    box.get_choice("NAME", "", ["FastRCNNConvFCHead"])
    return functools.partial(
        ConvFcLayers,
        size=pool.output_size,
        widths=_read_conv_widths(box),
        fc_widths=[box.get_int("FC_DIM", 1024)] * box.get_int("NUM_FC", 0, minimum=0, maximum=MAX_LAYERS),
        style=_read_style(box),
    )


def _add_box_stages(head: HeadSpec, model: Settings, head_name: str, layers: ModuleFactory) -> None:
    box = model["ROI_BOX_HEAD"]
    is_rotated = head_name == "RROIHeads"
    default_weights = _ROTATED_CODER_WEIGHTS if is_rotated else _CODER_WEIGHTS
    single_stage_weights = box.get_floats("BBOX_REG_WEIGHTS", default_weights, length=len(default_weights))
    if head_name == "CascadeROIHeads":
        ious, coder_weights = _read_cascade(model["ROI_BOX_CASCADE_HEAD"])
    else:
        model.skip("ROI_BOX_CASCADE_HEAD")
        ious = [0.5]  # unused, since the first stage takes its IoU from the sampler
        coder_weights = [single_stage_weights]

    box.warn_in_training("TRAIN_ON_PRED_BOXES", "USE_FED_LOSS", supported_value=False)
    for index in range(len(ious)):
        stage = common.make_box_stage(
            layers,
            num_classes=head.num_classes,
            class_agnostic=box.get_bool("CLS_AGNOSTIC_BBOX_REG", False),
            uses_sigmoid=box.get_bool("USE_SIGMOID_CE", False),
            coder_weights=coder_weights[index],
            foreground_iou=ious[index],
            regression_loss=common.read_box_loss(box, "BBOX_REG_LOSS_TYPE", "SMOOTH_L1_BETA", is_rotated),
        )
        head.stages.append(stage)
        head.loss_weights[stage_loss_name("loss_box_reg", index)] = box.get_float("BBOX_REG_LOSS_WEIGHT", 1)


def _read_cascade(cascade: Settings) -> tuple[list[float], list[list[float]]]:
    """Returns each stage's foreground IoU, and each stage's coder weights."""
    ious = cascade.get_floats("IOUS", [0.5, 0.6, 0.7])
    coder_weights = _CASCADE_CODER_WEIGHTS
    if "BBOX_REG_WEIGHTS" in cascade:
        coder_weights = [stage.get_floats("", length=4) for stage in cascade.sections("BBOX_REG_WEIGHTS")]
    if len(coder_weights) != len(ious):
        cascade.refuse("IOUS", f"BBOX_REG_WEIGHTS has {len(coder_weights)} stages")
    return ious, coder_weights


def _add_masks(mask: Settings, head: HeadSpec, point: Settings, maps: MapStrides, levels: Levels) -> None:
    name = mask.get_choice("NAME", "MaskRCNNConvUpsampleHead", ["MaskRCNNConvUpsampleHead", "PointRendMaskHead"])
    if name == "PointRendMaskHead":
        head.branches["point_rend"] = read_point_rend(mask, point, head.num_classes, maps)
        return

    mask.skip(*_POINT_REND_KEYS)
    pool = _read_pooler(mask, levels)
    is_c4 = head.shared_layers is not None
    head.mask_pool = head.box_pool if is_c4 else existing(pool)
    # detectron2 has one mask head, even in a cascade. `RoIHead` takes that head from the first stage.
    head.stages[0].masks = MaskSpec(
        conv_widths=_read_conv_widths(mask),
        upsample_width=mask.get_int("CONV_DIM", 256),
        num_masks=1 if mask.get_bool("CLS_AGNOSTIC_MASK", False) else head.num_classes,
        style=_read_style(mask),
    )


def _add_keypoints(keypoint: Settings, head: HeadSpec, levels: Levels) -> None:
    keypoint.require_default("NAME", "KRCNNConvDeconvUpsampleHead")
    keypoint.warn_in_training("MIN_KEYPOINTS_PER_IMAGE", supported_value=0)
    keypoint.warn_in_training("NORMALIZE_LOSS_BY_VISIBLE_KEYPOINTS", supported_value=True)
    head.loss_weights["loss_keypoint"] = keypoint.get_float("LOSS_WEIGHT", 1)
    head.keypoints = common.make_keypoints(
        _read_pooler(keypoint, levels),
        conv_widths=keypoint.get_ints("CONV_DIMS", [512] * 8),
        num_keypoints=keypoint.get_int("NUM_KEYPOINTS", 17),
    )
