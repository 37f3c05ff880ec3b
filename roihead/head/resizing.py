"""Gives a part's last layer other outputs, to fine-tune it on other classes or keypoints."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .copying import fold_weight_hooks

WEIGHT_STD = 0.01  # the standard deviation of a new layer's random weights


@dataclass(frozen=True)
class ClassChange:
    """Describes how a head's classes change.

    Attributes:
        old_classes, new_classes: the numbers of classes, counting the background.
        kept: maps the new label of each class that keeps its weights to its old label. It omits the background.
    """

    old_classes: int
    new_classes: int
    background_last: bool
    kept: Mapping[int, int]

    @property
    def num_labels(self) -> int:
        """One more than the highest label that an RoI can have afterwards."""
        return self.new_classes - 1 if self.background_last else self.new_classes

    @property
    def moves_labels(self) -> bool:
        """Whether the number of classes changes, or a kept class gets another label."""
        return self.old_classes != self.new_classes or any(new != old for new, old in self.kept.items())

    def copy_kept(self, old: Tensor, new: Tensor, axis: int = 0, per_class: int = 1) -> None:
        """Copies the kept classes' values from `old` to `new`, which have `per_class` values a class along `axis`.

        If any class is kept, so is the background, since a class's logit has a meaning only beside the background's.
        """
        if not self.kept:
            return
        old_rows = old.detach().movedim(axis, 0).unflatten(0, (-1, per_class))
        new_rows = new.detach().movedim(axis, 0).unflatten(0, (-1, per_class))  # a view, which writes to `new`
        new_rows[list(self.kept)] = old_rows[list(self.kept.values())].to(new_rows)
        if not self.background_last:
            new_rows[0] = old_rows[0]
            return
        # A layer whose background is last may have 0, 1 or 2 outputs for it.
        background_rows = min(len(old_rows) - (self.old_classes - 1), len(new_rows) - (self.new_classes - 1))
        if background_rows > 0:
            new_rows[-background_rows:] = old_rows[-background_rows:]


def last_layer(module: nn.Module) -> nn.Module | None:
    """Returns the last linear layer or convolution within `module`, if there is one."""
    layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear | nn.Conv2d | nn.ConvTranspose2d)]
    return layers[-1] if layers else None


def resize_for_classes(
    layer: Any, change: ClassChange, outputs_per_class: int = 1, may_be_agnostic: bool = True
) -> None:
    """Gives a layer outputs for other classes, in place. The classes that are not kept get random weights.

    The layer has outputs for the background afterwards only if it had such outputs before.

    Args:
        layer: a linear layer or a convolution with a bias. Anything else, None included, raises an error if the change
            moves any label.
        outputs_per_class: 1 for logits and masks, or the number of deltas in a box.
        may_be_agnostic: whether a layer that has outputs for only one class is class-agnostic, and so is left
            unchanged.
    """
    if getattr(layer, "bias", None) is None:
        if not change.moves_labels:
            return
        if change.old_classes == change.new_classes:
            raise ValueError(
                "the model has the data's classes in another order, and its custom predictor cannot be reordered. "
                "Number the data's classes as the model does"
            )
        raise ValueError(
            f"the model has {change.old_classes - 1} classes and the data {change.new_classes - 1}, and its custom "
            "predictor cannot be resized"
        )
    layer_classes = len(layer.bias) // outputs_per_class
    if may_be_agnostic and layer_classes <= 1:
        return
    layer_classes += change.new_classes - change.old_classes
    fold_weight_hooks(layer)
    old_weight, old_bias = layer.weight, layer.bias
    # Dividing starts a box's deltas with smaller weights than a class's logit, as in a new `BoxPredictor`.
    resize_layer(layer, layer_classes * outputs_per_class, WEIGHT_STD / outputs_per_class)
    change.copy_kept(old_weight, layer.weight, _output_axis(layer), outputs_per_class)
    change.copy_kept(old_bias, layer.bias, per_class=outputs_per_class)


def resize_layer(layer: Any, outputs: int, std: float = WEIGHT_STD, kept: Mapping[int, int] | None = None) -> None:
    """Gives a linear layer or a convolution new random weights, for this many outputs.

    `kept` maps the new index of each output that keeps its weights to its old index.
    """
    fold_weight_hooks(layer)  # a hook would compute a weight of the old shape
    axis = _output_axis(layer)
    shape = list(layer.weight.shape)
    shape[axis] = outputs
    weight = torch.randn(shape) * std
    bias = torch.zeros(outputs)
    for new_index, old_index in (kept or {}).items():
        weight.select(axis, new_index).copy_(layer.weight.detach().select(axis, old_index))
        if layer.bias is not None:
            bias[new_index] = layer.bias.detach()[old_index]
    layer.weight = nn.Parameter(weight)
    layer.bias = nn.Parameter(bias)
    if isinstance(layer, nn.Linear):
        layer.out_features = outputs
    else:
        layer.out_channels = outputs


def output_rows(layer: Any) -> list[Tensor]:
    """Returns views of a layer's weight and bias with a row for each output, or nothing if it has no bias."""
    if getattr(layer, "bias", None) is None:
        return []
    return [layer.weight.detach().movedim(_output_axis(layer), 0), layer.bias.detach()]


def _output_axis(layer: nn.Module) -> int:
    return 1 if isinstance(layer, nn.ConvTranspose2d) else 0
