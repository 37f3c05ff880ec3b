"""Builds the R-CNN that a detectron2 config describes. An absent key has detectron2's default."""

import dataclasses
import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..detector import Detector, RegionProposals
from ..head import CascadeStage, KeypointPredictor, MaskPredictor, RoIHead, Sampler
from ..ops import PyramidRoIAlign
from ..ops.presets import DETECTRON2, Preset, just_above
from ..ops.proposals import MAX_CELL_ANCHORS
from .layers import (
    DEPTHS,
    Built,
    ConvFcLayers,
    FixedBatchNorm,
    Norm,
    ProposalLayers,
    ResNet,
    box_predictor,
    conv_blocks,
)
from .settings import Settings, four
from .transforms import detectron2_transform

# These serve only training, or only models that another key would have to switch on.
_IDLE = {
    "MODEL": "DEVICE WEIGHTS SEM_SEG_HEAD PANOPTIC_FPN RETINANET ANCHOR_GENERATOR.ANGLES",
    "MODEL.RESNETS": "OUT_FEATURES DEFORM_MODULATED DEFORM_NUM_GROUPS",
    "MODEL.RPN": "BOUNDARY_THRESH IOU_LABELS BBOX_REG_LOSS_TYPE BBOX_REG_LOSS_WEIGHT LOSS_WEIGHT",
    "MODEL.ROI_HEADS": "IOU_LABELS PROPOSAL_APPEND_GT",
    "MODEL.ROI_BOX_HEAD": "BBOX_REG_LOSS_TYPE BBOX_REG_LOSS_WEIGHT TRAIN_ON_PRED_BOXES USE_FED_LOSS "
    "FED_LOSS_FREQ_WEIGHT_POWER FED_LOSS_NUM_CLASSES",
    "MODEL.ROI_KEYPOINT_HEAD": "MIN_KEYPOINTS_PER_IMAGE NORMALIZE_LOSS_BY_VISIBLE_KEYPOINTS LOSS_WEIGHT",
    "INPUT": "MIN_SIZE_TRAIN MIN_SIZE_TRAIN_SAMPLING MAX_SIZE_TRAIN RANDOM_FLIP CROP MASK_FORMAT",
    "TEST": "EXPECTED_RESULTS EVAL_PERIOD KEYPOINT_OKS_SIGMAS PRECISE_BN AUG",
}
_NORMS: dict[str, Norm | None] = {
    "": None,
    "FrozenBN": lambda channels: FixedBatchNorm(channels).requires_grad_(False),
    "GN": functools.partial(nn.GroupNorm, 32),
    **dict.fromkeys(["BN", "SyncBN", "nnSyncBN", "naiveSyncBN", "naiveSyncBN_N"], nn.BatchNorm2d),
}
_CASCADE_WEIGHTS: list[list[float]] = [[10, 10, 5, 5], [20, 20, 10, 10], [30, 30, 15, 15]]


def from_config(values: Mapping[str, Any]) -> Built:
    config = Settings(values)
    if "model._target_" in config:
        config.refuse("model._target_", "a lazy config needs detectron2. Build the model and use roihead.convert")
    for section, keys in _IDLE.items():
        config[section].skip(*keys.split())
    config.only("MODEL.META_ARCHITECTURE", "GeneralizedRCNN")
    config.choice("MODEL.BACKBONE.NAME", "build_resnet_backbone", ["build_resnet_fpn_backbone"])
    config.only("MODEL.PROPOSAL_GENERATOR.NAME", "RPN")
    config.only("MODEL.LOAD_PROPOSALS", False)
    config.only("TEST.AUG.ENABLED", False)

    order = config.choice("INPUT.FORMAT", "BGR", ["BGR", "RGB", "L"])
    channels = 1 if order == "L" else 3
    mean = config.reals("MODEL.PIXEL_MEAN", [103.53, 116.28, 123.675], channels, -math.inf)
    std = config.reals("MODEL.PIXEL_STD", [1, 1, 1], channels)
    builder = _Builder(config["MODEL"], channels)
    rpn = builder.rpn()
    head = builder.head(config.whole("TEST.DETECTIONS_PER_IMAGE", 100))
    detector = Detector(detectron2_transform(config, mean, std, order == "BGR", 32), builder.backbone, rpn, head)
    for section in ("MODEL", "INPUT", "TEST"):
        config[section].check_all_read()
    implied = {"pixel_mean": torch.tensor(mean), "pixel_std": torch.tensor(std)}
    return Built(detector, builder.names, implied | builder.implied)


