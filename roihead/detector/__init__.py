"""A whole two-stage detector around RoIHead: what the converters return."""

from .model import Detector
from .rpn import RegionProposals
from .transform import Transform

__all__ = ["Detector", "RegionProposals", "Transform"]
