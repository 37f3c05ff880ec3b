"""Parts and branches as a user would write them, from public names only."""

import torch
from torch import Tensor, nn

from roihead import ops
from roihead.head import BoxCoder, Branch, GroundTruth, Limits, RoIs, Sampler, Samples


class Geometry(Branch):
    """Has a target and an output of every kind, reads the masks, and ranks the detections by their width."""

    def __init__(self, channels=8):
        kinds = {"tip": "points", "whole": "boxes", "amodal": "masks"}
        super().__init__(kinds | {"filled": "values", "scores": "values"}, kinds, mask_size=6)
        self.pool = ops.PyramidRoIAlign(6, (4, 8))
        self.conv = nn.Conv2d(channels, 1, 1)

    def forward(self, features: list[Tensor], rois: RoIs, earlier: dict[str, Tensor]) -> dict[str, Tensor]:
        logits = self.conv(self.pool(features, rois.boxes, rois.image_index))[:, 0]
        tip = torch.cat([rois.boxes[:, :2], rois.scores[:, None]], dim=1)[:, None]
        return {
            "tip": tip,
            "whole": rois.boxes * 0.5,
            "amodal": logits.sigmoid(),
            "filled": earlier["masks"].mean([1, 2]),
            "scores": rois.scores * (rois.boxes[:, 2] - rois.boxes[:, 0]) / 200,
            "logits": logits,
        }

    def losses(self, outputs: dict[str, Tensor], targets: dict[str, Tensor], samples: Samples) -> dict[str, Tensor]:
        errors = {
            "loss_tip": (outputs["tip"] - targets["tip"]).flatten(1)[:, :2],
            "loss_whole": samples.gt_boxes - targets["whole"],
            "loss_amodal": (outputs["logits"] - targets["amodal"]).flatten(1),
            "loss_area": targets["amodal_area"][:, None] * outputs["tip"][:, :, 2],
        }
        return {name: (error.abs().mean(1) * samples.weights).mean() for name, error in errors.items()}


def with_geometry(target):
    """Adds the targets of `Geometry`: each object's corner, box and mask."""
    tip = torch.cat([target["boxes"][:, None, :2], torch.ones(len(target["boxes"]), 1, 1)], dim=2)
    return target | {"tip": tip, "whole": target["boxes"], "amodal": target["masks"]}


class Area(nn.Module):
    """The short form, with no loss and so no target."""

    def forward(self, features: list[Tensor], boxes, image_index, labels):
        return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


class ShuffledSampler(Sampler):
    """Takes every box, in any order."""

    def forward(self, boxes: Tensor, gt: GroundTruth, losses: Tensor | None = None, padded: bool = False):
        match = self.matcher(boxes, gt)
        drawn = (match >= -1).nonzero()
        drawn = drawn[torch.randperm(drawn.size(0), device=boxes.device)]
        return drawn[:, 0], drawn[:, 1], match[drawn[:, 0], drawn[:, 1]].long()


class ShiftCoder(BoxCoder):
    """Two deltas for a box, which only move it."""

    def __init__(self):
        super().__init__(width=2)

    def encode(self, references, boxes):
        return (boxes[:, :2] - references[:, :2]) / 4

    def decode(self, references, deltas):
        return references + 4 * torch.cat([deltas, deltas], dim=1)


class DepthCoder(BoxCoder):
    """A box has a depth as its fifth number. The three parts below go with it."""

    def __init__(self):
        super().__init__(width=5, box_width=5)

    def encode(self, references, boxes):
        return (boxes - references) / 4

    def decode(self, references, deltas):
        return references + 4 * deltas


class DepthPool(nn.Module):
    def __init__(self):
        super().__init__()
        self.pool = ops.PyramidRoIAlign(7, (4, 8))

    def forward(self, features: list[Tensor], boxes, image_index):
        return self.pool(features, boxes[:, :4], image_index)


class DepthMatcher(nn.Module):
    def forward(self, boxes, gt: GroundTruth):
        return ops.match_boxes(boxes[:, :, :4], gt.boxes[:, :, :4], gt.count, 0.5, 0.5)


class DepthSuppression(nn.Module):
    def forward(self, boxes, scores, count, image_sizes, limits: Limits):
        thresholds = limits.score_threshold, limits.iou_threshold
        detections = ops.multiclass_nms(
            boxes[:, :, :, :4], scores, count, image_sizes, thresholds[0], thresholds[1], 5, 0
        )
        image = torch.arange(boxes.size(0), device=boxes.device)[:, None]
        depth = boxes[image, detections.source.long(), detections.labels.long()][:, :, 4:]
        return ops.Detections(
            torch.cat([detections.boxes, depth], 2),
            detections.scores,
            detections.labels,
            detections.source,
            detections.count,
        )
