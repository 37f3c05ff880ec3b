"""Samplers: each draws a balanced set of boxes to train on."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ...ops import match_boxes, match_regions, sample_boxes
from ..box.oriented import enclosing_boxes, jitter_boxes
from ..targets import GroundTruth
from .matcher import Matcher
from .samples import candidate_boxes, real_rows


class Sampler(nn.Module):
    """Matches boxes to objects, and draws samples at random from torch's generator.

    To choose the samples in another way, override `priority`.

    Args:
        samples_per_image: the greatest number of samples in an image.
        positive_fraction: the greatest fraction of `samples_per_image` that may be foreground.
        foreground_iou: a box whose IoU with an object is at least this is foreground.
        background_iou: a box whose best IoU is below this is background. Boxes between the two limits are left out.
        keep_best: whether the boxes that overlap an object most are foreground, however low their IoU is.
        matcher: a custom matcher, which replaces `foreground_iou`, `background_iou` and `keep_best`.
        ignore_share: a box is never drawn as background if more than this fraction of its area lies in one of a
            target's `ignore_boxes`.

    Attributes:
        jittered_copies: how many randomly moved copies of each object join the proposals. They give the head
            foreground to learn from while the RPN is still poor.
        needs_losses: set it to True in a subclass to get each box's classification loss in `forward` and `priority`.
        has_fixed_layout: whether `forward` is not overridden. The head then knows where a padded result has its
            foreground and its padding, and can use the result with no sync.
    """

    __constants__ = ("needs_losses",)  # see "Note: conditions in TorchScript" in box/stage.py

    needs_losses = False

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
        self.jittered_copies = 0
        self.needs_losses = type(self).needs_losses  # a script does not see the attributes of a class
        self.has_fixed_layout = type(self).forward is Sampler.forward

    def forward(
        self, boxes: Tensor, gt: GroundTruth, losses: Tensor | None = None, padded: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Samples `boxes` [B, N, 4], leaving out those that are not finite.

        An override takes the same arguments. It may ignore `padded`, and return its samples in any order.

        Args:
            losses: [B, N], the classifier's loss for each box, if `needs_losses` is set.
            padded: gives every image equally many rows, with its foreground first and padding last.

        Returns:
            Three [S] int64 tensors: each sample's image, its row among that image's `boxes`, and its match. A match is
            the index of an object, -1 for the background, or -2 for padding.
        """
        match = self.matcher(boxes, gt)
        priority = self.priority(boxes, gt, match, losses)
        max_int32 = 0x7FFFFFFF  # the op takes 32-bit limits, and a user may give a huge number to mean "all"
        rows, sample_match = sample_boxes(
            match, priority, min(self.samples_per_image, max_int32), min(self.max_foreground(), max_int32)
        )
        image_index = torch.arange(rows.size(0), device=rows.device)[:, None].expand_as(rows).contiguous().flatten()
        rows = rows.flatten().long()
        sample_match = sample_match.flatten().long()
        if padded:
            return image_index, rows, sample_match
        keep = real_rows(sample_match, image_index)
        return image_index[keep], rows[keep], sample_match[keep]

    def candidates(self, proposals: Tensor, proposal_count: Tensor, gt: GroundTruth) -> Tensor:
        """Returns the boxes to draw from: the proposals, the objects and any jittered copies. Padding is NaN."""
        boxes = candidate_boxes(proposals, proposal_count, gt)
        if self.jittered_copies == 0:
            return boxes
        copies = boxes[:, proposals.size(1) :].repeat(1, self.jittered_copies, 1)
        jittered = jitter_boxes(copies) if boxes.size(2) == 5 else _jitter_upright_boxes(copies)
        return torch.cat([boxes, jittered], dim=1)

    def max_foreground(self) -> int:
        """Returns how many of an image's samples can be foreground."""
        return int(self.samples_per_image * self.positive_fraction)

    def priority(self, boxes: Tensor, gt: GroundTruth, match: Tensor, losses: Tensor | None) -> Tensor:
        """Returns [B, N] floats. The foreground and the background boxes of the highest priority are drawn."""
        return torch.rand(match.shape, device=match.device)

    def outside(self, regions: Tensor, boxes: Tensor, gt: GroundTruth) -> Tensor:
        """Returns `boxes`, with NaN in place of each box that lies in one of `regions` [B, M, 4] and matches no object.

        `forward` never draws a box of NaN, so no background comes from the regions.
        """
        upright_boxes = enclosing_boxes(boxes) if boxes.size(2) == 5 else boxes
        region_count = torch.full_like(gt.count, regions.size(1))
        is_inside = match_regions(upright_boxes, regions, region_count, self.ignore_share) >= 0
        has_no_object = self.matcher(boxes, gt) < 0
        return boxes.masked_fill((is_inside & has_no_object).unsqueeze(2), float("nan"))


def _jitter_upright_boxes(boxes: Tensor) -> Tensor:
    """Moves each side of boxes [B, N, 4] at random, by about 10% of the box's width or height."""
    sides = boxes[:, :, 2:] - boxes[:, :, :2]
    return boxes + 0.1 * torch.randn_like(boxes) * sides.repeat(1, 1, 2)


class OHEMSampler(Sampler):
    """Online hard example mining (Shrivastava et al., 2016): draws the boxes that the classifier gets most wrong.

    That takes one more pass of the first stage, over all proposals.
    """

    needs_losses = True

    def priority(self, boxes: Tensor, gt: GroundTruth, match: Tensor, losses: Tensor | None) -> Tensor:
        if losses is None:
            raise ValueError("an OHEMSampler needs the classifier's losses, which only a RoIHead gives it")
        return losses


class IoUBalancedSampler(Sampler):
    """Libra R-CNN's sampler (Pang et al., 2019): draws the background evenly from equal ranges of overlap.

    If a range has too few boxes, the other ranges supply the rest evenly. `Sampler` explains the other arguments.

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
        # A box's bin is the number of the bins' lower IoU limits, above 0, that the box reaches with some object.
        bin_index = torch.zeros_like(match)
        for step in range(1, self.bins):
            min_iou = self.matcher.background_iou * step / self.bins
            bin_index += match_boxes(boxes, gt.boxes, gt.count, min_iou, min_iou) >= 0
        bin_index = torch.where(match == -1, bin_index, -1)  # only the background is binned

        # Number the boxes of each bin in a random order. Every bin's first box is then drawn before any second box.
        order = torch.rand(match.shape, device=match.device).argsort(dim=1)
        is_in_bin = bin_index.gather(1, order).unsqueeze(2) == torch.arange(self.bins, device=match.device)
        shuffled_rank = (is_in_bin.cumsum(1) * is_in_bin).sum(2)
        rank_in_bin = torch.zeros_like(order).scatter(1, order, shuffled_rank)
        # A lower rank always wins. The random fraction breaks ties, and alone orders the foreground, whose rank is 0.
        return torch.rand(match.shape, device=match.device) - rank_in_bin
