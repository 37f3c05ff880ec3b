"""What the libraries' readers have in common."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from ..detector import Transform
from ..detector.backbones.resnet import Stage
from ..head.layers import fix_statistics
from .description import Part


def transform(mean: Sequence[float], std: Sequence[float], bgr: bool, **options: Any) -> Transform:
    """`mean` and `std` are for 0..255, in the order of the channels that the backbone takes."""
    mean, std = ([value / 255 for value in (values[::-1] if bgr else values)] for values in (mean, std))
    return Transform(image_mean=mean, image_std=std, bgr=bgr, **options)


def as_it_is(module: nn.Module) -> Part:
    return lambda _: module


def shared_stage(stage: Stage, fixed: bool = False) -> Part:
    """The last stage of a ResNet, as a C4 model runs it on each RoI."""

    def make(channels: int) -> Any:
        layers: Any = stage(channels)
        layers.channels = stage.width
        if fixed:
            fix_statistics(layers)
        return layers

    return make
