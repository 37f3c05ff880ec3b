"""Keypoints, by resizing every heatmap to its box."""

import torch
from torch import Tensor
from torch.nn import functional

MAX_ZOOM = 32


def keypoints(heatmaps: Tensor, boxes: Tensor, softmax_score: bool) -> Tensor:
    result = torch.zeros(*heatmaps.shape[:2], 3)
    for maps, box, out in zip(heatmaps.float(), boxes.float(), result, strict=True):
        if not box.isfinite().all():
            continue
        extent = (box[2:] - box[:2]).clamp(min=1)
        pixels = torch.minimum(extent.ceil(), MAX_ZOOM * torch.tensor(maps.shape[:0:-1]))
        width, height = pixels.long().tolist()
        peak, index = functional.interpolate(maps[None], (height, width), mode="bicubic")[0].flatten(1).max(1)
        out[:, :2] = (torch.stack([index % width, index // width], dim=1) + 0.5) * (extent / pixels) + box[:2]
        out[:, 2] = 1 / (maps - peak[:, None, None]).exp().sum((1, 2)) if softmax_score else peak
    return result
