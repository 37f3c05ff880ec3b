"""torchvision's R-CNNs. Every setting is read from the model, and any part with behaviour of its own is refused."""

import copy
import dataclasses
import math
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection import _utils, anchor_utils, generalized_rcnn, roi_heads, rpn, transform
from torchvision.ops import MultiScaleRoIAlign, box_iou

from .. import ops
from ..detector import Detector, RegionProposals, Transform
from ..head import RoIHead, Sampler
from ..head.probe import dry_run, probe
from ..ops.presets import TORCHVISION, Preset
from ..ops.pyramid import guess_octave
from .live import require_stock, take_mode
from .settings import four

# The parts that our code replaces, with the class whose behaviour it reproduces.
_REPLACED: dict[str, type] = {
    "": generalized_rcnn.GeneralizedRCNN,
    "transform": transform.GeneralizedRCNNTransform,
    "rpn": rpn.RegionProposalNetwork,
    "rpn.anchor_generator": anchor_utils.AnchorGenerator,
    "roi_heads": roi_heads.RoIHeads,
    **{f"{stage}.box_coder": _utils.BoxCoder for stage in ("rpn", "roi_heads")},
    **{f"{stage}.proposal_matcher": _utils.Matcher for stage in ("rpn", "roi_heads")},
    **{f"{stage}.fg_bg_sampler": _utils.BalancedPositiveNegativeSampler for stage in ("rpn", "roi_heads")},
}
_REPLACED_FUNCTIONS = (
    "fastrcnn_loss",
    "maskrcnn_loss",
    "keypointrcnn_loss",
    "maskrcnn_inference",
    "keypointrcnn_inference",
)


@dataclasses.dataclass
class _Pyramid:
    """The backbone's maps, in its own order."""

    names: list[str]
    strides: list[float]
    channels: list[int]


def from_torchvision(model: Any) -> Detector:
    _check_parts(model)
    # One copy of them all keeps any parameters that they share shared.
    layers = {name: child for name, child in model.roi_heads.named_children() if not name.endswith("_roi_pool")}
    backbone, rpn_head, layers = copy.deepcopy((model.backbone, model.rpn.head, layers))
    resizer = _transform(model.transform, backbone)
    detector = Detector(
        resizer, backbone, _rpn(model.rpn, rpn_head), _head(model.roi_heads, layers, _pyramid(backbone, resizer))
    )

    if lost := sorted(model.state_dict().keys() - detector.state_dict().keys()):
        raise ValueError(f"cannot convert this model: it has weights that no R-CNN part uses, such as {lost[0]}")
    return take_mode(detector, model.training, [backbone, rpn_head, *layers.values()])


def _check_parts(model: Any) -> None:
    for path, stock in _REPLACED.items():
        part = model
        for name in filter(None, path.split(".")):
            part = getattr(part, name, None)
        require_stock(part, path or "the model", stock)
    if model.rpn.box_similarity is not box_iou:
        raise ValueError("cannot convert rpn.box_similarity: it is not torchvision's box_iou")
    for name in _REPLACED_FUNCTIONS:
        if getattr(roi_heads, name).__module__ != roi_heads.__name__:
            raise ValueError(f"cannot convert roi_heads.{name}: torchvision's function has been replaced")


def _transform(source: Any, backbone: nn.Module) -> Transform:
    # One mean or one std serves every channel. If both are one, the backbone's first convolution tells their count.
    mean, std = (
        torch.as_tensor(x, dtype=torch.float64).flatten().tolist() for x in (source.image_mean, source.image_std)
    )
    channels = max(len(mean), len(std))
    if channels == 1:
        channels = next((layer.in_channels for layer in backbone.modules() if isinstance(layer, nn.Conv2d)), 3)
    # torchvision gives a fixed size as width and height.
    fixed_size = None if source.fixed_size is None else (int(source.fixed_size[1]), int(source.fixed_size[0]))
    return Transform(
        min_size=source.min_size,
        max_size=source.max_size,
        image_mean=mean * channels if len(mean) == 1 else mean,
        image_std=std * channels if len(std) == 1 else std,
        size_multiple=source.size_divisible,
        fixed_size=fixed_size,
        resize_in_training=not source._skip_resize,
    )


