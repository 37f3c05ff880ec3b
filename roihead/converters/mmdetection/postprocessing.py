"""Reads the section `test_cfg`, which a config and a live model hold in the same form."""

import math

from ...head import Suppression
from ..description import Postprocessing
from ..settings import Settings
from .layers import read_type

_SOFT_NMS_METHODS = {"linear": "linear", "gaussian": "gaussian", "naive": "hard"}  # mmcv's names to ours
_MIN_SIGMA = 1e-9  # Gaussian soft NMS divides by sigma


def read_nms_threshold(section: Settings, default: float) -> float:
    """Reads the IoU threshold of `test_cfg.rpn` or `test_cfg.rcnn`."""
    section.skip("nms.split_thr")
    section.require_default("nms.offset", 0)
    key = section.first_present("nms.iou_threshold", "nms.iou_thr", "nms_thr")
    return section.get_float(key, default, maximum=1)


def read_postprocessing(rcnn: Settings, is_rotated: bool = False) -> Postprocessing:
    """Reads `test_cfg.rcnn`."""
    nms = rcnn["nms"]
    if is_rotated:
        rcnn.skip("nms_pre", "min_bbox_size")  # MMRotate's configs have these, but its heads do not read them
        nms_type = read_type(nms, ["nms_rotated"], "nms_rotated")
    else:
        nms_type = read_type(nms, ["nms", "soft_nms"], "nms")

    suppression = None
    if nms_type == "soft_nms":
        method = _SOFT_NMS_METHODS[nms.get_choice("method", "linear", _SOFT_NMS_METHODS)]
        sigma = nms.get_float("sigma", 0.5, minimum=_MIN_SIGMA)
        suppression = Suppression(method, sigma, nms.get_float("min_score", 1e-3, maximum=1))

    mask_threshold = rcnn.get_float("mask_thr_binary", 0.5, minimum=-math.inf, maximum=1)
    if mask_threshold < 0:  # in MMDetection this asks for probabilities, which roihead gives anyway
        mask_threshold = 0.5
    return Postprocessing(
        score_thresh=rcnn.get_float("score_thr", maximum=1),
        nms_thresh=read_nms_threshold(rcnn, default=0.3 if nms_type == "soft_nms" else 0.5),
        detections_per_img=rcnn.get_int("max_per_img"),
        nms_across_classes=nms.get_bool("class_agnostic", False),
        suppression=suppression,
        mask_threshold=mask_threshold,
    )
