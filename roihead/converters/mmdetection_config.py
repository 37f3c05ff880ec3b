"""Builds the R-CNN that a config of MMDetection 2 or 3 describes. An absent key has MMDetection's default."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..detector import Detector, RegionProposals
from ..head import CascadeStage, MaskPredictor, RoIHead
from ..ops import PyramidRoIAlign
from ..ops.presets import Preset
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
from .mmdetection_stages import coder_preset, head_options, pyramid_pooler, region_proposals, stage_overlap
from .settings import Settings
from .transforms import evaluation_dataset, mmdetection_transform, type_of

_INITIAL_WEIGHTS = ("init_cfg", "pretrained")
_BOX_HEADS = {"Shared2FCBBoxHead": (0, 2), "Shared4Conv1FCBBoxHead": (4, 1), "ConvFCBBoxHead": (0, 0)}  # convs and fcs


def from_config(values: Mapping[str, Any]) -> Built:
    config = Settings(values)
    model = config["model"]
    type_of(model, ["FasterRCNN", "MaskRCNN", "CascadeRCNN", "TwoStageDetector"])
    # Early releases of version 2 have the first two beside the model, and version 3 may have the last there.
    train, test, preprocessor = (
        model[key] if key in model or key not in config else config[key]
        for key in ("train_cfg", "test_cfg", "data_preprocessor")
    )
    model.skip("train_cfg", *_INITIAL_WEIGHTS)
    for hook in config.sections("custom_hooks"):
        if str(hook["type"].peek()).endswith("RFSearchHook"):
            hook.refuse("type", "that hook changes the convolutions, which roihead does not support")
    builder = _Builder(model)
    transform = mmdetection_transform(config, preprocessor)
    detector = Detector(transform, builder.backbone, builder.rpn(train, test), builder.head(train, test))
    for section in (model, test, preprocessor):
        section.check_all_read()
    return Built(detector, builder.names)


def class_names(values: Mapping[str, Any], meta: Any, num_classes: int) -> list[str] | None:
    """By label, from a checkpoint's `meta` or else the config, if either has as many as the model."""
    stored, dataset = Settings(meta if isinstance(meta, Mapping) else None), evaluation_dataset(Settings(values))
    in_meta = (stored[key] for key in ("dataset_meta.classes", "dataset_meta.CLASSES", "CLASSES"))
    for place in (*in_meta, dataset["metainfo.classes"], dataset["classes"]):
        names = place.peek()
        names = [names] if isinstance(names, str) and not names.endswith(".txt") else names  # ("cat") lacks its comma
        if isinstance(names, list) and len(names) == num_classes - 1:
            return [*map(str, names), "background"]
    return None


def _norm(section: Settings, fixed: bool = False) -> Norm:
    """From a `norm_cfg`. With `fixed`, BatchNorm keeps its statistics in training."""
    kind = type_of(section, ["BN", "BN2d", "BatchNorm2d", "SyncBN", "MMSyncBN", "GN", "GroupNorm"], "BN")
    eps, momentum, trains = (
        section.real("eps", 1e-5),
        section.real("momentum", 0.1),
        section.flag("requires_grad", True),
    )
    if kind.startswith("G"):
        groups = section.whole("num_groups")
        return lambda channels: nn.GroupNorm(groups, channels, eps).requires_grad_(trains)
    layer = FixedBatchNorm if fixed else nn.BatchNorm2d
    return lambda channels: layer(channels, eps, momentum).requires_grad_(trains)


def _optional_norm(section: Settings) -> Norm | None:
    return _norm(section["norm_cfg"]) if "norm_cfg" in section else None


def _resnet(net: Settings) -> ResNet:
    is_grouped = type_of(net, ["ResNet", "ResNeXt"]) == "ResNeXt"
    net.skip("with_cp", "zero_init_residual", "stage_with_dcn", *_INITIAL_WEIGHTS)
    usual = {"in_channels": 3, "num_stages": 4, "strides": (1, 2, 2, 2), "dilations": (1, 1, 1, 1)}
    for key, value in (usual | {"out_indices": (0, 1, 2, 3), "deep_stem": False, "avg_down": False}).items():
        net.only(key, value)
    depth, base = net.choice("depth", None, DEPTHS), net.whole("base_channels", 64)
    groups, width = (net.whole("groups", 1), net.whole("base_width", 4)) if is_grouped else (1, base)
    return ResNet(
        depth=depth,
        stem_width=net.whole("stem_channels", base),
        out_width=base * (4 if depth >= 50 else 1),
        group_widths=[(width if groups > 1 else base) << stage for stage in range(4)],
        groups=groups,
        stride_first=net.choice("style", "pytorch", ["pytorch", "caffe"]) == "caffe",
        norm=_norm(net["norm_cfg"], fixed=net.flag("norm_eval", True)),
        frozen=net.whole("frozen_stages", -1, -1, 4) + 1,
    )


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


