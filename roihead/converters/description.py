"""What a config describes, in no library's terms. Each library's reader makes one, and `builder.py` the model.

A part with weights is a function that makes it, mostly a `partial` of its class. So reading a config makes no layers,
and the class's arguments are all that a reader must know of it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from ..detector import Transform
from ..head import BoxCoder, Classifier
from ..head.layers import PLAIN, Style
from ..ops import Preset

Part = Callable[[int], Any]  # makes a module for the channels, or the features, that it gets
Rename = tuple[str, Any]  # the arguments of `re.sub`, from a key of ours towards the library's


@dataclass
class Proposer:
    """An RPN."""

    widths: Sequence[int]  # of its hidden layers. -1 is that of the one before
    cell_anchors: Sequence[Tensor]
    levels: Sequence[int]
    options: dict[str, Any]  # the other arguments of `RegionProposals`


@dataclass
class Masks:
    """Convolutions, one that doubles the size, and one that gives the logits."""

    widths: Sequence[int]
    last_width: int
    count: int  # of masks: one for each class, or 1
    style: Style = PLAIN
    size: int = 3
    is_residual: bool = False
    logits: Callable[[int, int], nn.Module] | None = None  # in place of a plain convolution


@dataclass
class BoxStage:
    layers: Part  # which has `out_features`
    predictor: Part
    preset: Preset
    iou: float = 0.5  # of a later stage's foreground
    classifier: Classifier | None = None
    regression_loss: nn.Module | None = None
    masks: Masks | None = None
    weight: float = 1.0  # of a later stage's losses
    coder: BoxCoder | None = None  # an oriented one


@dataclass
class Head:
    classes: int  # without the background
    strides: Sequence[float]  # of the maps up to the last that it pools
    box_pool: Part
    stages: list[BoxStage]
    options: dict[str, Any]  # the other arguments of `RoIHead`
    loss_weights: dict[str, float]
    level: int = 0  # of a map that it pools
    shared: Part | None = None  # layers before the box head and the mask head, which have `channels`
    mask_pool: Part | None = None
    mask_chain: list[Masks] = field(default_factory=list)  # in place of the stages' masks
    chain_votes: bool = False  # whether all of them give a mask, or only the last
    mask_relay: Callable[..., nn.Module] | None = None  # from the mask pooler, the box pooler and the last box head
    mask_threshold: float = 0.5
    keypoints: tuple[Part, Sequence[int], int] | None = None  # the pooler, the widths and the number
    branches: dict[str, Part] = field(default_factory=dict)


@dataclass
class Description:
    transform: Transform
    backbone: Callable[[], nn.Module]
    necks: Sequence[Callable[[list[int]], nn.Module]]
    proposer: Proposer | int  # or how many precomputed proposals an image may have
    head: Head
    loss_weights: dict[str, float]  # the RPN's
    renames: Sequence[Rename]
    unused: str  # a pattern for the library's keys that change no detection, and that the model lacks
    unfollowed: Sequence[str]  # the config's keys that training does not follow
    updates: Sequence[Rename]  # from the keys of the library's older releases to its present ones
    implied: dict[str, Tensor] = field(default_factory=dict)  # a checkpoint may repeat these values of the config
