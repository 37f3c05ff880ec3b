"""The cases of NMS and IoU."""

import torch

from .tensors import random_boxes, spoil, turned


def nms(op, *, boxes=111, threshold=0.5, dtype=torch.float32, edit=lambda tensor: tensor, spread=1.0, degrees=False):
    rois = random_boxes(boxes, 60, 80, smallest=15)
    rois = turned(rois, 57 if degrees else 1) if op == "nms_rotated" else rois
    given = {"boxes": edit(rois).to(dtype), "scores": edit(torch.randn(boxes) * spread).to(dtype)}
    given |= {} if op == "nms" else {"groups": torch.randint(-1, 2, [boxes], dtype=torch.int32)}
    return (
        given
        | {"iou_threshold": threshold}
        | ({"degrees": degrees, "clockwise": not degrees} if op == "nms_rotated" else {})
    )


NMS = {
    "usual": {},
    "half": {"dtype": torch.float16, "degrees": True, "boxes": 19, "threshold": 0.25},
    "many": {"boxes": 1200, "threshold": 0.05},
    "ties": {"spread": 0.0, "boxes": 40},
    "not-finite": {"edit": spoil, "boxes": 200, "threshold": 0.1},
    "no-boxes": {"boxes": 0},
}


def box_iou_rotated(*, counts=(19, 11), degrees=False, edit=lambda tensor: tensor, dtype=torch.float32):
    first, second = (edit(turned(random_boxes(n, 60, 80, smallest=9), 57 if degrees else 1)).to(dtype) for n in counts)
    return {"boxes1": first, "boxes2": second, "degrees": degrees, "clockwise": not degrees}


ROTATED_IOU = {
    "usual": {},
    "half": {"dtype": torch.float16, "degrees": True},
    "not-finite": {"edit": spoil, "counts": (150, 9)},
    "no-boxes": {"counts": (3, 0)},
}
