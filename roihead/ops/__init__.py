"""RoI and NMS ops. Importing this package registers them as `torch.ops.roihead.*`, which `torch.jit.load` needs.

Shape letters: B images, R proposals or D detections per image (padded), K boxes over all images, C channels,
H and W a map's size. Boxes are (x1, y1, x2, y2) in pixels of the image.

Many ops take `channels_last`, which asks for the result in torch's channels-last memory format. It changes no values.
"Padded" boxes are [B, R, 4] with a `count` [B]: an image's first `count` rows are real, and the rest are padding.
"""

from . import _symbolics  # noqa: F401
from .affine import RoICrop, affine_crop, boxes_to_affine, invert_affine, roi_crop, similarity_matrix
from .deformable import DeformConv2d, deform_conv2d, deform_roi_pool
from .detections import Detections, multiclass_nms, select_detections
from .frames import resize_frames
from .keypoints import decode_keypoints
from .legacy import RoIAlignAvg, RoIAlignMax
from .masks import mask_targets, paste_masks
from .oriented import select_oriented_detections, select_oriented_proposals
from .padding import valid_rows
from .pooling import PSRoIAlign, PSRoIPool, RoIAlign, RoIPool, ps_roi_align, ps_roi_pool, roi_align, roi_pool
from .precise import PrRoIPool, prroi_pool
from .presets import DETECTRON2, MMDETECTION, Preset
from .proposals import select_proposals
from .pyramid import MultiScaleRoIAlign, PyramidRoIAlign, pyramid_roi_align
from .relation import Relation
from .rotated import box_iou_rotated, nms_rotated, padded_nms_rotated, roi_align_rotated
from .suppression import batched_nms, nms, padded_nms
from .targets import encode_boxes, match_boxes, match_regions, sample_boxes

__all__ = [
    "DETECTRON2",
    "MMDETECTION",
    "DeformConv2d",
    "Detections",
    "MultiScaleRoIAlign",
    "PSRoIAlign",
    "PSRoIPool",
    "PrRoIPool",
    "Preset",
    "PyramidRoIAlign",
    "Relation",
    "RoIAlign",
    "RoIAlignAvg",
    "RoIAlignMax",
    "RoICrop",
    "RoIPool",
    "affine_crop",
    "batched_nms",
    "box_iou_rotated",
    "boxes_to_affine",
    "decode_keypoints",
    "deform_conv2d",
    "deform_roi_pool",
    "encode_boxes",
    "invert_affine",
    "mask_targets",
    "match_boxes",
    "match_regions",
    "multiclass_nms",
    "nms",
    "nms_rotated",
    "padded_nms",
    "padded_nms_rotated",
    "paste_masks",
    "prroi_pool",
    "ps_roi_align",
    "ps_roi_pool",
    "pyramid_roi_align",
    "resize_frames",
    "roi_align",
    "roi_align_rotated",
    "roi_crop",
    "roi_pool",
    "sample_boxes",
    "select_detections",
    "select_oriented_detections",
    "select_oriented_proposals",
    "select_proposals",
    "similarity_matrix",
    "valid_rows",
]