def _norm(section: Settings) -> Norm | None:
    return _NORMS[section.choice("NORM", "", _NORMS)]


def _resnet(model: Settings, channels: int) -> ResNet:
    net = model["RESNETS"]
    net.only("RES5_DILATION", 1)
    net.only("DEFORM_ON_PER_STAGE", [False] * 4)
    norm = _NORMS[net.choice("NORM", "FrozenBN", [name for name in _NORMS if name])]
    assert norm is not None
    return ResNet(
        depth=net.choice("DEPTH", 50, DEPTHS),
        stem_width=net.whole("STEM_OUT_CHANNELS", 64),
        out_width=net.whole("RES2_OUT_CHANNELS", 256, 4),
        group_widths=[net.whole("WIDTH_PER_GROUP", 64) << stage for stage in range(4)],
        groups=net.whole("NUM_GROUPS", 1),
        stride_first=net.flag("STRIDE_IN_1X1", True),
        norm=norm,
        frozen=model.whole("BACKBONE.FREEZE_AT", 2, -1),
        in_channels=channels,
    )


def _sampler(section: Settings, samples: int, fraction: float, overlaps: list[float], keep_best: bool) -> Sampler:
    overlaps = section.reals("IOU_THRESHOLDS", overlaps, least=0)
    return Sampler(
        samples_per_image=section.whole("BATCH_SIZE_PER_IMAGE", samples),
        positive_fraction=section.real("POSITIVE_FRACTION", fraction, most=1),
        foreground_iou=max(overlaps),
        background_iou=min(overlaps),
        keep_best=keep_best,
    )


def _per_level(anchors: Settings, key: str, default: list[float], levels: int) -> list[list[float]]:
    """One list serves every level, with or without a list around it."""
    given = anchors.raw(key, default)
    if not (isinstance(given, list) and given and isinstance(given[0], list)):
        return [anchors.reals(key, default)] * levels
    if len(given) not in (1, levels):
        anchors.refuse(key, f"it must hold one list, or one for each of the {levels} levels")
    return [anchors.reals(f"{key}.{level % len(given)}") for level in range(levels)]


def _cell_anchors(sizes: Sequence[float], ratios: Sequence[float]) -> Tensor:
    sides = [(width := math.sqrt(size**2 / ratio), width * ratio) for size in sizes for ratio in ratios]
    return torch.cat([torch.tensor(sides) / -2, torch.tensor(sides) / 2], dim=1)


