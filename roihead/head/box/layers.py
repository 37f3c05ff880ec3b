"""A box stage's default layers and its loss."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...ops.presets import TORCHVISION, Preset
from ...structures.label_names import background_label
from ..losses.classifier import Classifier
from ..losses.regression import SmoothL1Loss
from ..sampling.samples import Samples
from ..tensors import at_least_fp32, clamp_index
from .coder import BoxCoder

DEFAULT_BOX_FEATURES = 1024
# Small weights start every class equally likely, and every box at its proposal.
CLASS_WEIGHT_STD = 0.01
DELTA_WEIGHT_STD = 0.001


class BoxLayers(nn.Module):
    """Two fully connected layers, named as in torchvision: [K, C, H, W] to [K, width]."""

    def __init__(self, in_features: int, width: int = DEFAULT_BOX_FEATURES) -> None:
        super().__init__()
        self.fc6 = nn.Linear(in_features, width)
        self.fc7 = nn.Linear(width, width)

    def forward(self, pooled: Tensor) -> Tensor:
        x = functional.relu(self.fc6(pooled.flatten(1)))
        return functional.relu(self.fc7(x))


class BoxPredictor(nn.Module):
    """Predicts logits [K, num_classes] and deltas [K, width * num_classes] from [K, in_features].

    If it is class-agnostic, the deltas are [K, width].
    """

    def __init__(self, in_features: int, num_classes: int, class_agnostic: bool = False, width: int = 4) -> None:
        super().__init__()
        self.cls_score = nn.Linear(in_features, num_classes)
        self.bbox_pred = nn.Linear(in_features, width if class_agnostic else width * num_classes)
        init_predictor(self.cls_score, self.bbox_pred)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = x.flatten(1)
        return self.cls_score(x), self.bbox_pred(x)


def init_predictor(cls_score: nn.Linear, bbox_pred: nn.Linear) -> None:
    """Gives a box predictor's two layers small random weights and no bias."""
    nn.init.normal_(cls_score.weight, std=CLASS_WEIGHT_STD)
    nn.init.zeros_(cls_score.bias)
    nn.init.normal_(bbox_pred.weight, std=DELTA_WEIGHT_STD)
    nn.init.zeros_(bbox_pred.bias)


def default_predictor(
    in_features: int, num_classes: int, coder: BoxCoder, classifier: Classifier, class_agnostic: bool
) -> BoxPredictor:
    """Makes a predictor with the coder's number of deltas, and the classifier's initial bias."""
    predictor = BoxPredictor(in_features, num_classes, class_agnostic, coder.width)
    nn.init.constant_(predictor.cls_score.bias, classifier.initial_logit)
    return predictor


def select_class_deltas(deltas: Tensor, labels: Tensor, width: int) -> Tensor:
    """Returns [K, width]: each row's deltas for its label, or its only deltas if they are class-agnostic."""
    deltas = deltas.unflatten(1, [-1, width])
    # The clamp sends every label to index 0 of class-agnostic deltas.
    index = clamp_index(labels, deltas.size(1))[:, None, None].expand(-1, 1, width)
    return deltas.gather(1, index)[:, 0]


class BoxLoss(nn.Module):
    """Computes a classification loss over all samples, and a regression loss over the foreground samples.

    Both losses are divided by the number of all real samples.

    Args:
        preset: gives the background's label, and the defaults for the coder and the regression loss.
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

    def forward(self, logits: Tensor, deltas: Tensor, samples: Samples) -> dict[str, Tensor]:
        """Returns `loss_classifier` and `loss_box_reg`, from the predictor's outputs for the samples."""
        num_classes = logits.size(1)
        background = background_label(num_classes, self.background_last)
        is_foreground = samples.gt_index >= 0
        labels = torch.where(is_foreground, samples.gt_labels, background)

        # The deltas are class-agnostic, or cover every class. If the background is last, they may leave it out.
        min_boxes_per_roi = num_classes - 1 if self.background_last else num_classes
        if deltas.size(1) // self.coder.width not in [1, num_classes, min_boxes_per_roi]:
            raise ValueError(
                f"the predictor gives {num_classes} logits but {deltas.size(1)} deltas, of {self.coder.width} a box"
            )
        class_deltas = at_least_fp32(select_class_deltas(deltas, labels, self.coder.width))
        # A background row may compute anything, even NaN. This `where` keeps such values out of the gradient, and the
        # `where` below keeps them out of the loss.
        predicted = torch.where(is_foreground[:, None], class_deltas, 0.0)
        class_losses = self.class_losses(at_least_fp32(logits), labels, predicted, samples, background)
        if hasattr(self.regression_loss, "takes_boxes"):  # see "Note: conditions in TorchScript" in stage.py
            predicted = self.coder.decode(samples.boxes, predicted)
            target = samples.gt_boxes
        else:
            target = self.coder.encode(samples.boxes, samples.gt_boxes)
        box_losses = torch.where(is_foreground, self.regression_loss(predicted, target.to(predicted.dtype)), 0.0)

        weights = samples.weights / samples.weights.sum().clamp(min=1)
        return {"loss_classifier": (class_losses * weights).sum(), "loss_box_reg": (box_losses * weights).sum()}

    def class_losses(self, logits: Tensor, labels: Tensor, deltas: Tensor, samples: Samples, background: int) -> Tensor:
        """Returns each sample's classification loss. `deltas` are those that it predicts for its label."""
        return self.classifier.weighted_loss(logits, labels, samples.weights > 0, background)
