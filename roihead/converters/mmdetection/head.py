"""The section `roi_head`: how its type puts the parts together."""

import functools
from typing import Any

from ...detector.necks.context import Semantic, WholeImage
from ...head.box.double import DoublePooler
from ...head.branches.hybrid import WithContext, WithRelay
from ...ops import PyramidRoIAlign
from ..description import Head, Part
from ..parts import as_it_is
from ..settings import Settings
from .boxes import read_box_stage, read_pooler, read_shared
from .layers import style_of, type_of
from .masks import mask_weight, read_masks, read_point_rend, read_scoring
from .necks import Neck
from .stages import head_options, mask_threshold, pyramid_pooler
from .training import stage_overlap

_HTC, _SCNET = "HybridTaskCascadeRoIHead", "SCNetRoIHead"
_CASCADES = ("CascadeRoIHead", _HTC, _SCNET)
_OTHER_IN_TRAINING = ("DynamicRoIHead", "PISARoIHead", "TridentRoIHead")
_PLAIN = (
    "StandardRoIHead",
    "OrientedStandardRoIHead",
    "DoubleHeadRoIHead",
    "MaskScoringRoIHead",
    "PointRendRoIHead",
    *_OTHER_IN_TRAINING,
)


def read_head(section: Settings, train: Settings, test: Settings, is_version_2: bool) -> tuple[Head, list[Neck]]:
    """And the necks that it needs after the model's own."""
    kind = type_of(section, [*_PLAIN, *_CASCADES])
    count = section.whole("num_stages", most=16) if kind in _CASCADES else 1
    if kind in _OTHER_IN_TRAINING:
        section.not_followed("type")
        section.skip(*["num_branch", "test_branch_idx"] * (kind == "TridentRoIHead"))
    shares, boxes = section.reals("stage_loss_weights", [1] * count, count, 0), _each(section, "bbox_head", count)
    classes, (box_pool, plain) = boxes[0].whole("num_classes", 80), _pooler(section, "bbox_roi_extractor", count)
    options = head_options(train, test, plain.oriented)
    head = Head(classes, [1 / scale for scale in plain.scales], box_pool, [], options, {})
    head.mask_threshold, size = mask_threshold(test), plain.output_size
    if "shared_head" in section:
        head.shared, stride = section["shared_head"].part(read_shared), section.whole("shared_head.stride", 2)
        size = [-(-side // stride) for side in size]
    for index, box in enumerate(boxes):
        stage, weights = read_box_stage(box, size, classes, plain.oriented)
        stage.iou, stage.weight = stage_overlap(train, index), shares[index]
        head.stages.append(stage)
        for name, weight in weights.items():
            _weigh(head, name, index, weight)
    if kind == "DoubleHeadRoIHead":
        section.only("bbox_roi_extractor.roi_layer.type", "RoIAlign")
        head.box_pool = as_it_is(DoublePooler(plain, section.real("reg_roi_scale_factor", least=1e-3)))

    for_masks = plain
    if kind == "PointRendRoIHead":
        head.branches["point_rend"] = read_point_rend(section, classes, train.sections("rcnn")[0], test)
        _weigh(head, "loss_mask", 0, mask_weight(section["mask_head"]))
        _weigh(head, "loss_mask_point", 0, mask_weight(section["point_head"], "loss_point"))
    elif "mask_head" in section:
        head.mask_pool = head.box_pool
        if "mask_roi_extractor" in section:
            head.mask_pool, for_masks = _pooler(section, "mask_roi_extractor", count)
            head.strides = max(head.strides, [1 / scale for scale in for_masks.scales], key=len)
        _masks(section, head, kind, is_version_2)
    section.skip("mask_roi_extractor" if "mask_head" not in section else "type")
    if kind == "MaskScoringRoIHead":
        head.branches["scoring"] = read_scoring(section["mask_iou_head"], for_masks, classes)
        train.sections("rcnn")[0].only("mask_thr_binary", 0.5)
    return head, _context(section, head, plain, for_masks) if kind in (_HTC, _SCNET) else []


def _each(section: Settings, key: str, count: int) -> list[Settings]:
    if len(sections := section.sections(key)) not in (1, count):
        section.refuse(key, f"there must be one, or one for each of the {count} stages")
    return sections * (count // len(sections))


def _weigh(head: Head, name: str, stage: int, weight: float) -> None:
    """The first stage's share has no other place."""
    head.loss_weights[f"{name}_{stage + 1}" if stage else name] = weight * (1 if stage else head.stages[0].weight)


def _pooler(section: Settings, key: str, count: int) -> tuple[Part, PyramidRoIAlign]:
    first, *later = _each(section, key, count)
    pooler = read_pooler(first)
    for extractor in later:
        if extractor.raw("") != first.peek() or first["roi_layer.type"].peek() != "RoIAlign" or "pre_cfg" in first:
            extractor.refuse("", "roihead supports only one extractor for all stages, and one without weights")
    return pooler


def _masks(section: Settings, head: Head, kind: str, is_version_2: bool) -> None:
    own = {_HTC: "HTCMaskHead", _SCNET: "SCNetMaskHead"}.get(kind, "FCNMaskHead")
    sections = _each(section, "mask_head", 1 if kind == _SCNET else len(head.stages))
    masks = [mask.part(read_masks, own, head.classes) for mask in sections]
    weights = [mask_weight(mask) for mask in sections]
    if kind == _HTC:
        section.only("mask_info_flow", True)
        section.not_followed("mask_info_flow", "interleaved")
        head.mask_chain, head.chain_votes = masks, is_version_2
    else:
        for stage, own_masks in zip(head.stages, masks, strict=False):
            stage.masks = own_masks
    if kind in (_HTC, _SCNET):  # whose masks have one loss here
        head.loss_weights["loss_mask"] = weights[0] * sum(stage.weight for stage in head.stages)
    else:
        for index, weight in enumerate(weights):
            _weigh(head, "loss_mask", index, weight)


def _convolutions(section: Settings, is_residual: bool) -> Part:
    style, count = style_of(section), section.whole("num_convs", 4, 0, 64)
    section.choice("conv_out_channels", 256, [section.whole("in_channels", 256)])
    section.skip("num_classes")
    if is_residual:
        return functools.partial(style.residual_blocks, convolutions=count)
    return lambda width: style.blocks(width, [width] * count)


def _context(section: Settings, head: Head, boxes: PyramidRoIAlign, masks: PyramidRoIAlign) -> list[Neck]:
    """Lets the poolers add the maps of HTC and SCNet."""
    necks: list[Neck] = []
    semantic, whole, fused = None, 0, section.raw("semantic_fusion", ["bbox", "mask"])
    if (own := section["semantic_head"]).is_given:
        is_residual = type_of(own, ["FusedSemanticHead", "SCNetSemanticHead"]) == "SCNetSemanticHead"
        layers, levels = (
            _convolutions(own, is_residual and own.flag("conv_to_res", True)),
            own.whole("num_ins", most=16),
        )
        own.not_followed("loss_seg", "loss_weight")
        own.skip("seg_scale_factor", "ignore_label")
        level = own.whole("fusion_level", least=0, most=levels - 1)
        necks.append(functools.partial(Semantic, level=level, layers=layers, style=style_of(own)))
        read_pooler(extractor := section["semantic_roi_extractor"])
        extractor.only("roi_layer.type", "RoIAlign")
        semantic = pyramid_pooler(extractor, [levels] * len(extractor.wholes("featmap_strides", count=1)))
        head.strides = [*(head.strides[0] * 2**step for step in range(levels)), 1 / semantic.scales[0]]
    section.skip("semantic_roi_extractor" if semantic is None else "type")
    if (own := section["glbctx_head"]).is_given:
        type_of(own, ["GlobalContextHead"])
        own.not_followed("loss_weight")
        if semantic is None:
            own.refuse("", "roihead supports it only beside a semantic_head")
        layers, whole = _convolutions(own, own.flag("conv_to_res", False)), len(head.strides)
        necks.append(functools.partial(WholeImage, level=whole - 2, layers=layers))
        head.strides = [*head.strides, head.strides[-2]]
    if (own := section["feat_relay_head"]).is_given:
        type_of(own, ["FeatureRelayHead"])
        own.skip("in_channels")
        shape = own.whole("out_conv_channels", 256), *[own.whole("roi_feat_size", 7)] * 2
        head.mask_relay = functools.partial(WithRelay, shape=shape, scale=own.whole("scale_factor", 2))

    def with_context(pool: Any, plain: PyramidRoIAlign, name: str) -> Any:
        if semantic is None or pool is None or name not in fused:
            return pool
        shrink = semantic.output_size[0] // plain.output_size[0]
        if [side * shrink for side in plain.output_size] != semantic.output_size:
            section.refuse("semantic_roi_extractor.roi_layer", "its size must be a multiple of each other pooler's")
        return lambda channels: WithContext(pool(channels), semantic, shrink, whole)

    head.box_pool, head.mask_pool = (
        with_context(head.box_pool, boxes, "bbox"),
        with_context(head.mask_pool, masks, "mask"),
    )
    return necks
