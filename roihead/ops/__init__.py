"""RoI and NMS ops. Importing this package registers them as `torch.ops.roihead.*`, which `torch.jit.load` needs.

Shape letters: B images, R proposals or D detections per image (padded), K boxes over all images, C channels,
H and W a map's size. Boxes are (x1, y1, x2, y2) in pixels of the image.
"""

from . import _symbolics  # noqa: F401
from .detections import Detections, select_detections
from .keypoints import decode_keypoints
from .masks import mask_targets, paste_masks
from .matching import match_boxes
from .padding import valid_rows
from .presets import Preset
from .proposals import select_proposals
from .pyramid import MultiScaleRoIAlign, PyramidRoIAlign, pyramid_roi_align

__all__ = [
    "Detections",
    "MultiScaleRoIAlign",
    "Preset",
    "PyramidRoIAlign",
    "decode_keypoints",
    "mask_targets",
    "match_boxes",
    "paste_masks",
    "pyramid_roi_align",
    "select_detections",
    "select_proposals",
    "valid_rows",
]
