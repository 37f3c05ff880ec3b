"""Gives a part's last layer another number of outputs, to fine-tune it on other classes or keypoints."""

from typing import Any

import torch
from torch import nn

WEIGHT_STD = 0.01  # of a new layer


def last_layer(module: nn.Module) -> nn.Module | None:
    """Returns the last linear layer or convolution within `module`, if there is one."""
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear | nn.Conv2d | nn.ConvTranspose2d)]
    return layers[-1] if layers else None


def resize_for_classes(
    layer: Any, old_classes: int, new_classes: int, outputs_per_class: int = 1, may_be_agnostic: bool = True
) -> None:
    """Resizes a layer in place. It has outputs for the background afterwards only if it had them before.

    Args:
        old_classes, new_classes: with the background.
        may_be_agnostic: whether a layer with the outputs of one class serves all classes, and so stays as it is.
    """
    if getattr(layer, "bias", None) is None:
        raise ValueError(
            f"the model has {old_classes - 1} classes and the data {new_classes - 1}, and its custom predictor cannot "
            "be resized"
        )
    layer_classes = len(layer.bias) // outputs_per_class
    if may_be_agnostic and layer_classes <= 1:
        return
    layer_classes += new_classes - old_classes
    resize_layer(layer, layer_classes * outputs_per_class, WEIGHT_STD / outputs_per_class)


def resize_layer(layer: Any, outputs: int, std: float = WEIGHT_STD) -> None:
    """Gives a linear layer or a convolution new random weights, for this many outputs."""
    shape = list(layer.weight.shape)
    output_axis = 1 if isinstance(layer, nn.ConvTranspose2d) else 0
    shape[output_axis] = outputs
    layer.weight = nn.Parameter(torch.randn(shape) * std)
    layer.bias = nn.Parameter(torch.zeros(outputs))
    if isinstance(layer, nn.Linear):
        layer.out_features = outputs
    else:
        layer.out_channels = outputs
