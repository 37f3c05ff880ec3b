"""RoIHead and its parts.

The shape letters are those that roihead.ops defines, and two more: S is the number of sampled RoIs in a batch, and G is
the number of slots for objects in each image. A "slot" is a place in a padded tensor, and a "real" row is one that is
not padding. A "sync" makes the CPU wait for the GPU. A "script" is a module compiled by `torch.jit.script`.
"""

from .box.cascade import CascadeStage
from .box.coder import BoxCoder
from .box.layers import BoxLayers, BoxLoss, BoxPredictor
from .box.oriented import RotatedIoULoss
from .box.quality import QualityLoss
from .box.suppression import Limits, Suppression
from .branches.branch import Branch, RoIs
from .branches.keypoint import KeypointLayers, KeypointLoss, KeypointPredictor
from .branches.mask import MaskLayers, MaskLoss, MaskPredictor
from .branches.mask_scoring import MaskScoring
from .losses.classifier import Classifier, FocalClassifier, SeesawClassifier, SigmoidClassifier
from .losses.regression import IoULoss, SmoothL1Loss
from .roi_head import RoIHead
from .sampling.matcher import Matcher
from .sampling.samplers import IoUBalancedSampler, OHEMSampler, Sampler
from .sampling.samples import Samples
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
    "QualityLoss",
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
