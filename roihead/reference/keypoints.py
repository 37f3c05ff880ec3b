"""Keypoints, by resizing every heatmap to its box.

`roihead.ops.decode_keypoints` documents the arguments.
"""

import torch
from torch import Tensor
from torch.nn import functional

MAX_ZOOM = 32  # a heatmap is enlarged by at most this factor, however large its box


def keypoints(heatmaps: Tensor, boxes: Tensor, softmax_score: bool) -> Tensor:
    """Returns the x, y and score [N, K, 3] of the peak of each heatmap [N, K, H, W]."""
    num_boxes, num_keypoints, heatmap_height, heatmap_width = heatmaps.shape
    max_resized_size = MAX_ZOOM * torch.tensor([heatmap_width, heatmap_height])
    result = torch.zeros(num_boxes, num_keypoints, 3)
    for index, box in enumerate(boxes.float()):
        if not box.isfinite().all():
            continue
        maps = heatmaps[index].float()
        box_size = (box[2:] - box[:2]).clamp(min=1)
        resized_size = torch.minimum(box_size.ceil(), max_resized_size)
        width, height = resized_size.long().tolist()
        resized = functional.interpolate(maps[None], (height, width), mode="bicubic")[0]

        peak_logit, peak_index = resized.flatten(1).max(1)
        peak_centre = torch.stack([peak_index % width, peak_index // width], dim=1) + 0.5
        result[index, :, :2] = peak_centre * (box_size / resized_size) + box[:2]
        if softmax_score:  # exp(peak) / sum(exp(logits)), in a form that does not overflow
            result[index, :, 2] = 1 / (maps - peak_logit[:, None, None]).exp().sum((1, 2))
        else:
            result[index, :, 2] = peak_logit
    return result
