"""Each op again in plain, slow PyTorch: its specification, and the tests' oracle.

A twin has the name and the arguments of its op in `torch.ops.roihead`, except for `channels_last`. The backward ops'
twin is autograd through the forward one.
"""

from .detections import detections
from .proposals import proposals
from .roi_align import pyramid_roi_align
from .valid_rows import valid_rows

__all__ = ["detections", "proposals", "pyramid_roi_align", "valid_rows"]
