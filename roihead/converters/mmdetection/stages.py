"""The settings of MMDetection's two stages that a config and a live model hold in the same form."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from ...head import Sampler, Suppression
from ...ops import PyramidRoIAlign
from ...ops.presets import MMDETECTION, Preset, just_above
from ..settings import Settings, four
from .layers import type_of
from .training import sampler


def coder_preset(means: Sequence[float], stds: Sequence[float], beta: float = 0) -> Preset:
    weights = four([1 / std for std in stds])
    return dataclasses.replace(MMDETECTION, coder_weights=weights, coder_means=four(means), box_loss_beta=beta)


def pyramid_pooler(extractor: Settings, levels: Sequence[int] | None = None) -> PyramidRoIAlign:
    layer, strides = extractor["roi_layer"], extractor.wholes("featmap_strides")
    if strides != [strides[0] << level for level in range(len(strides))]:
        extractor.refuse("featmap_strides", "each must be twice the one before")
    layer.only("pool_mode", "avg")
    preset = dataclasses.replace(
        MMDETECTION,
        aligned=layer.flag("aligned", True),
        sampling_ratio=layer.whole(layer.first_of("sampling_ratio", "sample_num"), 0, -1, 64),
        canonical_scale=extractor.real("finest_scale", 56, 1),
        canonical_level=round(math.log2(strides[0])),
    )
    size = layer.first_of("output_size", "out_size")
    is_pair = isinstance(layer.raw(size), list)
    return PyramidRoIAlign(
        layer.wholes(size, count=2) if is_pair else layer.whole(size, most=256), strides, levels=levels, preset=preset
    )


def _nms(section: Settings, default: float) -> float:
    nms = section["nms"]
    nms.skip("split_thr")
    nms.only("offset", 0)
    return section.real(section.first_of("nms.iou_threshold", "nms.iou_thr", "nms_thr"), default, most=1)


def proposal_options(strides: Sequence[int], preset: Preset, train: Settings, test: Settings) -> dict[str, Any]:
    """Arguments of RegionProposals, from the model's `train_cfg` and its `test_cfg.rpn`."""
    type_of(test["nms"], ["nms"], "nms")
    test.only("nms_across_levels", False)
    test.only("nms.class_agnostic", False)
    top = test.whole("nms_pre", -1, -1)
    most = test.whole(test.first_of("max_per_img", "max_num", "nms_post"))
    least = test.real("min_bbox_size", -1, -1)
    training = train["rpn_proposal"]
    tops = training.whole("nms_pre", top, -1), top
    threshold = _nms(test, 0.7)
    training.skip("nms.type", "nms_across_levels", "nms_post")
    training.not_followed("nms.iou_threshold", "nms_thr", usual=threshold)
    training.not_followed("min_bbox_size", usual=least)
    return {
        "sampler": sampler(train["rpn"], Sampler(256, 0.5, 0.7, 0.3, keep_best=True), is_rpn=True),
        "top_per_level": (tops[0] if tops[0] > 0 else 2**31 - 1, tops[1] if tops[1] > 0 else 2**31 - 1),
        "max_proposals": (training.whole("max_per_img" if "max_per_img" in training else "max_num", most), most),
        "nms_thresh": threshold,
        "score_thresh": 0.0,
        "preset": dataclasses.replace(preset, min_size=just_above(least) if least >= 0 else 0),
        "strides": strides,
    }


def head_options(train: Settings, test: Settings, oriented: bool = False) -> dict[str, Any]:
    """Arguments of RoIHead, from the model's `train_cfg` and its `test_cfg.rcnn`."""
    nms, suppression = test["nms"], None
    kinds = ["nms_rotated"] if oriented else ["nms", "soft_nms"]
    test.skip(*["nms_pre", "min_bbox_size"] * oriented)  # which MMRotate's configs have, and its heads do not read
    if type_of(nms, kinds, kinds[0]) == "soft_nms":
        method = nms.choice("method", "linear", ["linear", "gaussian", "naive"]).replace("naive", "hard")
        suppression = Suppression(method, nms.real("sigma", 0.5, 1e-9), nms.real("min_score", 1e-3, most=1))
    return {
        "sampler": sampler(train.sections("rcnn")[0], Sampler()),
        "score_thresh": test.real("score_thr", most=1),
        "nms_thresh": _nms(test, 0.3 if suppression else 0.5),
        "detections_per_img": test.whole("max_per_img"),
        "nms_across_classes": test.flag("nms.class_agnostic", False),
        "suppression": suppression,
    }


def mask_threshold(test: Settings) -> float:
    """A negative one asks for probabilities, which is what roihead gives anyway."""
    threshold = test.real("mask_thr_binary", 0.5, -math.inf, 1)
    return 0.5 if threshold < 0 else threshold
