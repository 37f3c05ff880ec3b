"""Describes a detector in no library's terms. Each library's reader makes a description, and `builder.py` the model.

A part with weights is described by a function that makes it, mostly a `partial` of its class, so reading a config
makes no layers. The reader of a live model passes copies of that model's layers instead, through `existing` and the
`Existing...` classes.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from ..detector import Transform
from ..head import BoxCoder, Classifier, Sampler
from ..head.layers import DEFAULT_STYLE, Style
from ..ops import Preset

# Makes a module from the number of its input channels or features.
ModuleFactory = Callable[[int], Any]
# Makes a neck from the channels of its input maps.
NeckFactory = Callable[[Sequence[int]], Any]
# The pattern and the replacement of `re.sub`, as one step in turning our state-dict key into the library's.
Rename = tuple[str, str | Callable[[re.Match[str]], str]]


def existing(module: nn.Module) -> ModuleFactory:
    """Returns a factory that gives `module` for any number of channels."""
    return lambda _channels: module


@dataclass
class BackboneSpec:
    """A body and its necks. Each module has the attribute `channels`, with the width of each of its output maps."""

    body: Callable[[], nn.Module]
    necks: Sequence[NeckFactory] = ()


@dataclass
class ExistingBackbone:
    """A live model's backbone with its necks, and the channels of its output maps."""

    module: nn.Module
    channels: Sequence[int]


@dataclass
class RpnSpec:
    """A region proposal network. Fields without a comment are arguments of `RegionProposals`."""

    # A live model's layers, or the widths of the hidden convolutions. A width of -1 keeps the input's width.
    layers: nn.Module | Sequence[int]
    cell_anchors: Sequence[Tensor]
    sampler: Sampler
    top_per_level: tuple[int, int]  # the limits for training and for inference
    max_proposals: tuple[int, int]  # the limits for training and for inference
    nms_thresh: float
    preset: Preset
    score_thresh: float = 0.0
    strides: Sequence[int] = ()
    levels: Sequence[int] = ()
    regression_loss: nn.Module | None = None
    angles: Sequence[float] = ()
    rotated_coder: Any = None  # the box coder, if the proposals are rotated
    loss_weights: dict[str, float] = field(default_factory=dict)  # by the name of the loss


@dataclass
class PrecomputedProposals:
    """Takes the place of the RPN in a Fast R-CNN."""

    max_proposals: int  # per image


@dataclass
class MaskSpec:
    """A mask head: convolutions, a transposed convolution that doubles the size, and a layer for the logits."""

    conv_widths: Sequence[int]
    upsample_width: int
    num_masks: int  # one for each class, or 1
    style: Style = DEFAULT_STYLE  # the kinds of norm and convolution. By default no norm, and nn.Conv2d
    kernel_size: int = 3
    is_residual: bool = False
    logits_layer: Callable[[int, int], nn.Module] | None = None  # made from its input and output channels


@dataclass
class ExistingMaskLayers:
    """A live model's mask head and predictor. Either may be `nn.Identity`."""

    head: nn.Module
    predictor: nn.Module


@dataclass
class MaskChainSpec:
    """The mask heads of Hybrid Task Cascade, each of which also takes the features of the previous head."""

    stages: Sequence[MaskSpec]
    averages_stages: bool  # if False, only the last stage predicts a mask


@dataclass
class KeypointSpec:
    """A keypoint branch. Each factory gets the channels of the pooled maps."""

    pool: ModuleFactory
    head: ModuleFactory
    predictor: ModuleFactory


@dataclass
class BoxStageSpec:
    """One box stage. A plain head has one, and a cascade several."""

    layers: ModuleFactory
    predictor: ModuleFactory | nn.Module  # a factory gets `out_features` of the layers
    preset: Preset
    classifier: Classifier | None = None
    regression_loss: nn.Module | None = None
    rotated_coder: BoxCoder | None = None
    masks: MaskSpec | ExistingMaskLayers | MaskChainSpec | None = None
    # The builder reads these two only for the stages after the first.
    foreground_iou: float = 0.5
    loss_weight: float = 1.0


@dataclass
class Postprocessing:
    """How scored boxes become detections. These are arguments and attributes of `RoIHead`."""

    score_thresh: float
    nms_thresh: float
    detections_per_img: int
    nms_across_classes: bool = False
    suppression: nn.Module | None = None
    mask_threshold: float = 0.5


@dataclass
class HeadSpec:
    """An RoI head."""

    num_classes: int  # this count leaves out the background
    strides: Sequence[float]  # the strides of the backbone's maps, up to the last map that the head pools
    box_pool: ModuleFactory
    sampler: Sampler
    postprocessing: Postprocessing
    pooled_level: int = 0  # the index of any map that the head pools, which tells its input channels
    stages: list[BoxStageSpec] = field(default_factory=list)
    loss_weights: dict[str, float] = field(default_factory=dict)  # by the name of the loss
    # The layers of a C4 model that come before both the box head and the mask head. They have `channels`.
    shared_layers: ModuleFactory | None = None
    mask_pool: ModuleFactory | None = None
    # SCNet's feature relay. It makes the final mask pooler from the mask pooler, box pooler and last box head.
    mask_relay: Callable[[Any, Any, Any], nn.Module] | None = None
    keypoints: KeypointSpec | None = None
    branches: dict[str, ModuleFactory] = field(default_factory=dict)


@dataclass
class CheckpointKeys:
    """How the library's checkpoints name the tensors of the model."""

    renames: Sequence[Rename] = ()
    # A pattern for keys that change no detection and that our model lacks. The default pattern matches nothing.
    unused: str = "(?!)"
    # These renames turn the keys of the library's older releases into its present keys.
    older_release_renames: Sequence[Rename] = ()
    implied: dict[str, Tensor] = field(default_factory=dict)  # values of the config that a checkpoint may repeat


@dataclass
class Description:
    """A whole two-stage detector."""

    transform: Transform
    backbone: BackboneSpec | ExistingBackbone
    rpn: RpnSpec | PrecomputedProposals
    head: HeadSpec
    unsupported_training_keys: Sequence[str] = ()  # config keys that our training does not follow
    checkpoint_keys: CheckpointKeys = field(default_factory=CheckpointKeys)
