"""The box branch: its default layers and its loss."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..ops.presets import TORCHVISION, Preset
from .coder import Coder, coder_of, encode
from .probe import probe
from .sampling import Samples


class BoxLayers(nn.Module):
    """Two fully connected layers, named as in torchvision: [K, C, H, W] to [K, width]."""

    def __init__(self, in_features: int, width: int = 1024) -> None:
        super().__init__()
        self.fc6 = nn.Linear(in_features, width)
        self.fc7 = nn.Linear(width, width)

    def forward(self, pooled: Tensor) -> Tensor:
        return functional.relu(self.fc7(functional.relu(self.fc6(pooled.flatten(1)))))


class BoxPredictor(nn.Module):
    """[K, in_features] to logits [K, num_classes] and deltas [K, 4 * num_classes], or [K, 4] if class-agnostic."""

    def __init__(self, in_features: int, num_classes: int, class_agnostic: bool = False) -> None:
        super().__init__()
        self.cls_score = nn.Linear(in_features, num_classes)
        self.bbox_pred = nn.Linear(in_features, 4 if class_agnostic else 4 * num_classes)
        # Small weights start every class equally likely, and every box at its proposal.
        for layer, spread in ((self.cls_score, 0.01), (self.bbox_pred, 0.001)):
            nn.init.normal_(layer.weight, std=spread)
            nn.init.zeros_(layer.bias)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = x.flatten(1)
        return self.cls_score(x), self.bbox_pred(x)


def complete_box(
    pool: nn.Module, head: nn.Module | None, predictor: nn.Module | None, channels: int, classes: int, agnostic: bool
) -> tuple[nn.Module, nn.Module]:
    """The head and the predictor: those given, or else the usual ones, sized to fit."""
    if head is None:
        head = BoxLayers(probe(pool, [], channels).numel())
    if predictor is None:
        predictor = BoxPredictor(probe(pool, [head], channels).numel(), classes, agnostic)
    if (columns := probe(pool, [head, predictor], channels)[0].size(1)) != classes:
        raise ValueError(f"box_predictor gives {columns} logits, but num_classes is {classes}")
    return head, predictor


def at_most_last(index: Tensor, size: int) -> Tensor:
    """`index.clamp(max=size - 1)`. Exported from TorchScript, that would copy the limit from the host to a GPU."""
    return torch.minimum(index, torch.arange(size, device=index.device)[-1:])


def at_least_fp32(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def regression_loss(deltas: Tensor, targets: Tensor, positive: Tensor, beta: float) -> Tensor:
    """The smooth L1 loss summed over the positive rows. The others' targets may be anything, even NaN."""
    errors = torch.where(positive.unsqueeze(1), at_least_fp32(deltas) - targets, 0.0)
    return functional.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="sum", beta=beta)


class BoxLoss(nn.Module):
    """Cross entropy over all samples and smooth L1 over the foreground, both divided by the number of samples."""

    coder: Coder

    def __init__(self, preset: Preset = TORCHVISION) -> None:
        super().__init__()
        self.background_last = preset.background_last
        self.coder = coder_of(preset)
        self.beta = float(preset.box_loss_beta)

    def forward(self, logits: Tensor, deltas: Tensor, samples: Samples) -> dict[str, Tensor]:
        positive = samples.gt_index >= 0
        labels = torch.where(positive, samples.gt_labels, logits.size(1) - 1 if self.background_last else 0)
        total = samples.weights.sum().clamp(min=1)
        class_losses = functional.cross_entropy(at_least_fp32(logits), labels, reduction="none")

        if deltas.size(1) > 4:
            rows = torch.arange(deltas.size(0), device=deltas.device)
            deltas = deltas.unflatten(1, [-1, 4])[rows, torch.where(positive, labels, 0)]
        targets = encode(self.coder, samples.boxes, samples.gt_boxes)
        return {
            "loss_classifier": (class_losses * samples.weights).sum() / total,
            "loss_box_reg": regression_loss(deltas, targets, positive, self.beta) / total,
        }
