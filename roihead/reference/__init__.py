"""The reference implementations: each op in plain, slow PyTorch. They define the ops, and the tests compare with them.

Each has the name and the arguments of its op in `torch.ops.roihead`, except for `channels_last`. `roihead.ops`
documents the arguments and the shape letters. The reference for a backward op is autograd through its forward op.
"""

from .deform_columns import deform_columns
from .detections import detections
from .frames import resize_frames
from .keypoints import keypoints
from .masks import mask_targets, paste_binary_masks, paste_mask_windows, paste_masks
from .multiclass_nms import multiclass_nms
from .nms import batched_nms, nms, nms_rotated
from .oriented import oriented_detections, oriented_proposals, oriented_roi_align
from .proposals import proposals
from .roi_align import pyramid_roi_align, quantised_roi_align
from .rotated import box_iou_rotated
from .sampling import (
    affine_crop,
    deform_roi_pool,
    legacy_roi_align,
    prroi_pool,
    ps_roi_align,
    ps_roi_pool,
    roi_align_max,
    roi_align_rotated,
    roi_pool,
)
from .targets import encode_boxes, match_boxes, match_oriented, match_regions, sample_boxes
from .valid_rows import valid_rows

__all__ = [
    "affine_crop",
    "batched_nms",
    "box_iou_rotated",
    "deform_columns",
    "deform_roi_pool",
    "detections",
    "encode_boxes",
    "keypoints",
    "legacy_roi_align",
    "mask_targets",
    "match_boxes",
    "match_oriented",
    "match_regions",
    "multiclass_nms",
    "nms",
    "nms_rotated",
    "oriented_detections",
    "oriented_proposals",
    "oriented_roi_align",
    "paste_binary_masks",
    "paste_mask_windows",
    "paste_masks",
    "proposals",
    "prroi_pool",
    "ps_roi_align",
    "ps_roi_pool",
    "pyramid_roi_align",
    "quantised_roi_align",
    "resize_frames",
    "roi_align_max",
    "roi_align_rotated",
    "roi_pool",
    "sample_boxes",
    "valid_rows",
]
