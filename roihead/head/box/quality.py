"""A box loss under which a detection's score also says how well its box fits."""

import torch
from torch import Tensor, nn

from ...ops.presets import TORCHVISION, Preset
from ..losses.classifier import Classifier
from ..losses.regression import IoULoss
from ..sampling.samples import Samples
from .coder import BoxCoder
from .layers import BoxLoss
from .oriented import RotatedIoULoss


class QualityLoss(BoxLoss):
    """Teaches each foreground sample to score the IoU of its predicted box with its object, and not 1.

    The rest of the sample's weight goes to the background. So NMS keeps the best of an object's boxes, and loose boxes
    rank below tight ones, at no cost in inference. The arguments are those of `BoxLoss`.
    """

    def __init__(
        self,
        preset: Preset = TORCHVISION,
        *,
        coder: BoxCoder | None = None,
        classifier: Classifier | None = None,
        regression_loss: nn.Module | None = None,
    ) -> None:
        super().__init__(preset, coder=coder, classifier=classifier, regression_loss=regression_loss)
        self.upright_iou_loss = IoULoss("iou")
        self.rotated_iou_loss = RotatedIoULoss()

    def class_losses(self, logits: Tensor, labels: Tensor, deltas: Tensor, samples: Samples, background: int) -> Tensor:
        boxes = self.coder.decode(samples.boxes, deltas.detach())
        if self.coder.is_oriented:
            misfit = self.rotated_iou_loss(boxes, samples.gt_boxes)
        else:
            misfit = self.upright_iou_loss(boxes, samples.gt_boxes)
        misfit = torch.where(samples.gt_index >= 0, misfit.clamp(0, 1), 0.0)

        is_real = samples.weights > 0
        as_labelled = self.classifier.weighted_loss(logits, labels, is_real, background)
        # No row is marked as real, so that a classifier that keeps statistics counts each sample once.
        as_background = self.classifier.weighted_loss(
            logits, torch.full_like(labels, background), torch.zeros_like(is_real), background
        )
        return (1 - misfit) * as_labelled + misfit * as_background
