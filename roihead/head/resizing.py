"""Gives a part's last layer another number of outputs, to fine-tune it on other classes or keypoints."""

from typing import Any

import torch
from torch import nn

WEIGHT_STD = 0.01  # the standard deviation of a new layer's random weights


def last_layer(module: nn.Module) -> nn.Module | None:
    """Returns the last linear layer or convolution within `module`, if there is one."""
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear | nn.Conv2d | nn.ConvTranspose2d)]
    return layers[-1] if layers else None


def resize_for_classes(
    layer: Any, old_classes: int, new_classes: int, outputs_per_class: int = 1, may_be_agnostic: bool = True
) -> None:
    """Gives a layer new random weights for another number of classes, in place.

    The layer has outputs for the background afterwards only if it had such outputs before.

    Args:
        layer: a linear layer or a convolution with a bias. Anything else, None included, raises an error.
        old_classes, new_classes: the numbers of classes, counting the background.
        outputs_per_class: 1 for logits and masks, or the number of deltas in a box.
        may_be_agnostic: whether a layer that has outputs for only one class is class-agnostic, and so is left
            unchanged.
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
    # Dividing starts a box's deltas with smaller weights than a class's logit, as in a new `BoxPredictor`.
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
