"""RoIHead and its parts. Shape letters are those of roihead.ops, with S sampled RoIs and G objects per image."""

from .box import BoxLayers, BoxLoss, BoxPredictor
from .branch import Branch, RoIs
from .cascade import CascadeStage
from .classifier import Classifier, FocalClassifier, SeesawClassifier, SigmoidClassifier
from .coder import BoxCoder
from .keypoint import KeypointLayers, KeypointLoss, KeypointPredictor
from .mask import MaskLayers, MaskLoss, MaskPredictor
from .mask_scoring import MaskScoring
from .matcher import Matcher
from .oriented import RotatedIoULoss
from .regression import IoULoss, SmoothL1Loss
from .roi_head import RoIHead
from .samples import Samples
from .sampling import IoUBalancedSampler, OHEMSampler, Sampler
from .suppression import Limits, Suppression
from .targets import GroundTruth

__all__ = [
    "BoxCoder",
    "BoxLayers",
    "BoxLoss",
    "BoxPredictor",
    "Branch",
    "CascadeStage",
    "Classifier",
    "FocalClassifier",
    "GroundTruth",
    "IoUBalancedSampler",
    "IoULoss",
    "KeypointLayers",
    "KeypointLoss",
    "KeypointPredictor",
    "Limits",
    "MaskLayers",
    "MaskLoss",
    "MaskPredictor",
    "MaskScoring",
    "Matcher",
    "OHEMSampler",
    "RoIHead",
    "RoIs",
    "RotatedIoULoss",
    "Sampler",
    "Samples",
    "SeesawClassifier",
    "SigmoidClassifier",
    "SmoothL1Loss",
    "Suppression",
]