def _pyramid(backbone: nn.Module, resizer: Transform) -> _Pyramid:
    # A small image shows the strides, unless the backbone is made for one size.
    side = resizer.max_size if resizer.min_size == [resizer.max_size] else 256
    multiple = resizer.size_multiple
    height, width = (math.ceil(size / multiple) * multiple for size in resizer.fixed_size or (side, side))
    maps = dry_run(backbone, torch.zeros(1, len(resizer.image_mean), height, width, dtype=torch.float32, device="cpu"))
    maps = {"0": maps} if isinstance(maps, Tensor) else maps
    strides = [2.0 ** guess_octave(level.size(2), height) for level in maps.values()]
    return _Pyramid(list(maps), strides, [level.size(1) for level in maps.values()])


def _coder(source: Any) -> Preset:
    return dataclasses.replace(
        TORCHVISION, coder_weights=four(source.weights), max_log_scale=float(source.bbox_xform_clip)
    )


def _sampler(stage: Any) -> Sampler:
    matcher, sampler = stage.proposal_matcher, stage.fg_bg_sampler
    return Sampler(
        samples_per_image=sampler.batch_size_per_image,
        positive_fraction=sampler.positive_fraction,
        foreground_iou=matcher.high_threshold,
        background_iou=matcher.low_threshold,
        keep_best=matcher.allow_low_quality_matches,
    )


def _rpn(source: Any, head: nn.Module) -> RegionProposals:
    return RegionProposals(
        head,
        source.anchor_generator.cell_anchors,
        _sampler(source),
        (source._pre_nms_top_n["training"], source._pre_nms_top_n["testing"]),
        (source._post_nms_top_n["training"], source._post_nms_top_n["testing"]),
        source.nms_thresh,
        source.score_thresh,
        dataclasses.replace(_coder(source.box_coder), min_size=float(source.min_size)),
    )


def _pooler(source: Any, path: str, pyramid: _Pyramid) -> ops.PyramidRoIAlign:
    if type(source) is not ops.MultiScaleRoIAlign:
        require_stock(source, path, MultiScaleRoIAlign)
    levels = [level for level, name in enumerate(pyramid.names) if name in source.featmap_names]
    if not levels:
        raise ValueError(f"cannot convert {path}: none of {source.featmap_names} is among the maps {pyramid.names}")
    strides = [pyramid.strides[level] for level in levels]
    if len(set(strides)) > 1 and strides != [strides[0] * 2**step for step in range(len(strides))]:
        raise ValueError(f"cannot convert {path}: its strides {strides} neither double at each level nor are all equal")
    preset = Preset(
        sampling_ratio=source.sampling_ratio,
        canonical_scale=source.canonical_scale,
        canonical_level=source.canonical_level,
    )
    return ops.PyramidRoIAlign(source.output_size, strides, levels=levels, preset=preset)


def _head(source: Any, layers: dict[str, nn.Module], pyramid: _Pyramid) -> RoIHead:
    parts: dict[str, Any] = {}
    for branch in ["box", *["mask"] * source.has_mask(), *["keypoint"] * source.has_keypoint()]:
        parts[f"{branch}_pool"] = _pooler(
            getattr(source, f"{branch}_roi_pool"), f"roi_heads.{branch}_roi_pool", pyramid
        )
        parts |= {name: layers[name] for name in (f"{branch}_head", f"{branch}_predictor")}
    levels = {level for name, pool in parts.items() if name.endswith("_pool") for level in pool.levels}
    if len(channels := {pyramid.channels[level] for level in levels}) > 1:
        raise ValueError(f"cannot convert roi_heads: the maps that it pools have different widths, {sorted(channels)}")
    logits, _ = probe(parts["box_pool"], [layers["box_head"], layers["box_predictor"]], min(channels))
    return RoIHead(
        min(channels),
        logits.size(1),
        pyramid.strides[: max(levels) + 1],
        **parts,
        sampler=_sampler(source),
        score_thresh=source.score_thresh,
        nms_thresh=source.nms_thresh,
        detections_per_img=source.detections_per_img,
        preset=_coder(source.box_coder),
    )
