"""RoIHead and its branches. Shape letters are those of roihead.ops, with S sampled RoIs and G objects per image."""

from .box import BoxLayers, BoxPredictor
from .cascade import CascadeStage
from .keypoint import KeypointLayers, KeypointPredictor
from .mask import MaskLayers, MaskPredictor
from .roi_head import RoIHead
from .sampling import Sampler, Samples

__all__ = [
    "BoxLayers",
    "BoxPredictor",
    "CascadeStage",
    "KeypointLayers",
    "KeypointPredictor",
    "MaskLayers",
    "MaskPredictor",
    "RoIHead",
    "Sampler",
    "Samples",
]
