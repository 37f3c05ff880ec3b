"""Workloads of the ops that pool from one map, and of plain NMS."""

import functools
from collections.abc import Iterator

import torch
import torchvision
from torch.nn import functional

from roihead import ops

from .workloads import Setup, Workload


def drop_ins(setup: Setup) -> Iterator[Workload]:
    """Yields each op at 1% of the default count of boxes, at that count, and at ten times it."""
    height = setup.size[0] // 16
    width = setup.size[1] // 16
    for count in (max(setup.boxes // 100, 1), setup.boxes, setup.boxes * 10):
        boxes = setup.random_boxes(count)
        rois = functional.pad(boxes, (1, 0))
        scores = torch.randperm(count, device=setup.device).float()
        idxs = torch.randint(80, [count], device=setup.device)
        maps = torch.randn(1, setup.channels // 4, height, width, device=setup.device)
        sensitive = torch.randn(1, 10 * 7 * 7, height, width, device=setup.device)  # 10 channels for each bin
        calls = {
            "roi_align": (maps, rois, 7, 1 / 16, 2),
            "roi_pool": (maps, rois, 7, 1 / 16),
            "ps_roi_align": (sensitive, rois, 7, 1 / 16, 2),
            "ps_roi_pool": (sensitive, rois, 7, 1 / 16),
            "nms": (boxes, scores, 0.7),
            "batched_nms": (boxes, scores, idxs, 0.7),
        }
        for name, arguments in calls.items():
            ours = functools.partial(getattr(ops, name), *arguments)
            peer = functools.partial(getattr(torchvision.ops, name), *arguments)
            yield Workload(f"`{name}`, {count:,} boxes", ours, peer)


def crops(setup: Setup) -> Iterator[Workload]:
    boxes = setup.random_boxes(setup.boxes * 3 // 10)
    image = torch.randn(1, setup.channels, setup.size[0] // 16, setup.size[1] // 16, device=setup.device)
    theta = ops.boxes_to_affine(boxes, setup.size)
    index = torch.zeros(len(boxes), dtype=torch.int64, device=setup.device)

    def sample_expanded() -> torch.Tensor:
        grid = functional.affine_grid(theta, [len(boxes), setup.channels, 14, 14], align_corners=False)
        return functional.grid_sample(image.expand(len(boxes), -1, -1, -1), grid, align_corners=False)

    yield Workload("`affine_crop`", lambda: ops.affine_crop(image, theta, index, 14), sample_expanded, "`grid_sample`")
