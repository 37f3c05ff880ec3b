"""Losses for a box. Each is called with the predictions and their targets, and returns a loss for each row."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional


class SmoothL1Loss(nn.Module):
    """Compares deltas [K, width], times `weight`. It turns from quadratic to linear at `beta`, and 0 makes it L1."""

    def __init__(self, beta: float = 1 / 9, weight: float = 1.0) -> None:
        super().__init__()
        self.beta = float(beta)
        self.weight = float(weight)

    def forward(self, predicted: Tensor, wanted: Tensor) -> Tensor:
        return self.weight * functional.smooth_l1_loss(predicted, wanted, reduction="none", beta=self.beta).sum(1)


class IoULoss(nn.Module):
    """Compares boxes [K, 4]: `weight` times one minus their "iou", "giou", "diou" or "ciou".

    These `kind`s are the plain IoU, the generalised IoU (Rezatofighi et al., 2019), and the distance IoU and complete
    IoU (Zheng et al., 2020).

    Attributes:
        takes_boxes: a loss that has this attribute gets decoded boxes in place of deltas.
    """

    def __init__(self, kind: str = "giou", weight: float = 1.0) -> None:
        super().__init__()
        if kind not in ("iou", "giou", "diou", "ciou"):
            raise ValueError(f"kind must be 'iou', 'giou', 'diou' or 'ciou', not {kind!r}")
        self.kind = kind
        self.weight = float(weight)
        self.takes_boxes = True

    def forward(self, predicted: Tensor, wanted: Tensor) -> Tensor:
        eps = 1e-7
        top_left = predicted[:, :2]
        bottom_right = predicted[:, 2:]
        target_top_left = wanted[:, :2]
        target_bottom_right = wanted[:, 2:]
        size = bottom_right - top_left
        target_size = target_bottom_right - target_top_left

        overlap = torch.minimum(bottom_right, target_bottom_right) - torch.maximum(top_left, target_top_left)
        intersection = _area(overlap.clamp(min=0))
        union = _area(size) + _area(target_size) - intersection
        enclosing_size = torch.maximum(bottom_right, target_bottom_right) - torch.minimum(top_left, target_top_left)
        iou_loss = 1 - intersection / (union + eps)

        loss = iou_loss
        if self.kind == "giou":
            # Add the fraction of the enclosing box that neither box covers.
            loss = loss + (_area(enclosing_size) - union) / (_area(enclosing_size) + eps)
        elif self.kind == "diou" or self.kind == "ciou":
            # Add the squared distance between the centres, over the squared diagonal of the enclosing box.
            twice_centre_offset = top_left + bottom_right - target_top_left - target_bottom_right
            squared_diagonal = enclosing_size.square().sum(1) + eps
            loss = loss + twice_centre_offset.square().sum(1) / (4 * squared_diagonal)
        if self.kind == "ciou":
            # Add the paper's term alpha * v, where v in 0..1 measures how much the aspect ratios differ.
            aspect_error = (_aspect_angle(size) - _aspect_angle(target_size)).square() * (4 / math.pi**2)
            aspect_weight = (aspect_error / (iou_loss + aspect_error + eps)).detach()
            loss = loss + aspect_weight * aspect_error
        return self.weight * loss


def _area(size: Tensor) -> Tensor:
    return size[:, 0] * size[:, 1]


def _aspect_angle(size: Tensor) -> Tensor:
    return torch.atan(size[:, 0] / size[:, 1].clamp(min=1e-7))


class BalancedL1Loss(nn.Module):
    """Libra R-CNN's loss (Pang et al., 2019), which gives small errors a larger gradient than `SmoothL1Loss`.

    Args:
        alpha: scales the gradient of errors below `beta`, which is `alpha * log(1 + b * error / beta)`.
        gamma: the constant gradient of errors from `beta` up.
        beta: the error at which the loss becomes linear.
    """

    def __init__(self, alpha: float, gamma: float, beta: float) -> None:
        super().__init__()
        self.alpha = alpha
        self.gamma = gamma
        self.beta = beta
        self.rate = math.expm1(gamma / alpha)  # the paper's b, which makes the gradient continuous at `beta`

    def forward(self, predicted: Tensor, wanted: Tensor) -> Tensor:
        error = (predicted - wanted).abs()
        # Each piece is the integral of its gradient, with a constant that makes the two pieces meet at `beta`.
        inlier_loss = (error + 1 / self.rate) * (self.rate * error / self.beta).log1p() - error
        outlier_loss = self.gamma * (error + 1 / self.rate) - self.alpha * self.beta
        return torch.where(error < self.beta, self.alpha * inlier_loss, outlier_loss).sum(1)
