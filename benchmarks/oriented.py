"""The ops of an oriented detector, beside mmcv's on a CPU, and beside our upright ones anywhere."""

import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from roihead import ops
from roihead.head.box.oriented import from_upright

from . import mmcv_peer
from .workloads import CLASSES, STRIDES, Setup, Workload


def _turned(boxes: Tensor) -> Tensor:
    return from_upright(boxes, torch.rand(len(boxes), device=boxes.device) * 180 - 90)


def _in_radians(boxes: Tensor) -> Tensor:
    return torch.cat([boxes[:, :4], -boxes[:, 4:].deg2rad()], dim=1)


def beside_mmcv(setup: Setup) -> Iterator[Workload]:
    """mmcv is handed each level's boxes, and sends back only what is needed to compare."""
    if not mmcv_peer.PYTHON or setup.gpu:
        return
    boxes, image = _turned(setup.random_boxes(setup.boxes)), torch.zeros(setup.boxes, dtype=torch.int32)
    pool = ops.PyramidRoIAlign(7, STRIDES, preset=ops.Preset(aligned=True), oriented=True)
    level = (boxes[:, 2:4].prod(1, keepdim=True) >= torch.tensor(pool.level_areas)).sum(1)
    rois = [torch.nn.functional.pad(_in_radians(boxes[level == index]), (1, 0)) for index in range(len(STRIDES))]
    order = level.argsort(stable=True)
    with mmcv_peer.in_mmcv("rotated_pyramid", list(setup.pyramid().values()), rois, pool.scales) as peer:
        for layout in ("channels-last", "NCHW"):
            ours = functools.partial(pool, list(setup.pyramid(layout != "NCHW").values()), boxes, image)
            yield Workload(f"rotated pool, {layout}", lambda ours=ours: ours()[:, 0][order], lambda: peer()[0], "mmcv")  # type: ignore[misc]

    boxes = _turned(setup.random_boxes(5 * setup.boxes))
    scores = torch.randperm(len(boxes)).float()
    for threshold in (0.7, 0.1):
        kept = functools.partial(ops.nms_rotated, boxes, scores, threshold, True, False)
        with mmcv_peer.in_mmcv("nms_rotated", _in_radians(boxes), scores, threshold) as peer:
            yield Workload(f"rotated nms at {threshold}", kept, lambda peer=peer: peer()[1], "mmcv")  # type: ignore[misc]


def beside_upright(setup: Setup) -> Iterator[Workload]:
    """What the angle costs. The results differ, so they are not compared."""
    device, maps, many = setup.device, list(setup.pyramid(True).values()), setup.random_boxes(5 * setup.boxes)
    image, scores = torch.zeros(setup.boxes, dtype=torch.int32, device=device), torch.rand(len(many), device=device)
    count, sizes, least, iou = (torch.tensor([x], device=device) for x in (setup.boxes, setup.size, 0.05, 0.5))
    logits = torch.randn(1, setup.boxes, CLASSES, device=device) * 1.15
    objectness = [torch.randn(1, 3, *level.shape[2:], device=device) for level in maps]
    cells = [side * stride for stride in STRIDES for x, y in ((6, 3), (4, 4), (3, 6)) for side in (-x, -y, x, y)]
    calls = []
    for boxes in (_turned(many), many):
        own, width, oriented = boxes[None, : setup.boxes], boxes.size(1), boxes.size(1) == 5
        pool, deltas = (
            ops.PyramidRoIAlign(7, STRIDES, oriented=oriented),
            torch.randn(1, setup.boxes, width, device=device),
        )
        shifts = [torch.randn(1, 18 if oriented else 12, *level.shape[2:], device=device) / 4 for level in maps]
        anchors = maps[0], sizes, objectness, shifts, list(map(float, cells)), list(STRIDES)
        partial, ratios = functools.partial, [10.0, 10, 5, 5, 10]
        calls.append(
            [
                partial(pool, maps, own[0], image),
                partial(ops.padded_nms_rotated, boxes, scores, 0.7, True, False)
                if oriented
                else partial(ops.padded_nms, boxes, scores, 0.7),
                partial(ops.select_oriented_proposals, *anchors, [1.0] * 6)
                if oriented
                else partial(ops.select_proposals, *anchors),
                partial(
                    ops.select_oriented_detections, own, count, sizes, logits.softmax(2), deltas, least, iou, ratios
                )
                if oriented
                else partial(ops.select_detections, own, count, sizes, logits, deltas, least, iou),
                partial(ops.match_boxes, boxes[None], own[:, :100], count, 0.5, 0.5),
            ]
        )
    for name, ours, peer in zip(("pool", "nms", "proposals", "detect", "match"), *calls, strict=True):
        yield Workload(f"rotated {name}", ours, peer, "itself, upright", math.inf)
