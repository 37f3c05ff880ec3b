"""The cases: seeded calls of every op in the table, over dtypes, layouts and awkward sizes.

`CASES` has a pair for each op: a function that returns its arguments by name, in the schema's order, and that
function's options for each case.
"""

import functools

import torch

from .instances import (
    KEYPOINTS,
    MASK_TARGETS,
    PASTE,
    RESIZE_FRAMES,
    keypoints,
    mask_targets,
    paste,
    paste_windows,
    resize_frames,
)
from .oriented import (
    MATCH_ORIENTED,
    ORIENTED_DETECTIONS,
    ORIENTED_POOL,
    ORIENTED_PROPOSALS,
    match_oriented,
    oriented_detections,
    oriented_pool,
    oriented_proposals,
)
from .overlap import NMS, ROTATED_IOU, box_iou_rotated, nms
from .pyramid import POOL, QUANTISED_POOL, pool, pool_backward, quantised_pool
from .sampling import DEFORM_COLUMNS, FLAGS, SAMPLING_ATTRIBUTES, deform_columns, sampling_cases
from .selection import (
    DETECTIONS,
    MULTICLASS_NMS,
    OTHER_DECODER,
    PROPOSALS,
    VALID_ROWS,
    detections,
    multiclass_nms,
    proposals,
    valid_rows,
)
from .targets import (
    ENCODE_BOXES,
    MATCH_BOXES,
    MATCH_REGIONS,
    SAMPLE_BOXES,
    encode_boxes,
    match_boxes,
    match_regions,
    sample_boxes,
)

CASES = {
    "deform_columns": (deform_columns, DEFORM_COLUMNS),
    "deform_columns_backward": (functools.partial(deform_columns, backward=True), DEFORM_COLUMNS),
    "deform_columns_offsets_backward": (functools.partial(deform_columns, backward=True), DEFORM_COLUMNS),
    **{op: (functools.partial(nms, op), NMS) for op in ("nms", "batched_nms", "nms_rotated")},
    "box_iou_rotated": (box_iou_rotated, ROTATED_IOU),
    "match_boxes": (match_boxes, MATCH_BOXES),
    "match_regions": (match_regions, MATCH_REGIONS),
    "sample_boxes": (sample_boxes, SAMPLE_BOXES),
    "encode_boxes": (encode_boxes, ENCODE_BOXES),
    "multiclass_nms": (multiclass_nms, MULTICLASS_NMS),
    "mask_targets": (mask_targets, MASK_TARGETS),
    "paste_masks": (paste, PASTE),
    "paste_binary_masks": (lambda **options: paste(**options) | {"threshold": 0.4}, PASTE),
    "paste_mask_windows": (paste_windows, PASTE),
    "resize_frames": (resize_frames, RESIZE_FRAMES),
    "keypoints": (keypoints, KEYPOINTS),
    "pyramid_roi_align": (pool, POOL),
    "pyramid_roi_align_backward": (pool_backward, POOL),
    "oriented_roi_align": (functools.partial(oriented_pool, pool), ORIENTED_POOL),
    "oriented_roi_align_backward": (functools.partial(oriented_pool, pool_backward), ORIENTED_POOL),
    "quantised_roi_align": (quantised_pool, QUANTISED_POOL),
    "oriented_detections": (oriented_detections, ORIENTED_DETECTIONS),
    "oriented_proposals": (oriented_proposals, ORIENTED_PROPOSALS),
    "match_oriented": (match_oriented, MATCH_ORIENTED),
    "detections": (detections, DETECTIONS),
    "proposals": (proposals, PROPOSALS),
    "valid_rows": (valid_rows, VALID_ROWS),
}
for _op in SAMPLING_ATTRIBUTES:
    CASES |= sampling_cases(_op)

# For each deployable op: calls with the same attributes, of which the first has the largest shapes.
CHANGING_SHAPES = {
    **{
        op: [{"boxes": 3, "channels": 3, **FLAGS}, {"boxes": 1, "channels": 3, "size": (9, 14), **FLAGS}]
        for op in SAMPLING_ATTRIBUTES
    },
    **{op: [{"boxes": 30}, {"boxes": 3}, {"boxes": 0}] for op in ("nms", "batched_nms", "nms_rotated")},
    "deform_columns": [
        {"channels": 4, "groups": 2, "kernel": (3, 2), "stride": (1, 2), "dilation": (2, 1), **shapes}
        for shapes in ({"size": (5, 6)}, {"images": 1, "size": (4, 3)})
    ],
    "box_iou_rotated": [{}, {"counts": (1, 2)}],
    "pyramid_roi_align": [
        {"boxes": 5, "channels": 12, "output": (2, 3)},
        {"boxes": 2, "channels": 12, "output": (2, 3), "images": 1, "size": (31, 50)},
        {"boxes": 0, "channels": 12, "output": (2, 3)},
    ],
    "detections": [
        OTHER_DECODER | {"rows": rows, "counts": counts} for rows, counts in [(40, (40, 9)), (7, (5,)), (0, (0,))]
    ],
    "multiclass_nms": [
        {"method": 2, "background": 0, "rows": rows, "counts": counts}
        for rows, counts in [(40, (40, 9)), (7, (5,)), (0, (0,))]
    ],
    "proposals": [{"strides": [4, 8, 16]}, {"strides": [4, 8, 16], "images": 1, "size": (30, 33)}],
    "paste_masks": [{"aligned": True}, {"aligned": True, "boxes": 2, "size": (19, 40)}, {"aligned": True, "boxes": 0}],
    "paste_binary_masks": [{}, {"boxes": 2, "size": (19, 40)}],
    "keypoints": [{"softmax_score": True}, {"softmax_score": True, "boxes": 1, "cells": (4, 5)}],
    "resize_frames": [
        {"filter": 1, "rounding": 2, "bgr": True, "shape": shape}
        for shape in [(2, 60, 60, 3), (1, 7, 60, 3), (1, 9, 5, 3)]
    ],
    "valid_rows": [{}, {"counts": (2,), "rows": 3}, {"rows": 0}],
}
CHANGING_SHAPES |= {
    "oriented_roi_align": CHANGING_SHAPES["pyramid_roi_align"],
    "quantised_roi_align": [shapes | {"dtype": torch.int8} for shapes in CHANGING_SHAPES["pyramid_roi_align"]],
    "oriented_detections": [{}, {"rows": 7, "counts": (5,)}, {"rows": 0, "counts": (0,)}],
    "oriented_proposals": [shapes | {"angles": [-30.0, 0.0, 30.0]} for shapes in CHANGING_SHAPES["proposals"]],
}
