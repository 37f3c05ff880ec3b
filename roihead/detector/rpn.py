"""The region proposal network: the caller's layers, our proposals op, and the losses."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..head import BoxCoder, GroundTruth, Sampler, SmoothL1Loss
from ..head.box.coder import constants
from ..head.box.layers import at_least_fp32
from ..head.box.oriented import enclosing_boxes, from_upright
from ..ops import select_oriented_proposals, select_proposals
from ..ops.presets import TORCHVISION, Preset


class RegionProposals(nn.Module):
    """Proposes boxes from the feature maps.

    Args:
        head: from a list of maps to a list of objectness [B, A, H, W] and a list of deltas [B, 4 * A, H, W].
        cell_anchors: [A, 4] for each level: the anchors of the top left cell.
        sampler: picks the anchors to train on.
        top_per_level: how many anchors of a level go into NMS, in training and in inference.
        max_proposals: how many come out, in training and in inference.
        preset: gives the box coder, the least size and the loss's beta.
        strides: between each level's anchors. By default the padded size over the map's, as in torchvision.
        levels: which of the backbone's maps the head gets. By default all.
        regression_loss: as in `RoIHead`.
        coder: one of head/box/oriented.py, for oriented proposals. Then an anchor has `coder.width` deltas.
        angles: with detectron2's coder, those that a cell's anchors take in turn.
    """

    strides: list[int]
    levels: list[int]
    angles: list[float]

    def __init__(
        self,
        head: nn.Module,
        cell_anchors: Sequence[Tensor],
        sampler: Sampler,
        top_per_level: tuple[int, int],
        max_proposals: tuple[int, int],
        nms_thresh: float,
        score_thresh: float,
        preset: Preset = TORCHVISION,
        strides: Sequence[int] = (),
        levels: Sequence[int] = (),
        regression_loss: nn.Module | None = None,
        coder: nn.Module | None = None,
        angles: Sequence[float] = (),
    ) -> None:
        super().__init__()
        self.head = head
        self.sampler = sampler
        self.strides = list(strides)
        self.levels = list(levels)
        self.cell_anchors: list[float] = torch.cat(list(cell_anchors)).double().flatten().tolist()
        self.top_per_level = top_per_level
        self.max_proposals = max_proposals
        self.nms_thresh = float(nms_thresh)
        self.score_thresh = float(score_thresh)
        self.coder: Any = coder or BoxCoder(preset)
        self.angles = [float(angle) for angle in angles]
        self.min_size = float(preset.min_size)
        self.regression_loss = regression_loss or SmoothL1Loss(preset.box_loss_beta)

    def forward(
        self,
        images: Tensor,
        image_sizes: Tensor,
        features: list[Tensor],
        gt: GroundTruth | None = None,
        regions: Tensor | None = None,
        padded: bool = False,
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Returns the proposals [B, R, 4], their count [B] and, given ground truth, the losses.

        No background is drawn from `regions` [B, M, 4]. With `padded` the losses need no sync.
        """
        objectness, deltas = self.head([features[level] for level in self.levels] if len(self.levels) else features)
        proposals, _, count = self._select(images, image_sizes, objectness, deltas)
        losses: dict[str, Tensor] = {}
        if gt is not None:
            anchors, matched = self._anchors(images, objectness), gt
            if anchors.size(1) < gt.boxes.size(2):
                matched = GroundTruth(enclosing_boxes(gt.boxes), gt.labels, gt.count)
            image, row, match = self._sample(anchors.expand(gt.boxes.size(0), -1, -1), matched, regions, padded)
            losses = self._losses(anchors[row], objectness, deltas, gt, (image, row, match))
        return proposals, count, losses

    def _select(
        self, images: Tensor, image_sizes: Tensor, objectness: list[Tensor], deltas: list[Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        top = self.top_per_level[0] if self.training else self.top_per_level[1]
        most = self.max_proposals[0] if self.training else self.max_proposals[1]
        if hasattr(self.coder, "is_oriented"):
            return select_oriented_proposals(
                images,
                image_sizes,
                objectness,
                deltas,
                self.cell_anchors,
                self.strides,
                self.coder.weights,
                top_per_level=top,
                max_proposals=most,
                score_threshold=self.score_thresh,
                iou_threshold=self.nms_thresh,
                max_log_scale=self.coder.max_log_scale,
                min_size=self.min_size,
                as_detectron2=self.coder.as_detectron2,
                angles=self.angles,
            )
        else:
            return select_proposals(
                images,
                image_sizes,
                objectness,
                deltas,
                self.cell_anchors,
                self.strides,
                top_per_level=top,
                max_proposals=most,
                score_threshold=self.score_thresh,
                iou_threshold=self.nms_thresh,
                coder_weights=self.coder.weights,
                coder_means=self.coder.means,
                max_log_scale=self.coder.max_log_scale,
                clamp_both_signs=self.coder.clamp_both_signs,
                min_size=self.min_size,
            )

    def _anchors(self, images: Tensor, objectness: list[Tensor]) -> Tensor:
        """[N, 4], or [N, 5] with angles. By level, cell anchor, row and column: the order of the maps' own elements."""
        device = images.device
        cells = constants(self.cell_anchors, torch.empty(0, dtype=torch.float32, device=device)).view(-1, 1, 1, 4)
        anchors: list[Tensor] = []
        for level, cell in enumerate(cells.split([logits.size(1) for logits in objectness])):
            height, width = objectness[level].size(2), objectness[level].size(3)
            step_y = self.strides[level] if len(self.strides) else images.size(2) // height
            step_x = self.strides[level] if len(self.strides) else images.size(3) // width
            y = (torch.arange(height, device=device) * step_y)[:, None].expand(height, width)
            x = (torch.arange(width, device=device) * step_x)[None, :].expand(height, width)
            anchors.append((cell + torch.stack([x, y, x, y], dim=2)).view(-1, 4))
            if len(self.angles):
                angles = constants(self.angles, cells).repeat(cell.size(0))[: cell.size(0), None]
                anchors[-1] = from_upright(anchors[-1], angles.expand(-1, height * width).flatten())
        return torch.cat(anchors)

    def _sample(
        self, anchors: Tensor, gt: GroundTruth, regions: Tensor | None, padded: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        if regions is not None:
            if hasattr(self.sampler, "outside"):
                anchors = self.sampler.outside(regions, anchors, gt)
            else:
                raise ValueError("ignore_boxes need a sampler that is a roihead.head.Sampler")
        if hasattr(self.sampler, "is_stock"):
            image, row, match = self.sampler(anchors, gt, None, padded)
        else:
            image, row, match = self.sampler(anchors, gt)
        return image, row, match

    def _losses(
        self,
        anchors: Tensor,
        objectness: list[Tensor],
        deltas: list[Tensor],
        gt: GroundTruth,
        drawn: tuple[Tensor, Tensor, Tensor],
    ) -> dict[str, Tensor]:
        image, row, match = drawn
        real, positive = match >= -1, match >= 0
        logits = at_least_fp32(torch.cat([level.flatten(1) for level in objectness], dim=1)[image, row])
        offsets = torch.cat(
            [level.unflatten(1, [-1, self.coder.width]).transpose(1, 2).flatten(2) for level in deltas], dim=2
        )
        wanted = gt.boxes[image, match.clamp(min=0)]
        predicted = torch.where(positive[:, None], at_least_fp32(offsets[image, :, row]), 0.0)
        if hasattr(self.regression_loss, "takes_boxes"):
            predicted = self.coder.decode(anchors, predicted)
        else:
            wanted = torch.where(positive[:, None], self.coder.encode(anchors, wanted), 0.0)
        box_loss = torch.where(positive, self.regression_loss(predicted, wanted.to(predicted.dtype)), 0.0).sum()
        losses = functional.binary_cross_entropy_with_logits(logits, positive.to(logits.dtype), reduction="none")
        total = real.sum().clamp(min=1)
        return {"loss_objectness": (losses * real).sum() / total, "loss_rpn_box_reg": box_loss / total}
