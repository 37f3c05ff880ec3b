"""Hard and soft NMS: keep the best candidate, drop or lower those that it overlaps, and start again.

`roihead.ops.multiclass_nms` documents the arguments.
"""

import torch
from torch import Tensor

from .boxes import box_iou, clip_boxes

METHODS = ("hard", "linear", "gaussian")  # the argument `method` is an index into this tuple


def multiclass_nms(
    class_boxes: Tensor,
    class_scores: Tensor,
    row_count: Tensor,
    image_sizes: Tensor,
    score_thresholds: Tensor,
    iou_threshold: Tensor,
    max_detections: int,
    background: int,
    across_classes: bool,
    method: int,
    sigma: float,
    min_score: float,
    min_size: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns the fields of `roihead.ops.Detections`, for boxes [B, R, classes or 1, 4] and scores [B, R, classes].

    `row_count` [B] says how many of each image's R RoIs are real. The remaining RoIs are padding. The output `source`
    holds the index of the RoI that each detection came from.
    """
    batch_size, num_rois, num_classes = class_scores.shape
    out_boxes = torch.zeros(batch_size, max_detections, 4)
    out_scores = torch.zeros(batch_size, max_detections)
    out_labels = torch.zeros(batch_size, max_detections, dtype=torch.int32)
    out_source = torch.zeros(batch_size, max_detections, dtype=torch.int32)
    out_count = torch.zeros(batch_size, dtype=torch.int32)

    # Each pair of an RoI and a class is a candidate. If an RoI has fewer boxes than there are classes, the remaining
    # classes use its last box. So a single box serves all classes.
    roi_index, labels = torch.cartesian_prod(torch.arange(num_rois), torch.arange(num_classes)).unbind(1)
    box_index = labels.clamp(max=class_boxes.size(2) - 1)
    groups = torch.zeros_like(labels) if across_classes else labels
    thresholds = score_thresholds.float().expand(num_classes)[labels]
    # Soft NMS drops a candidate once its score has sunk to its class's threshold or to `min_score`, whichever is lower.
    drop_thresholds = thresholds.clamp(max=min_score)

    for image in range(batch_size):
        boxes, is_candidate = clip_boxes(class_boxes[image, roi_index, box_index].float(), image_sizes[image], min_size)
        scores = class_scores[image, roi_index, labels].float()
        is_candidate &= (roi_index < row_count[image]) & (labels != background)
        is_candidate &= scores.isfinite() & (scores > thresholds)
        for rank in range(max_detections):
            if not is_candidate.any():
                break
            best = int(torch.where(is_candidate, scores, -torch.inf).argmax())
            out_boxes[image, rank] = boxes[best]
            out_scores[image, rank] = scores[best]
            out_labels[image, rank] = labels[best]
            out_source[image, rank] = roi_index[best]
            out_count[image] += 1
            is_candidate[best] = False

            iou = box_iou(boxes[best, None], boxes)[0]
            in_same_group = groups == groups[best]
            if METHODS[method] == "hard":
                is_candidate &= ~(in_same_group & (iou > iou_threshold))
            elif METHODS[method] == "linear":
                scores = torch.where(in_same_group & (iou > iou_threshold), scores * (1 - iou), scores)
            else:
                # An IoU of 0 changes no score. The test `iou > 0` is there to skip the NaN of two boxes with no area.
                scores = torch.where(in_same_group & (iou > 0), scores * torch.exp(-(iou * iou) / sigma), scores)
            is_candidate &= scores > drop_thresholds
    return out_boxes, out_scores, out_labels, out_source, out_count
