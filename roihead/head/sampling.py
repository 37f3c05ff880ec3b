"""Matches boxes to objects, and draws a balanced sample of them to train on."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..ops import match_boxes
from ..ops.padding import real_slots
from .targets import GroundTruth, require


class Samples(NamedTuple):
    """The RoIs that a branch trains on, image by image."""

    boxes: Tensor  # [S, 4]
    image_index: Tensor  # [S] int64
    gt_index: Tensor  # [S] int64: the matched object within its image, or -1 for the background
    gt_boxes: Tensor  # [S, 4], meaningless for the background
    gt_labels: Tensor  # [S] int64, meaningless for the background
    weights: Tensor  # [S]: 1, or 0 for the one row that stands in when there is none, so that every layer still runs


class Sampler(nn.Module):
    """Labels boxes by their best overlap with an object, and samples each image's at random from torch's generator.

    Args:
        samples_per_image: at most this many.
        positive_fraction: at most this share of them are foreground.
        foreground_iou: a box with at least this overlap is foreground.
        background_iou: a box with less is background. Those in between are ignored.
        keep_best: whether each object's best boxes are foreground however low their overlap.
    """

    def __init__(
        self,
        samples_per_image: int = 512,
        positive_fraction: float = 0.25,
        foreground_iou: float = 0.5,
        background_iou: float = 0.5,
        keep_best: bool = False,
    ) -> None:
        super().__init__()
        if samples_per_image < 1 or not 0 <= positive_fraction <= 1:
            raise ValueError("samples_per_image must be positive, and positive_fraction within 0..1")
        if background_iou > foreground_iou:
            raise ValueError(f"background_iou {background_iou} must not be above foreground_iou {foreground_iou}")
        self.samples_per_image = samples_per_image
        self.positive_fraction = float(positive_fraction)
        self.foreground_iou = float(foreground_iou)
        self.background_iou = float(background_iou)
        self.keep_best = keep_best

    def forward(self, boxes: Tensor, gt: GroundTruth) -> tuple[Tensor, Tensor, Tensor]:
        """Samples `boxes` [B, N, 4], leaving out those that are not finite.

        Returns each sample's image, its row, and its object or -1 for the background: three [S] int64.
        """
        match = match_boxes(boxes, gt.boxes, gt.count, self.foreground_iou, self.background_iou, self.keep_best)
        luck = torch.rand(match.shape, device=match.device)
        most = min(self.samples_per_image, match.size(1))
        most_positive = min(int(self.samples_per_image * self.positive_fraction), most)
        positive_luck, positive_rows = torch.where(match >= 0, luck, -1.0).topk(most_positive)
        negative_luck, negative_rows = torch.where(match == -1, luck, -1.0).topk(most)
        is_positive = positive_luck >= 0
        is_negative = (negative_luck >= 0) & real_slots(self.samples_per_image - is_positive.sum(1), most)
        drawn = torch.cat([is_positive, is_negative], dim=1).nonzero()
        image = drawn[:, 0]
        row = torch.cat([positive_rows, negative_rows], dim=1)[image, drawn[:, 1]]
        return image, row, match[image, row].long()


def candidates(proposals: Tensor, proposal_count: Tensor, gt: GroundTruth) -> Tensor:
    """[B, R + G, 4]: the proposals and then the objects' own boxes, with NaN for padding."""
    real = torch.cat([real_slots(proposal_count, proposals.size(1)), real_slots(gt.count, gt.boxes.size(1))], dim=1)
    return torch.where(real.unsqueeze(2), torch.cat([proposals.detach().float(), gt.boxes], dim=1), float("nan"))


def gather_samples(boxes: Tensor, image_index: Tensor, gt_index: Tensor, gt: GroundTruth) -> Samples:
    weights = torch.ones(boxes.size(0), device=boxes.device)
    if boxes.size(0) == 0:
        boxes, weights = boxes.new_zeros(1, 4), weights.new_zeros(1)
        image_index, gt_index = image_index.new_zeros(1), gt_index.new_full([1], -1)
    matched = gt_index.clamp(min=0)
    return Samples(
        boxes, image_index, gt_index, gt.boxes[image_index, matched], gt.labels[image_index, matched], weights
    )


def into_images(values: Tensor, samples: Samples, images: int, samples_per_image: int) -> tuple[Tensor, Tensor]:
    """From the samples' `values` [S, n] to padded [B, R, n], and each sample's row there [S]."""
    image = samples.image_index.contiguous()
    row = torch.arange(image.size(0), device=image.device) - torch.searchsorted(image, image)
    padded = values.new_zeros(images, min(samples_per_image, image.size(0)), values.size(1))
    return padded.index_put([image, row], values), row


def foreground(samples: Samples, gt: GroundTruth) -> Samples:
    rows = (samples.gt_index >= 0).nonzero()[:, 0]
    return gather_samples(samples.boxes[rows], samples.image_index[rows], samples.gt_index[rows], gt)


def matched(
    targets: list[dict[str, Tensor]], key: str, samples: Samples, gt: GroundTruth, shape: list[int] | None = None
) -> Tensor:
    """[S, ...]: the row of `key` for each foreground sample's object, or zeros for the row that stands in.

    With no objects at all, a row has `shape`, or else the shape that the first image's empty tensor shows.
    """
    present: list[Tensor] = []
    for target in targets:
        if target["labels"].numel() > 0:
            present.append(target[key])
    if len(present) > 0:
        return torch.cat(present)[(gt.count.cumsum(0) - gt.count)[samples.image_index] + samples.gt_index]
    if shape is not None:
        return samples.boxes.new_zeros([1] + shape)  # noqa: RUF005, since TorchScript cannot unpack
    empty = require(targets[0], key, 0)
    return empty.new_zeros([1] + list(empty.shape[1:]))  # noqa: RUF005
