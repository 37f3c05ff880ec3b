"""Losses for a box. Each is called with what was predicted and what was wanted, and gives a loss for each row."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional


class SmoothL1Loss(nn.Module):
    """Compares deltas [K, width]. It turns from quadratic to linear at `beta`, and 0 makes it L1."""

    def __init__(self, beta: float = 1 / 9) -> None:
        super().__init__()
        self.beta = float(beta)

    def forward(self, predicted: Tensor, wanted: Tensor) -> Tensor:
        return functional.smooth_l1_loss(predicted, wanted, reduction="none", beta=self.beta).sum(1)


class IoULoss(nn.Module):
    """Compares boxes [K, 4]: `weight` times one minus their "iou", "giou", "diou" or "ciou".

    Attributes:
        takes_boxes: a loss that has this attribute gets decoded boxes in place of deltas.
    """

    def __init__(self, kind: str = "giou", weight: float = 1.0) -> None:
        super().__init__()
        if kind not in ("iou", "giou", "diou", "ciou"):
            raise ValueError(f"kind must be 'iou', 'giou', 'diou' or 'ciou', not {kind!r}")
        self.kind, self.weight, self.takes_boxes = kind, float(weight), True

    def forward(self, predicted: Tensor, wanted: Tensor) -> Tensor:
        tiny = 1e-7
        low, high, other_low, other_high = predicted[:, :2], predicted[:, 2:], wanted[:, :2], wanted[:, 2:]
        shared = _area((torch.minimum(high, other_high) - torch.maximum(low, other_low)).clamp(min=0))
        union = _area(high - low) + _area(other_high - other_low) - shared
        hull = torch.maximum(high, other_high) - torch.minimum(low, other_low)
        miss = 1 - shared / (union + tiny)
        loss = miss
        if self.kind == "giou":
            loss = loss + (_area(hull) - union) / (_area(hull) + tiny)
        elif self.kind != "iou":
            loss = loss + (low + high - other_low - other_high).square().sum(1) / (4 * (hull.square().sum(1) + tiny))
        if self.kind == "ciou":
            aspect = (_slant(high - low) - _slant(other_high - other_low)).square() * (4 / math.pi**2)
            loss = loss + (aspect / (miss + aspect + tiny)).detach() * aspect
        return self.weight * loss


def _area(sides: Tensor) -> Tensor:
    return sides[:, 0] * sides[:, 1]


def _slant(sides: Tensor) -> Tensor:
    return torch.atan(sides[:, 0] / sides[:, 1].clamp(min=1e-7))


class BalancedL1Loss(nn.Module):
    """Libra R-CNN's (Pang et al., 2019), which gives small errors a larger gradient than `SmoothL1Loss` does."""

    def __init__(self, alpha: float, gamma: float, beta: float) -> None:
        super().__init__()
        self.alpha, self.gamma, self.beta, self.rate = alpha, gamma, beta, math.expm1(gamma / alpha)

    def forward(self, predicted: Tensor, wanted: Tensor) -> Tensor:
        error = (predicted - wanted).abs()
        near = (error + 1 / self.rate) * (self.rate * error / self.beta).log1p() - error
        far = self.gamma * (error + 1 / self.rate) - self.alpha * self.beta
        return torch.where(error < self.beta, self.alpha * near, far).sum(1)
