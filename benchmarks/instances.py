"""Workloads of the mask and keypoint branches."""

from collections.abc import Iterator

import torch
from torchvision.models.detection import roi_heads

from roihead import ops

from .workloads import Setup, Workload


def decoding(setup: Setup) -> Iterator[Workload]:
    boxes = setup.random_boxes(setup.boxes // 10)
    size = setup.unpadded_size
    boxes[:, 0::2].clamp_(max=size[1])
    masks = torch.rand(len(boxes), 28, 28, device=setup.device)
    yield Workload(
        "paste",
        lambda: ops.paste_masks(masks, boxes, size),
        lambda: roi_heads.paste_masks_in_image(masks[:, None], boxes, size)[:, 0],
    )
    heatmaps = torch.nn.functional.interpolate(
        torch.randn(len(boxes), 17, 7, 7, device=setup.device), 56, mode="bicubic"
    )
    yield Workload(
        "keypoints",
        lambda: ops.decode_keypoints(heatmaps, boxes)[:, :, 2],
        lambda: roi_heads.heatmaps_to_keypoints(heatmaps, boxes)[1],
    )
