"""RoIHead and its branches. Shape letters are those of roihead.ops, with S sampled RoIs and G objects per image."""

from .box import BoxLayers, BoxPredictor
from .roi_head import RoIHead
from .sampling import Sampler

__all__ = ["BoxLayers", "BoxPredictor", "RoIHead", "Sampler"]