def _coder(head: Settings, stds: list[float]) -> Preset:
    coder, loss = head["bbox_coder"], head["loss_bbox"]
    type_of(coder, ["DeltaXYWHBBoxCoder"], "DeltaXYWHBBoxCoder")
    coder.only("clip_border", True)
    coder.only("add_ctr_clamp", False)
    coder.skip("ctr_clamp", "use_box_type")
    head.skip("loss_bbox", "reg_decoded_bbox", "in_channels", "init_cfg")
    beta = loss.real("beta", 1) if str(loss.raw("type", "")).endswith("SmoothL1Loss") else 0
    stds = coder.reals("target_stds", [1, 1, 1, 1] if coder.is_given else stds, 4)
    return coder_preset(coder.reals("target_means", [0, 0, 0, 0], 4, -math.inf), stds, beta)


class _Builder:
    """Builds each part from the section `model`, and notes what MMDetection calls its layers."""

    def __init__(self, model: Settings) -> None:
        self.model = model
        self.names: dict[nn.Module, str] = {}
        resnet, neck = _resnet(model["backbone"]), model["neck"]
        if "0" in neck:
            neck.refuse("", "roihead supports only one FPN")
        type_of(neck, ["FPN"])
        neck.skip("in_channels", "relu_before_extra_convs", "init_cfg")
        neck.choice("end_level", -1, [-1, 3])
        for key, value in {
            "add_extra_convs": False,
            "no_norm_on_lateral": False,
            "upsample_cfg.mode": "nearest",
        }.items():
            neck.only(key, value)
        first, self.width = neck.whole("start_level", 0, 0, 3), neck.whole("out_channels")
        self.levels = neck.choice("num_outs", None, [4 - first, 5 - first])
        self.backbone = resnet.with_pyramid(first, self.width, _optional_norm(neck))
        for path, layer in self.backbone.body.named_modules():
            self.names[layer] = "backbone." + (
                re.sub(r"bn(\d)", r"gn\1", path) if type(layer) is nn.GroupNorm else path
            )
        self._name_blocks(self.backbone.fpn.inner_blocks, "neck.lateral_convs")
        self._name_blocks(self.backbone.fpn.layer_blocks, "neck.fpn_convs")

    def _name_blocks(self, blocks: Any, prefix: str) -> None:
        for index, block in enumerate(blocks):
            for layer, name in zip(block, ["conv", "bn"], strict=False):
                self.names[layer] = f"{prefix}.{index}.{'gn' if type(layer) is nn.GroupNorm else name}"

    def rpn(self, train: Settings, test: Settings) -> RegionProposals:
        rpn = self.model["rpn_head"]
        type_of(rpn, ["RPNHead"])
        rpn.choice("loss_cls.use_sigmoid", "loss_cls" not in rpn, [True])
        rpn.skip("loss_cls", "num_classes")
        strides = rpn.wholes("anchor_generator.strides", count=self.levels)
        cells = _cell_anchors(rpn["anchor_generator"], strides)
        depth = rpn.whole("num_convs", 1, most=64)
        layers = ProposalLayers([self.width] + [rpn.whole("feat_channels", 256)] * depth, len(cells[0]))
        self._name_blocks(layers.convs, "rpn_head.rpn_conv")
        if depth == 1:
            self.names[layers.convs.get_submodule("0.0")] = "rpn_head.rpn_conv"
        self.names |= {layers.objectness: "rpn_head.rpn_cls", layers.deltas: "rpn_head.rpn_reg"}
        return region_proposals(layers, cells, strides, _coder(rpn, [1, 1, 1, 1]), train, test["rpn"])

    def head(self, train: Settings, test: Settings) -> RoIHead:
        head = self.model["roi_head"]
        # The last two differ from the first in training alone.
        kind = type_of(head, ["StandardRoIHead", "CascadeRoIHead", "DynamicRoIHead", "PISARoIHead"])
        head.skip(*_INITIAL_WEIGHTS)
        count = head.whole("num_stages", most=16) if kind == "CascadeRoIHead" else 1
        suffixes = [f".{stage}" * (kind == "CascadeRoIHead") for stage in range(count)]
        loss_weights = head.reals("stage_loss_weights", [1] * count, count, 0)

        def each_stage(key: str) -> list[Settings]:
            if len(sections := head.sections(key)) not in (1, count):
                head.refuse(key, f"there must be one, or one for each of the {count} stages")
            return sections * (count // len(sections))

        boxes, pool = each_stage("bbox_head"), self._pooler(each_stage("bbox_roi_extractor"))
        classes = boxes[0].whole("num_classes", 80)
        layers = [self._box_stage(box, pool, classes, suffix) for box, suffix in zip(boxes, suffixes, strict=True)]
        presets = [_coder(box, [0.1, 0.1, 0.2, 0.2]) for box in boxes]
        masks: list[nn.Sequential | None] = [None] * count
        parts: dict[str, Any] = {}
        if "mask_head" in head:
            found = [self._mask_stage(*pair, classes) for pair in zip(each_stage("mask_head"), suffixes, strict=True)]
            masks, mask_pool = list(found), self._pooler(each_stage("mask_roi_extractor"))
            parts = {"mask_pool": mask_pool, "mask_head": found[0][0], "mask_predictor": found[0][1]}
        else:
            head.skip("mask_roi_extractor")
        stages = [
            CascadeStage(
                *layers[stage],
                stage_overlap(train, stage),
                presets[stage].coder_weights,
                loss_weight=loss_weights[stage],
                mask_layers=masks[stage],
                preset=presets[stage],
            )
            for stage in range(1, count)
        ]
        used = max([pool, parts.get("mask_pool", pool)], key=lambda pooler: len(pooler.scales))
        return RoIHead(
            self.width,
            classes + 1,
            [1 / scale for scale in used.scales],
            box_pool=pool,
            box_head=layers[0][0],
            box_predictor=layers[0][1],
            cascade=stages,
            **parts,
            **head_options(train, test["rcnn"], bool(parts)),
            preset=presets[0],
        )

    def _pooler(self, extractors: list[Settings]) -> PyramidRoIAlign:
        poolers = []
        for extractor in extractors:
            type_of(extractor, ["SingleRoIExtractor"])
            extractor.skip("out_channels", "init_cfg", "roi_layer.use_torchvision")
            if len(extractor.wholes("featmap_strides")) > self.levels:
                extractor.refuse("featmap_strides", f"the neck gives only {self.levels} maps")
            type_of(extractor["roi_layer"], ["RoIAlign"])
            poolers.append(pyramid_pooler(extractor))
            if extractor.peek() != extractors[0].peek():
                extractor.refuse("", "roihead supports only one extractor for all stages")
        return poolers[0]

    def _box_stage(self, box: Settings, pool: PyramidRoIAlign, classes: int, stage: str) -> tuple[nn.Module, nn.Module]:
        convs, fcs = _BOX_HEADS[type_of(box, list(_BOX_HEADS))]
        # Other losses have their own activation.
        type_of(box["loss_cls"], ["CrossEntropyLoss"], "CrossEntropyLoss")
        box.only("loss_cls.use_sigmoid", False)
        box.choice("num_classes", 80, [classes])
        box.skip("loss_cls", "roi_feat_size")
        usual = {"with_avg_pool": False, "with_cls": True, "with_reg": True, "predict_box_type": "hbox"}
        for key, value in (usual | {f"num_{a}_{b}": 0 for a in ("cls", "reg") for b in ("convs", "fcs")}).items():
            box.only(key, value)
        for key in ("cls_predictor_cfg", "reg_predictor_cfg"):
            type_of(box[key], ["Linear"], "Linear")
        layers = ConvFcLayers(
            [self.width] + [box.whole("conv_out_channels", 256)] * box.whole("num_shared_convs", convs, 0, 64),
            _optional_norm(box),
            pool.output_size,
            [box.whole("fc_out_channels", 1024)] * box.whole("num_shared_fcs", fcs, 0, 64),
        )
        predictor = box_predictor(layers.out_features, classes, box.flag("reg_class_agnostic", False))
        prefix = f"roi_head.bbox_head{stage}"
        self._name_blocks(layers.convs, f"{prefix}.shared_convs")
        self.names |= {fc: f"{prefix}.shared_fcs.{index}" for index, fc in enumerate(layers.fcs)}
        self.names |= {predictor.cls_score: f"{prefix}.fc_cls", predictor.bbox_pred: f"{prefix}.fc_reg"}
        return layers, predictor

    def _mask_stage(self, mask: Settings, stage: str, classes: int) -> nn.Sequential:
        type_of(mask, ["FCNMaskHead"])
        type_of(mask["upsample_cfg"], ["deconv"], None if "upsample_cfg" in mask else "deconv")
        type_of(mask["predictor_cfg"], ["Conv", "Conv2d"], "Conv")
        mask.only("upsample_cfg.scale_factor", 2)
        mask.skip("loss_mask", "roi_feat_size", "in_channels", "init_cfg")
        width, size = mask.whole("conv_out_channels", 256), mask.choice("conv_kernel_size", 3, [1, 3, 5, 7])
        widths = [self.width] + [width] * mask.whole("num_convs", 4, 0, 64)
        if is_agnostic := mask.flag("class_agnostic", False):
            mask.skip("num_classes")
        layers = conv_blocks(widths, _optional_norm(mask), size)
        predictor = MaskPredictor(widths[-1], 1 if is_agnostic else mask.choice("num_classes", 80, [classes]), width)
        prefix = f"roi_head.mask_head{stage}"
        self._name_blocks(layers, f"{prefix}.convs")
        self.names |= {predictor[0]: f"{prefix}.upsample", predictor[2]: f"{prefix}.conv_logits"}
        return nn.Sequential(layers, predictor)
