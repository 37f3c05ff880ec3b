"""The module that joins the branches."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..ops import PyramidRoIAlign, select_detections, valid_rows
from ..ops.presets import TORCHVISION, Preset
from .box import BoxLayers, BoxLoss, BoxPredictor
from .probe import probe
from .sampling import Sampler, candidates, gather_samples
from .targets import GroundTruth, check_shapes, check_values, pad_targets


class RoIHead(nn.Module):
    """The second stage of a detector: from features and proposals to detections or, given targets, to losses.

    Args:
        in_channels: of each feature map.
        num_classes: with the background.
        strides: of the feature maps, finest first.
        box_pool: (features, boxes [K, 4], image_index [K]) to [K, C, H, W]. By default RoIAlign to 7 by 7.
        box_head: from those to [K, ...]. By default two layers of 1,024.
        box_predictor: from those to logits [K, num_classes] and deltas [K, 4 * num_classes] or [K, 4].
        sampler: picks the RoIs to train on.
        score_thresh: a detection's score is greater.
        nms_thresh: a detection overlaps no better one of its class by more.
        detections_per_img: D.
        nms_across_classes: whether detections of different classes suppress each other too.
        preset: the conventions of the library whose results to reproduce.
    """

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        strides: Sequence[float] = (4, 8, 16, 32),
        *,
        box_pool: nn.Module | None = None,
        box_head: nn.Module | None = None,
        box_predictor: nn.Module | None = None,
        sampler: Sampler | None = None,
        score_thresh: float = 0.05,
        nms_thresh: float = 0.5,
        detections_per_img: int = 100,
        nms_across_classes: bool = False,
        preset: Preset = TORCHVISION,
    ) -> None:
        super().__init__()
        if num_classes < 2:
            raise ValueError(f"num_classes includes the background, so it must be at least 2, not {num_classes}")
        self.in_channels = in_channels
        self.num_classes = num_classes
        self.strides = [float(stride) for stride in strides]
        self.sampler = Sampler() if sampler is None else sampler

        # The layers are direct children under torchvision's names, so that the state dicts agree even once scripted.
        self.box_roi_pool = PyramidRoIAlign(7, strides, preset=preset) if box_pool is None else box_pool
        if box_head is None:
            box_head = BoxLayers(probe(self.box_roi_pool, [], in_channels).numel())
        self.box_head = box_head
        if box_predictor is None:
            box_predictor = BoxPredictor(probe(self.box_roi_pool, [box_head], in_channels).numel(), num_classes)
        self.box_predictor = box_predictor
        self.box_loss = BoxLoss(preset)

        self.score_thresh = float(score_thresh)
        self.nms_thresh = float(nms_thresh)
        self.detections_per_img = detections_per_img
        self.nms_across_classes = nms_across_classes
        self.background_last = preset.background_last
        self.coder_weights = _four_floats(preset.coder_weights)
        self.coder_means = _four_floats(preset.coder_means)
        self.max_log_scale = float(preset.max_log_scale)
        self.clamp_both_signs = preset.clamp_both_signs
        self.min_size = float(preset.min_size)

    def forward(
        self,
        features: list[Tensor],
        proposals: Tensor,
        proposal_count: Tensor,
        image_sizes: Tensor,
        targets: list[dict[str, Tensor]] | None = None,
    ) -> dict[str, Tensor]:
        """Detects or, given targets, computes the losses. Either works in training and in eval mode.

        Args:
            features: [B, C, H, W] for each stride. Any further maps are ignored.
            proposals: [B, R, 4], padded.
            proposal_count: [B] integers: how many of an image's proposals are real.
            image_sizes: [B, 2] integers: each image's height and width before padding.
            targets: for each image, `boxes` [N, 4] and `labels` [N].

        Returns:
            The fields of `roihead.ops.Detections` by name, or the scalar losses by name.
        """
        if targets is None:
            return self.detect(features, proposals, proposal_count, image_sizes)
        self.check_targets(targets, proposals.size(0))
        return self.losses(features, proposals, proposal_count, pad_targets(targets, proposals.device))

    def detect(
        self, features: list[Tensor], proposals: Tensor, proposal_count: Tensor, image_sizes: Tensor
    ) -> dict[str, Tensor]:
        rows = valid_rows(proposals, proposal_count)
        logits, deltas = self.box_predictor(self.box_head(self.box_roi_pool(features, rows.boxes, rows.image_index)))
        position = rows.position.long()
        found = select_detections(
            proposals,
            proposal_count,
            image_sizes,
            logits[position],
            deltas[position],
            torch.full([1], self.score_thresh, dtype=torch.float32, device=proposals.device),
            torch.full([1], self.nms_thresh, dtype=torch.float32, device=proposals.device),
            self.detections_per_img,
            self.nms_across_classes,
            self.background_last,
            self.coder_weights,
            self.coder_means,
            self.max_log_scale,
            self.clamp_both_signs,
            self.min_size,
        )
        return {
            "boxes": found.boxes,
            "scores": found.scores,
            "labels": found.labels,
            "source": found.source,
            "count": found.count,
        }

    def losses(
        self, features: list[Tensor], proposals: Tensor, proposal_count: Tensor, gt: GroundTruth
    ) -> dict[str, Tensor]:
        boxes = candidates(proposals, proposal_count, gt)
        image_index, row, gt_index = self.sampler(boxes, gt)
        samples = gather_samples(boxes[image_index, row], image_index, gt_index, gt)
        pooled = self.box_roi_pool(features, samples.boxes, samples.image_index)
        logits, deltas = self.box_predictor(self.box_head(pooled))
        losses: dict[str, Tensor] = self.box_loss(logits, deltas, samples)
        return losses

    def check_targets(self, targets: list[dict[str, Tensor]], images: int) -> None:
        """Raises an error that names the image and the object."""
        check_shapes(targets, images)
        first_label = 0 if self.background_last else 1
        check_values(targets, first_label, first_label + self.num_classes - 2)


def _four_floats(values: Sequence[float]) -> tuple[float, float, float, float]:
    a, b, c, d = map(float, values)
    return a, b, c, d
