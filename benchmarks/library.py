"""Workloads of the ops that pool from one map, and of plain NMS."""

import functools
from collections.abc import Iterator

import torch
import torchvision
from torch.nn import functional

from roihead import ops

from .workloads import Setup, Workload


def drop_ins(setup: Setup) -> Iterator[Workload]:
    """Each at a hundredth of the usual count of boxes, at that count, and at ten times it."""
    height, width = (side // 16 for side in setup.size)
    for count in (max(setup.boxes // 100, 1), setup.boxes, setup.boxes * 10):
        boxes = setup.random_boxes(count)
        rois = functional.pad(boxes, (1, 0))
        scores, idxs = (
            torch.randperm(count, device=setup.device).float(),
            torch.randint(80, [count], device=setup.device),
        )
        maps, sensitive = (
            torch.randn(1, channels, height, width, device=setup.device) for channels in (setup.channels // 4, 490)
        )
        calls = {
            "roi_align": (maps, rois, 7, 1 / 16, 2),
            "roi_pool": (maps, rois, 7, 1 / 16),
            "ps_roi_align": (sensitive, rois, 7, 1 / 16, 2),
            "ps_roi_pool": (sensitive, rois, 7, 1 / 16),
            "nms": (boxes, scores, 0.7),
            "batched_nms": (boxes, scores, idxs, 0.7),
        }
        for name, arguments in calls.items():
            ours, peer = (functools.partial(getattr(home, name), *arguments) for home in (ops, torchvision.ops))
            yield Workload(f"`{name}`, {count:,} boxes", ours, peer)


def crops(setup: Setup) -> Iterator[Workload]:
    boxes = setup.random_boxes(setup.boxes * 3 // 10)
    image = torch.randn(1, setup.channels, setup.size[0] // 16, setup.size[1] // 16, device=setup.device)
    theta, index = (
        ops.boxes_to_affine(boxes, setup.size),
        torch.zeros(len(boxes), dtype=torch.int64, device=setup.device),
    )

    def sample_expanded() -> torch.Tensor:
        grid = functional.affine_grid(theta, [len(boxes), setup.channels, 14, 14], align_corners=False)
        return functional.grid_sample(image.expand(len(boxes), -1, -1, -1), grid, align_corners=False)

    yield Workload("`affine_crop`", lambda: ops.affine_crop(image, theta, index, 14), sample_expanded, "`grid_sample`")
