"""A box stage's default layers and its loss."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...ops.presets import TORCHVISION, Preset
from ..losses.classifier import Classifier
from ..losses.regression import SmoothL1Loss
from ..sampling.samples import Samples
from .coder import BoxCoder


class BoxLayers(nn.Module):
    """Two fully connected layers, named as in torchvision: [K, C, H, W] to [K, width]."""

    def __init__(self, in_features: int, width: int = 1024) -> None:
        super().__init__()
        self.fc6 = nn.Linear(in_features, width)
        self.fc7 = nn.Linear(width, width)

    def forward(self, pooled: Tensor) -> Tensor:
        return functional.relu(self.fc7(functional.relu(self.fc6(pooled.flatten(1)))))


class BoxPredictor(nn.Module):
    """[K, in_features] to logits [K, num_classes] and deltas [K, width * num_classes].

    If it is class-agnostic, the deltas are [K, width].
    """

    def __init__(self, in_features: int, num_classes: int, class_agnostic: bool = False, width: int = 4) -> None:
        super().__init__()
        self.cls_score = nn.Linear(in_features, num_classes)
        self.bbox_pred = nn.Linear(in_features, width if class_agnostic else width * num_classes)
        # Small weights start every class equally likely, and every box at its proposal.
        for layer, spread in ((self.cls_score, 0.01), (self.bbox_pred, 0.001)):
            nn.init.normal_(layer.weight, std=spread)
            nn.init.zeros_(layer.bias)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = x.flatten(1)
        return self.cls_score(x), self.bbox_pred(x)


def usual_predictor(features: int, classes: int, agnostic: bool, coder: BoxCoder, classifier: Classifier) -> nn.Module:
    predictor = BoxPredictor(features, classes, agnostic, coder.width)
    nn.init.constant_(predictor.cls_score.bias, classifier.initial_logit)
    return predictor


def at_most_last(index: Tensor, size: int) -> Tensor:
    """`index.clamp(max=size - 1)`. Exported from TorchScript, that would copy the limit from the host to a GPU."""
    return torch.minimum(index, torch.arange(size, device=index.device)[-1:])


def at_least_fp32(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def deltas_of(deltas: Tensor, labels: Tensor, width: int) -> Tensor:
    """[K, width]: each row's deltas for its label, or its only ones."""
    deltas = deltas.unflatten(1, [-1, width])
    return deltas.gather(1, at_most_last(labels, deltas.size(1))[:, None, None].expand(-1, 1, width))[:, 0]


class BoxLoss(nn.Module):
    """The classifier's loss over all samples and the box's over the foreground, both divided by the number of samples.

    Args:
        preset: gives the background's label, and the coder and the box's loss unless those are given.
        coder, classifier, regression_loss: as in `RoIHead`.
    """

    if TYPE_CHECKING:  # a module, whose exact type TorchScript must infer from each instance
        regression_loss: Any

    def __init__(
        self,
        preset: Preset = TORCHVISION,
        *,
        coder: BoxCoder | None = None,
        classifier: Classifier | None = None,
        regression_loss: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.background_last = preset.background_last
        self.coder = coder or BoxCoder(preset)
        self.classifier = classifier or Classifier()
        self.regression_loss = regression_loss or SmoothL1Loss(preset.box_loss_beta)

    @property
    def beta(self) -> float:
        beta: float = self.regression_loss.beta
        return beta

    @beta.setter
    def beta(self, value: float) -> None:
        self.regression_loss.beta = float(value)

    __jit_unused_properties__ = ("beta",)

    def forward(self, logits: Tensor, deltas: Tensor, samples: Samples) -> dict[str, Tensor]:
        """Takes the predictor's outputs for the samples. Returns `loss_classifier` and `loss_box_reg`."""
        positive, background = samples.gt_index >= 0, logits.size(1) - 1 if self.background_last else 0
        labels = torch.where(positive, samples.gt_labels, background)
        class_losses = self.classifier.weighted_loss(at_least_fp32(logits), labels, samples.weights > 0, background)

        if deltas.size(1) // self.coder.width not in [1, logits.size(1), logits.size(1) - int(self.background_last)]:
            raise ValueError(
                f"the predictor gives {logits.size(1)} logits but {deltas.size(1)} deltas, of {self.coder.width} a box"
            )
        # Whatever the background's rows come to, even NaN, these two `where`s keep it from the loss and its gradient.
        predicted = torch.where(positive[:, None], at_least_fp32(deltas_of(deltas, labels, self.coder.width)), 0.0)
        if hasattr(self.regression_loss, "takes_boxes"):
            predicted, wanted = self.coder.decode(samples.boxes, predicted), samples.gt_boxes
        else:
            wanted = self.coder.encode(samples.boxes, samples.gt_boxes)
        box_losses = torch.where(positive, self.regression_loss(predicted, wanted.to(predicted.dtype)), 0.0)
        shares = samples.weights / samples.weights.sum().clamp(min=1)
        return {"loss_classifier": (class_losses * shares).sum(), "loss_box_reg": (box_losses * shares).sum()}
