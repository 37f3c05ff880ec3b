"""A whole two-stage detector around RoIHead: what `build_detector` and the converters return."""

from .model import Detector, head_of
from .rpn import RegionProposals
from .transform import Transform

__all__ = ["Detector", "RegionProposals", "Transform", "head_of"]
