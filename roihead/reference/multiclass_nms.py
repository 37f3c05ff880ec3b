"""Hard and soft NMS: keep the best candidate, lower its rivals' scores, and start again."""

import torch
from torch import Tensor

from .boxes import box_iou, clip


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
    images, rows, classes = class_scores.shape
    out_boxes, out_scores = torch.zeros(images, max_detections, 4), torch.zeros(images, max_detections)
    out_labels = torch.zeros(images, max_detections, dtype=torch.int32)
    out_source, count = torch.zeros_like(out_labels), torch.zeros(images, dtype=torch.int32)
    source, labels = torch.arange(rows * classes) // classes, torch.arange(rows * classes) % classes
    thresholds = score_thresholds.float().expand(classes)[labels]

    for image in range(images):
        boxes = class_boxes[image, source, labels.clamp(max=class_boxes.size(2) - 1)].float()
        boxes, alive = clip(boxes, image_sizes[image], min_size)
        scores = class_scores[image].flatten().float()
        alive &= (source < row_count[image]) & (labels != background) & (scores > thresholds) & scores.isfinite()
        while alive.any() and (rank := int(count[image])) < max_detections:
            best = int(torch.where(alive, scores, -torch.inf).argmax())
            for out, values in ((out_boxes, boxes), (out_scores, scores), (out_labels, labels), (out_source, source)):
                out[image, rank] = values[best]
            count[image] += 1
            alive[best] = False
            iou, rivals = box_iou(boxes[best, None], boxes)[0], (labels == labels[best]) | across_classes
            if method == 0:
                alive &= ~(rivals & (iou > iou_threshold))
            elif method == 1:
                scores = torch.where(rivals & (iou > iou_threshold), scores * (1 - iou), scores)
            else:
                scores = torch.where(rivals & (iou > 0), scores * torch.exp(-(iou * iou) / sigma), scores)
            alive &= scores > thresholds.clamp(max=min_score)
    return out_boxes, out_scores, out_labels, out_source, count
