"""Each op again in plain, slow PyTorch: its specification, and the tests' oracle.

A twin has the name and the arguments of its op in `torch.ops.roihead`, except for `channels_last`. The backward ops'
twin is autograd through the forward one.
"""

from .detections import detections
from .keypoints import keypoints
from .masks import mask_targets, paste_binary_masks, paste_masks
from .match_boxes import match_boxes
from .proposals import proposals
from .roi_align import pyramid_roi_align
from .valid_rows import valid_rows

__all__ = [
    "detections",
    "keypoints",
    "mask_targets",
    "match_boxes",
    "paste_binary_masks",
    "paste_masks",
    "proposals",
    "pyramid_roi_align",
    "valid_rows",
]
