"""Samplers: each draws a balanced set of boxes to train on."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ...ops import match_boxes, match_regions, sample_boxes
from ..box.oriented import enclosing_boxes
from ..targets import GroundTruth
from .matcher import Matcher, of_the_matcher
from .samples import real_rows


class Sampler(nn.Module):
    """Matches boxes to objects, and draws each image's at random from torch's generator. Override `priority` to choose.

    Args:
        samples_per_image: at most this many.
        positive_fraction: at most this share of them are foreground.
        foreground_iou: a box with at least this overlap is foreground.
        background_iou: a box with less is background. Those in between are ignored.
        keep_best: whether each object's best boxes are foreground however low their overlap.
        matcher: your own, in place of those three.
        ignore_share: a box is no background if more than this share of it lies in one of a target's `ignore_boxes`.
    """

    foreground_iou = of_the_matcher("foreground_iou")
    background_iou = of_the_matcher("background_iou")
    keep_best = of_the_matcher("keep_best")
    __jit_unused_properties__ = ("foreground_iou", "background_iou", "keep_best")

    if TYPE_CHECKING:  # a module, whose exact type TorchScript must infer from each instance
        matcher: Any

    def __init__(
        self,
        samples_per_image: int = 512,
        positive_fraction: float = 0.25,
        foreground_iou: float = 0.5,
        background_iou: float = 0.5,
        keep_best: bool = False,
        *,
        matcher: nn.Module | None = None,
        ignore_share: float = 0.5,
    ) -> None:
        super().__init__()
        if samples_per_image < 1 or not 0 <= positive_fraction <= 1 or not 0 <= ignore_share <= 1:
            raise ValueError("samples_per_image must be positive, and positive_fraction and ignore_share within 0..1")
        self.samples_per_image = samples_per_image
        self.positive_fraction = float(positive_fraction)
        self.matcher = matcher or Matcher(foreground_iou, background_iou, keep_best)
        self.ignore_share = float(ignore_share)
        if isinstance(self, OHEMSampler):
            self.needs_losses = True  # a script does not see the attributes of a class
        if type(self).forward is Sampler.forward:
            self.is_stock = True  # see "Note: markers" in stage.py

    def forward(
        self, boxes: Tensor, gt: GroundTruth, losses: Tensor | None = None, padded: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Samples `boxes` [B, N, 4], leaving out those that are not finite. An override gets only those and `gt`.

        Args:
            losses: [B, N], the classifier's for each box, if the sampler has the attribute `needs_losses`.
            padded: gives every image equally many rows, with its foreground first and padding last.

        Returns:
            Each sample's image, its row, and its object, or -1 for the background and -2 for padding: three [S] int64.
        """
        match = self.matcher(boxes, gt)
        most = 0x7FFFFFFF
        rows, matched = sample_boxes(
            match,
            self.priority(boxes, gt, match, losses),
            min(self.samples_per_image, most),
            min(int(self.samples_per_image * self.positive_fraction), most),
        )
        image = torch.arange(rows.size(0), device=rows.device)[:, None].expand_as(rows).contiguous().flatten()
        rows, matched = rows.flatten().long(), matched.flatten().long()
        if padded:
            return image, rows, matched
        real = real_rows(matched, image)
        return image[real], rows[real], matched[real]

    def priority(self, boxes: Tensor, gt: GroundTruth, match: Tensor, losses: Tensor | None) -> Tensor:
        """[B, N] floats. The foreground and the background of the highest priority are drawn."""
        return torch.rand(match.shape, device=match.device)

    def outside(self, regions: Tensor, boxes: Tensor, gt: GroundTruth) -> Tensor:
        """`boxes`, with NaN for those that lie in one of `regions` [B, M, 4] and have no object."""
        count = torch.full_like(gt.count, regions.size(1))
        is_inside = (
            match_regions(enclosing_boxes(boxes) if boxes.size(2) == 5 else boxes, regions, count, self.ignore_share)
            >= 0
        )
        return boxes.masked_fill((is_inside & (self.matcher(boxes, gt) < 0)).unsqueeze(2), float("nan"))


class OHEMSampler(Sampler):
    """Online hard example mining (Shrivastava et al., 2016): draws the boxes that the classifier gets most wrong.

    That takes one more pass of the first stage, over all proposals.
    """

    def priority(self, boxes: Tensor, gt: GroundTruth, match: Tensor, losses: Tensor | None) -> Tensor:
        if losses is None:
            raise ValueError("an OHEMSampler needs the classifier's losses, which only a RoIHead gives it")
        return losses


class IoUBalancedSampler(Sampler):
    """Libra R-CNN's (Pang et al., 2019): draws the background evenly from equal ranges of overlap.

    Where a range runs out, the others make up for it evenly. The other arguments are those of `Sampler`.

    Args:
        bins: how many ranges there are between 0 and `background_iou`.
    """

    def __init__(
        self,
        samples_per_image: int = 512,
        positive_fraction: float = 0.25,
        foreground_iou: float = 0.5,
        background_iou: float = 0.5,
        keep_best: bool = False,
        *,
        bins: int = 3,
        ignore_share: float = 0.5,
    ) -> None:
        super().__init__(
            samples_per_image, positive_fraction, foreground_iou, background_iou, keep_best, ignore_share=ignore_share
        )
        if bins < 1:
            raise ValueError(f"bins must be at least 1, not {bins}")
        self.bins = bins

    def priority(self, boxes: Tensor, gt: GroundTruth, match: Tensor, losses: Tensor | None) -> Tensor:
        bins = torch.zeros_like(match)
        for step in range(1, self.bins):
            edge = self.matcher.background_iou * step / self.bins
            bins += match_boxes(boxes, gt.boxes, gt.count, edge, edge) >= 0
        # In a random order each box takes its turn within its range, and all first turns come before any second.
        order = torch.rand(match.shape, device=match.device).argsort(dim=1)
        ranges = torch.arange(self.bins, device=match.device)
        is_in = torch.where(match == -1, bins, -1).gather(1, order).unsqueeze(2) == ranges
        turn = torch.zeros_like(order).scatter(1, order, (is_in.cumsum(1) * is_in).sum(2))
        return torch.rand(match.shape, device=match.device) - turn
