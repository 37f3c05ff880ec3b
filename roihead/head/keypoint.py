"""The keypoint branch: its default layers and its loss."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from .box import at_least_fp32
from .mask import kaiming_init
from .probe import probe
from .sampling import Samples


class KeypointLayers(nn.Sequential):
    """3 by 3 convolutions, named as in torchvision: [N, C, H, W] to [N, width, H, W]."""

    def __init__(self, in_channels: int, width: int = 512, depth: int = 8) -> None:
        super().__init__()
        for size in [in_channels] + [width] * (depth - 1):
            self.extend([nn.Conv2d(size, width, 3, padding=1), nn.ReLU(inplace=True)])
        kaiming_init(self)


class KeypointPredictor(nn.Module):
    """[N, C, H, W] to heatmaps [N, num_keypoints, 4H, 4W]."""

    def __init__(self, in_channels: int, num_keypoints: int) -> None:
        super().__init__()
        self.kps_score_lowres = nn.ConvTranspose2d(in_channels, num_keypoints, 4, stride=2, padding=1)
        kaiming_init(self)

    def forward(self, x: Tensor) -> Tensor:
        return functional.interpolate(self.kps_score_lowres(x), scale_factor=2.0, mode="bilinear")


def complete_keypoint(
    pool: nn.Module, head: nn.Module | None, predictor: nn.Module | None, channels: int, keypoints: int
) -> tuple[nn.Module, nn.Module, int]:
    """As `complete_box`, with the number of keypoints that the predictor gives."""
    if head is None:
        head = KeypointLayers(probe(pool, [], channels).size(1))
    if predictor is None:
        predictor = KeypointPredictor(probe(pool, [head], channels).size(1), keypoints)
    return head, predictor, probe(pool, [head, predictor], channels).size(1)


class KeypointLoss(nn.Module):
    """The mean cross entropy of heatmaps [S, K, H, W], over the keypoints [S, K, 3] labelled within their box."""

    def forward(self, heatmaps: Tensor, keypoints: Tensor, samples: Samples) -> Tensor:
        x = _cell(keypoints[:, :, 0], samples.boxes[:, 0:1], samples.boxes[:, 2:3], heatmaps.size(3))
        y = _cell(keypoints[:, :, 1], samples.boxes[:, 1:2], samples.boxes[:, 3:4], heatmaps.size(2))
        counts = ((x >= 0) & (y >= 0) & (keypoints[:, :, 2] > 0)).flatten()
        cells = torch.where(counts, (y * heatmaps.size(3) + x).flatten(), 0)
        losses = functional.cross_entropy(at_least_fp32(heatmaps).flatten(2).flatten(0, 1), cells, reduction="none")
        return (losses * counts).sum() / counts.sum().clamp(min=1)


def _cell(position: Tensor, low: Tensor, high: Tensor, cells: int) -> Tensor:
    """A position's cell along one side of its box, or -1 outside. The far edge belongs to the last cell."""
    cell = torch.where(position == high, cells - 1.0, ((position - low) * (cells / (high - low))).floor())
    return torch.where((cell >= 0) & (cell < cells), cell, -1.0).long()
