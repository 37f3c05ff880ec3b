"""The keypoint branch: its default layers, its loss, and the part of `RoIHead` that runs them."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...ops import decode_keypoints
from ..box.layers import at_least_fp32
from ..probe import probe
from ..sampling.samples import Samples, matched
from ..targets import GroundTruth
from .branch import RoIs
from .mask import LossOfRows, kaiming_init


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


class KeypointBranch(nn.Module):
    """Its target and its output are "keypoints". Its layers are the head's own children, as in torchvision."""

    if TYPE_CHECKING:  # modules or None, whose exact types TorchScript must infer from each instance
        keypoint_roi_pool: Any
        keypoint_head: Any
        keypoint_predictor: Any
        keypoint_loss: Any
        in_channels: int
        num_keypoints: int
        softmax_keypoint_scores: bool

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "keypoint_predictor" and isinstance(getattr(value, "kps_score_lowres", None), nn.ConvTranspose2d):
            self.num_keypoints = value.kps_score_lowres.out_channels

    def _add_keypoints(
        self, pool: nn.Module, head: nn.Module | None, predictor: nn.Module | None, loss: LossOfRows | None, count: int
    ) -> None:
        """Those that are not given are the usual ones, sized to fit."""
        if head is None:
            head = KeypointLayers(probe(pool, [], self.in_channels).size(1))
        if predictor is None:
            predictor = KeypointPredictor(probe(pool, [head], self.in_channels).size(1), count)
        self.keypoint_roi_pool, self.keypoint_head, self.keypoint_predictor = pool, head, predictor
        self.num_keypoints = probe(pool, [head, predictor], self.in_channels).size(1)
        self.keypoint_loss = loss or KeypointLoss()

    def _heatmaps(self, features: list[Tensor], rois: RoIs) -> Tensor:
        pooled = self.keypoint_roi_pool(features, rois.boxes, rois.image_index)
        heatmaps: Tensor = self.keypoint_predictor(self.keypoint_head(pooled))
        return heatmaps

    def _keypoints(self, heatmaps: Tensor, rois: RoIs) -> Tensor:
        """[N, num_keypoints, 3]: x, y and score."""
        return decode_keypoints(heatmaps.detach(), rois.boxes, self.softmax_keypoint_scores)

    def _keypoint_loss(
        self, heatmaps: Tensor, samples: Samples, gt: GroundTruth, targets: list[dict[str, Tensor]]
    ) -> Tensor:
        keypoints = matched(targets, "keypoints", samples, gt, [self.num_keypoints, 3])
        loss: Tensor = self.keypoint_loss(heatmaps, keypoints.float(), samples)
        return loss