class _Builder:
    """Builds each part from the section MODEL, and notes what detectron2 calls its layers."""

    def __init__(self, model: Settings, channels: int) -> None:
        self.model = model
        self.names: dict[nn.Module, str] = {}
        self.implied: dict[str, Tensor] = {}
        stages = ["res2", "res3", "res4", "res5"]
        self.first = 4 - len(model.choice("FPN.IN_FEATURES", [], [stages[first:] for first in range(4)]))
        self.width = model.whole("FPN.OUT_CHANNELS", 256)
        model.only("FPN.FUSE_TYPE", "sum")
        self.backbone = _resnet(model, channels).with_pyramid(self.first, self.width, _norm(model["FPN"]))
        for path, layer in self.backbone.body.named_modules():
            path = re.sub(r"^layer(\d)", lambda match: f"res{int(match[1]) + 1}", path, count=1)
            path = path.replace("downsample.0", "shortcut").replace("downsample.1", "shortcut.norm")
            path = re.sub(r"bn(\d)", r"conv\1.norm", path)
            self.names[layer] = f"backbone.bottom_up.{'stem.' * path.startswith('conv')}{path}"
        self._name_blocks(self.backbone.fpn.inner_blocks, "backbone.fpn_lateral", self.first + 2)
        self._name_blocks(self.backbone.fpn.layer_blocks, "backbone.fpn_output", self.first + 2)

    def _name_blocks(self, blocks: Any, prefix: str, first: int = 1) -> None:
        for number, block in enumerate(blocks, first):
            self.names |= dict(zip(block, [f"{prefix}{number}", f"{prefix}{number}.norm"], strict=False))

    def _levels(self, key: str) -> tuple[list[int], list[int]]:
        """The places of the maps that `key` lists, and their strides."""
        maps = [f"p{octave}" for octave in range(self.first + 2, 7)]
        chosen = self.model.raw(key, ["res4"])
        if chosen not in [maps[start:end] for end in range(1, len(maps) + 1) for start in range(end)]:
            self.model.refuse(key, f"it must be a run of neighbours from {maps}")
        return [maps.index(name) for name in chosen], [2 ** int(name[1]) for name in chosen]

    def rpn(self) -> RegionProposals:
        rpn, anchors = self.model["RPN"], self.model["ANCHOR_GENERATOR"]
        rpn.only("HEAD_NAME", "StandardRPNHead")
        anchors.only("NAME", "DefaultAnchorGenerator")
        levels, strides = self._levels("RPN.IN_FEATURES")
        sizes = _per_level(anchors, "SIZES", [32, 64, 128, 256, 512], len(levels))
        cells = list(map(_cell_anchors, sizes, _per_level(anchors, "ASPECT_RATIOS", [0.5, 1, 2], len(levels))))
        if len(set(map(len, cells))) > 1 or sum(map(len, cells)) > MAX_CELL_ANCHORS:
            anchors.refuse("SIZES", f"each level needs as many anchors, and the limit is {MAX_CELL_ANCHORS} in all")
        self.implied |= {f"proposal_generator.anchor_generator.cell_anchors.{i}": cell for i, cell in enumerate(cells)}

        widths = [self.width]
        for width in rpn.wholes("CONV_DIMS", [-1], least=-1):
            widths.append(width if width > 0 else widths[-1])
        layers, prefix = ProposalLayers(widths, len(cells[0])), "proposal_generator.rpn_head"
        self._name_blocks(layers.convs, f"{prefix}.conv.conv", 0)
        if len(widths) == 2:
            self.names[layers.convs.get_submodule("0.0")] = f"{prefix}.conv"
        self.names |= {layers.objectness: f"{prefix}.objectness_logits", layers.deltas: f"{prefix}.anchor_deltas"}
        preset = dataclasses.replace(
            DETECTRON2,
            coder_weights=four(rpn.reals("BBOX_REG_WEIGHTS", [1, 1, 1, 1], 4)),
            min_size=just_above(self.model.real("PROPOSAL_GENERATOR.MIN_SIZE", 0)),
            box_loss_beta=rpn.real("SMOOTH_L1_BETA", 0),
        )
        offset = anchors.real("OFFSET", 0, most=1)
        return RegionProposals(
            layers,
            [cell + offset * stride for cell, stride in zip(cells, strides, strict=True)],
            _sampler(rpn, 256, 0.5, [0.3, 0.7], keep_best=True),
            top_per_level=(rpn.whole("PRE_NMS_TOPK_TRAIN", 12000), rpn.whole("PRE_NMS_TOPK_TEST", 6000)),
            max_proposals=(rpn.whole("POST_NMS_TOPK_TRAIN", 2000), rpn.whole("POST_NMS_TOPK_TEST", 1000)),
            nms_thresh=rpn.real("NMS_THRESH", 0.7, most=1),
            score_thresh=0.0,
            preset=preset,
            strides=strides,
            levels=levels,
        )

    def head(self, detections: int) -> RoIHead:
        heads, box = self.model["ROI_HEADS"], self.model["ROI_BOX_HEAD"]
        is_cascade = heads.choice("NAME", "Res5ROIHeads", ["StandardROIHeads", "CascadeROIHeads"]) == "CascadeROIHeads"
        classes, pool = heads.whole("NUM_CLASSES", 80), self._pooler(box)
        weights, overlaps = [box.reals("BBOX_REG_WEIGHTS", _CASCADE_WEIGHTS[0], 4)], [0.5]
        if is_cascade:
            cascade = self.model["ROI_BOX_CASCADE_HEAD"]
            overlaps = cascade.reals("IOUS", [0.5, 0.6, 0.7])
            weights = _CASCADE_WEIGHTS
            if "BBOX_REG_WEIGHTS" in cascade:
                weights = [stage.reals("", count=4) for stage in cascade.sections("BBOX_REG_WEIGHTS")]
            if len(weights) != len(overlaps):
                cascade.refuse("IOUS", f"BBOX_REG_WEIGHTS has {len(weights)} stages")
        else:
            self.model.skip("ROI_BOX_CASCADE_HEAD")
        preset = dataclasses.replace(
            DETECTRON2, coder_weights=four(weights[0]), box_loss_beta=box.real("SMOOTH_L1_BETA", 0)
        )
        first, *later = (self._box_stage(pool, classes, f".{stage}" * is_cascade) for stage in range(len(weights)))
        stages = [
            CascadeStage(*layers, overlaps[stage], four(weights[stage]), preset=preset)
            for stage, layers in enumerate(later, 1)
        ]
        return RoIHead(
            self.width,
            classes + 1,
            [2 ** (self.first + 2 + level) for level in range(max(pool.levels) + 1)],
            box_pool=pool,
            box_head=first[0],
            box_predictor=first[1],
            cascade=stages,
            **self._mask_parts(classes),
            **self._keypoint_parts(),
            sampler=_sampler(heads, 512, 0.25, [0.5], keep_best=False),
            score_thresh=heads.real("SCORE_THRESH_TEST", 0.05, most=1),
            nms_thresh=heads.real("NMS_THRESH_TEST", 0.5, most=1),
            detections_per_img=detections,
            preset=preset,
        )

    def _pooler(self, section: Settings) -> PyramidRoIAlign:
        levels, strides = self._levels("ROI_HEADS.IN_FEATURES")
        preset: Preset = dataclasses.replace(
            DETECTRON2,
            aligned=section.choice("POOLER_TYPE", "ROIAlignV2", ["ROIAlignV2", "ROIAlign"]) == "ROIAlignV2",
            sampling_ratio=section.whole("POOLER_SAMPLING_RATIO", 0, -1, 64),
        )
        return PyramidRoIAlign(section.whole("POOLER_RESOLUTION", 14, most=256), strides, levels=levels, preset=preset)

    def _widths(self, section: Settings) -> list[int]:
        return [self.width] + [section.whole("CONV_DIM", 256)] * section.whole("NUM_CONV", 0, 0, 64)

    def _box_stage(self, pool: PyramidRoIAlign, classes: int, stage: str) -> tuple[nn.Module, nn.Module]:
        box = self.model["ROI_BOX_HEAD"]
        box.choice("NAME", "", ["FastRCNNConvFCHead"])
        box.only("USE_SIGMOID_CE", False)
        fc_widths = [box.whole("FC_DIM", 1024)] * box.whole("NUM_FC", 0, 0, 64)
        layers = ConvFcLayers(self._widths(box), _norm(box), pool.output_size, fc_widths)
        predictor = box_predictor(layers.out_features, classes, box.flag("CLS_AGNOSTIC_BBOX_REG", False))
        self._name_blocks(layers.convs, f"roi_heads.box_head{stage}.conv")
        self.names |= {fc: f"roi_heads.box_head{stage}.fc{number}" for number, fc in enumerate(layers.fcs, 1)}
        self.names |= {layer: f"roi_heads.box_predictor{stage}.{name}" for name, layer in predictor.named_children()}
        return layers, predictor

    def _mask_parts(self, classes: int) -> dict[str, Any]:
        mask = self.model["ROI_MASK_HEAD"]
        if not self.model.flag("MASK_ON", False):
            self.model.skip("ROI_MASK_HEAD")
            return {}
        mask.only("NAME", "MaskRCNNConvUpsampleHead")
        widths = self._widths(mask)
        layers = conv_blocks(widths, _norm(mask))
        masks = 1 if mask.flag("CLS_AGNOSTIC_MASK", False) else classes
        predictor = MaskPredictor(widths[-1], masks, mask.whole("CONV_DIM", 256))
        self._name_blocks(layers, "roi_heads.mask_head.mask_fcn")
        self.names |= {predictor[0]: "roi_heads.mask_head.deconv", predictor[2]: "roi_heads.mask_head.predictor"}
        return {"mask_pool": self._pooler(mask), "mask_head": layers, "mask_predictor": predictor}

    def _keypoint_parts(self) -> dict[str, Any]:
        keypoint = self.model["ROI_KEYPOINT_HEAD"]
        if not self.model.flag("KEYPOINT_ON", False):
            self.model.skip("ROI_KEYPOINT_HEAD")
            return {}
        keypoint.only("NAME", "KRCNNConvDeconvUpsampleHead")
        widths = [self.width, *keypoint.wholes("CONV_DIMS", [512] * 8)]
        layers, predictor = conv_blocks(widths), KeypointPredictor(widths[-1], keypoint.whole("NUM_KEYPOINTS", 17))
        self._name_blocks(layers, "roi_heads.keypoint_head.conv_fcn")
        self.names[predictor.kps_score_lowres] = "roi_heads.keypoint_head.score_lowres"
        return {"keypoint_pool": self._pooler(keypoint), "keypoint_head": layers, "keypoint_predictor": predictor}
