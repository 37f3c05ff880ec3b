"""What the readers of detectron2 and MMDetection have in common."""

from collections.abc import Sequence
from typing import Any, TypeVar

from ..detector import Transform
from ..detector.backbones.resnet import Stage
from ..head.layers import fix_statistics
from .description import ModuleFactory, PrecomputedProposals, RpnSpec

_T = TypeVar("_T")

# Both libraries resize to these sides unless their config says otherwise.
DEFAULT_MIN_SIZE = 800
DEFAULT_MAX_SIZE = 1333

# Upper limits on a config's numbers, so that a typing error cannot ask for a huge model.
MAX_LAYERS = 64
MAX_POOLED_SIZE = 256
MAX_SAMPLING_RATIO = 64


def make_transform(mean: Sequence[float], std: Sequence[float], bgr: bool, **resize_options: Any) -> Transform:
    """Returns the transform for a library's `mean` and `std`, which are in 0..255 and in the backbone's channel order.

    `Transform` takes them in 0..1 and in RGB order. `bgr` says whether the backbone takes BGR images, and
    `resize_options` go to `Transform` unchanged.
    """
    if bgr:
        mean = mean[::-1]
        std = std[::-1]
    return Transform(
        image_mean=[value / 255 for value in mean],
        image_std=[value / 255 for value in std],
        bgr=bgr,
        **resize_options,
    )


def shared_resnet_stage(stage: Stage, freeze_statistics: bool = False) -> ModuleFactory:
    """Returns a factory for the last stage of a ResNet, which a C4 model runs on each RoI.

    A C4 model has no pyramid, and pools from the ResNet's third stage. With `freeze_statistics`, the BatchNorms of the
    last stage keep their running statistics in training.
    """

    def make(channels: int) -> Any:
        layers: Any = stage(channels)
        layers.channels = stage.width
        if freeze_statistics:
            fix_statistics(layers)
        return layers

    return make


def stage_loss_name(name: str, stage_index: int) -> str:
    """Returns the name that `RoIHead` gives a stage's loss: `loss_mask`, `loss_mask_2`, `loss_mask_3` and so on."""
    if stage_index == 0:
        return name
    return f"{name}_{stage_index + 1}"


def has_one_hidden_conv(rpn: RpnSpec | PrecomputedProposals) -> bool:
    """Returns whether the RPN has a single hidden convolution, which both libraries store without an index."""
    return isinstance(rpn, RpnSpec) and isinstance(rpn.layers, Sequence) and len(rpn.layers) == 1


def as_four_floats(values: Sequence[float]) -> tuple[float, float, float, float]:
    """Returns a box coder's weights or means as the tuple that `Preset` takes."""
    x, y, width, height = values
    return float(x), float(y), float(width), float(height)


def suffixes(items: Sequence[_T]) -> list[list[_T]]:
    """Returns each non-empty suffix of `items`: [[a, b], [b]] for [a, b]."""
    return [list(items[start:]) for start in range(len(items))]


def contiguous_slices(items: Sequence[_T]) -> list[list[_T]]:
    """Returns each non-empty slice of `items`: [[a], [a, b], [b]] for [a, b]."""
    return [suffix for end in range(1, len(items) + 1) for suffix in suffixes(items[:end])]
