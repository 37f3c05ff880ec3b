"""The cases of NMS and IoU."""

import torch

from .tensors import DEGREES_PER_RADIAN, random_boxes, randomly_rotated, with_non_finite


def nms(op, *, boxes=111, threshold=0.5, dtype=torch.float32, edit=lambda tensor: tensor, spread=1.0, degrees=False):
    rois = random_boxes(boxes, 60, 80, smallest=15)
    if op == "nms_rotated":
        rois = randomly_rotated(rois, DEGREES_PER_RADIAN if degrees else 1)
    inputs = {"boxes": edit(rois).to(dtype), "scores": edit(torch.randn(boxes) * spread).to(dtype)}
    if op != "nms":
        inputs["groups"] = torch.randint(-1, 2, [boxes], dtype=torch.int32)
    inputs["iou_threshold"] = threshold
    if op == "nms_rotated":
        inputs |= {"degrees": degrees, "clockwise": not degrees}
    return inputs


NMS = {
    "default": {},
    "half": {"dtype": torch.float16, "degrees": True, "boxes": 19, "threshold": 0.25},
    "many": {"boxes": 1200, "threshold": 0.05},
    "ties": {"spread": 0.0, "boxes": 40},
    "not-finite": {"edit": with_non_finite, "boxes": 200, "threshold": 0.1},
    "no-boxes": {"boxes": 0},
}


def box_iou_rotated(*, counts=(19, 11), degrees=False, edit=lambda tensor: tensor, dtype=torch.float32):
    def rotated_boxes(count):
        boxes = randomly_rotated(random_boxes(count, 60, 80, smallest=9), DEGREES_PER_RADIAN if degrees else 1)
        return edit(boxes).to(dtype)

    count1, count2 = counts
    boxes = {"boxes1": rotated_boxes(count1), "boxes2": rotated_boxes(count2)}
    return boxes | {"degrees": degrees, "clockwise": not degrees}


ROTATED_IOU = {
    "default": {},
    "half": {"dtype": torch.float16, "degrees": True},
    "not-finite": {"edit": with_non_finite, "counts": (150, 9)},
    "no-boxes": {"counts": (3, 0)},
}
