"""Cascade R-CNN's box stages, one image at a time, from torchvision's parts. It trains on every box."""

import torch
from torch.nn import functional
from torchvision.models.detection._utils import BoxCoder
from torchvision.ops import MultiScaleRoIAlign, batched_nms, box_iou, clip_boxes_to_image

IOUS = (0.5, 0.6, 0.7)
CODERS = [BoxCoder((10.0 * n, 10.0 * n, 5.0 * n, 5.0 * n)) for n in (1, 2, 3)]


def _run_stage(head, stage, features, boxes, size):
    layers = [head, *head.cascade][stage]
    maps = {str(level): value for level, value in enumerate(features)}
    pooled = MultiScaleRoIAlign(list(maps), 7, 2)(maps, boxes, [size])
    if pooled.requires_grad:
        pooled.register_hook(lambda grad: grad / 3)
    logits, deltas = layers.box_predictor(layers.box_head(pooled))
    refined = clip_boxes_to_image(CODERS[stage].decode_single(deltas.detach(), torch.cat(boxes)), size)
    return logits, deltas, refined.split([len(image_boxes) for image_boxes in boxes])


def losses(head, features, boxes, size, targets):
    boxes = [torch.cat([image_boxes, target["boxes"]]) for image_boxes, target in zip(boxes, targets, strict=True)]
    result = {}
    for stage, suffix in enumerate(("", "_2", "_3")):
        labels = []
        gt_deltas = []
        for image_boxes, target in zip(boxes, targets, strict=True):
            iou, match = box_iou(target["boxes"], image_boxes).max(0)
            labels.append(target["labels"][match] * (iou >= IOUS[stage]))
            gt_deltas.append(CODERS[stage].encode_single(target["boxes"][match], image_boxes))
        labels = torch.cat(labels)
        gt_deltas = torch.cat(gt_deltas)
        logits, deltas, boxes = _run_stage(head, stage, features, boxes, size)
        boxes = [image_boxes[(image_boxes[:, 2:] > image_boxes[:, :2]).all(1)] for image_boxes in boxes]
        result[f"loss_classifier{suffix}"] = functional.cross_entropy(logits, labels)
        errors = functional.smooth_l1_loss(deltas[labels > 0], gt_deltas[labels > 0], beta=1 / 9, reduction="sum")
        result[f"loss_box_reg{suffix}"] = errors / len(labels)
    return result


def detections(head, features, boxes, size):
    total = 0
    for stage in range(3):
        logits, _, boxes = _run_stage(head, stage, features, boxes, size)
        total = total + logits.softmax(1)
    by_image = []
    for image_boxes, scores in zip(boxes, (total / 3).split([len(image_boxes) for image_boxes in boxes]), strict=True):
        usable = (
            (scores > 0.05)
            & (image_boxes[:, 2:] - image_boxes[:, :2] >= 0.01).all(1, keepdim=True)
            & (torch.arange(scores.size(1)) > 0)
        )
        row, label = usable.nonzero().unbind(1)
        keep = batched_nms(image_boxes[row], scores[row, label], label, 0.5)[: head.detections_per_img]
        by_image.append({"boxes": image_boxes[row[keep]], "labels": label[keep], "scores": scores[row, label][keep]})
    return by_image


def unpadded(padded):
    return [
        {"boxes": padded["boxes"][i, :n], "labels": padded["labels"][i, :n].long(), "scores": padded["scores"][i, :n]}
        for i, n in enumerate(padded["count"])
    ]
