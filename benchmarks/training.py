"""Workloads of the head's training step, and of the ops that make its targets."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.models.detection import _utils
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import MultiScaleRoIAlign, box_area, box_iou

from roihead import RoIHead, ops

from .workloads import CLASSES, NAMES, STRIDES, Setup, Workload, as_graph, torchvision_head

OBJECTS = 20


def targets(setup: Setup) -> Iterator[Workload]:
    """Yields the ops for one image with as many anchors as an RPN has."""
    anchors = setup.random_boxes(setup.boxes * 268)
    objects = setup.random_boxes(OBJECTS) + 1
    count = torch.tensor([OBJECTS], device=setup.device)
    matcher = _utils.Matcher(0.7, 0.3, True)
    sampler = _utils.BalancedPositiveNegativeSampler(256, 0.5)
    match = functools.partial(ops.match_boxes, anchors[None], objects[None], count, 0.7, 0.3, True)
    yield Workload("`match_boxes`", lambda: match()[0].long(), lambda: matcher(box_iou(objects, anchors)))

    def in_a_region() -> Any:
        starts = torch.maximum(anchors[:, None, :2], objects[:, :2])
        sides = torch.minimum(anchors[:, None, 2:], objects[:, 2:]) - starts
        return (sides.clamp(min=0).prod(2).amax(1) > 0.5 * box_area(anchors)).float()

    inside = functools.partial(ops.match_regions, anchors[None], objects[None], count)
    yield Workload("`match_regions`", lambda: (inside()[0] >= 0).float(), in_a_region, "torch")

    matched = match()
    labels = (matched[0] + 1).clamp(max=1)
    yield Workload(
        "`sample_boxes`",
        lambda: (ops.sample_boxes(matched, torch.rand(matched.shape, device=setup.device), 256, 128)[1] >= 0).sum(),
        lambda: sampler([labels])[0][0].sum(),
    )
    references, boxes = anchors[: 2 * setup.boxes].chunk(2)
    coder = _utils.BoxCoder((10, 10, 5, 5))
    yield Workload(
        "`encode_boxes`", lambda: ops.encode_boxes(references, boxes), lambda: coder.encode_single(boxes, references)
    )


def _steps(setup: Setup) -> dict[str, Callable[[], Tensor]]:
    """Returns a training step of one Mask R-CNN head: ours on padded targets and on lists, and the peer's."""
    peer = torchvision_head(setup)
    width = setup.channels
    device = setup.device
    peer.box_predictor.cls_score.reset_parameters()
    peer.mask_roi_pool = MultiScaleRoIAlign(NAMES, 14, 2)
    peer.mask_head = MaskRCNNHeads(width, [width] * 4, 1)
    peer.mask_predictor = MaskRCNNPredictor(width, width, CLASSES)
    peer.to(device).train().requires_grad_()
    layers = {name: getattr(peer, name) for name in ("box_head", "box_predictor", "mask_head", "mask_predictor")}
    head = RoIHead(width, CLASSES, STRIDES, **layers)

    objects = setup.random_boxes(OBJECTS)
    near = objects.repeat(setup.boxes // 4 // OBJECTS, 1)  # so that the foreground fills its quarter of the samples
    proposals = torch.cat([near + torch.rand_like(near), setup.random_boxes(setup.boxes - len(near)) + 9])
    masks = torch.rand(OBJECTS, *setup.size, device=device) > 0.5
    lists = [{"boxes": objects, "labels": torch.arange(OBJECTS, device=device) + 1, "masks": masks}] * setup.images
    count = torch.tensor([setup.boxes] * setup.images, device=device)
    sizes = torch.tensor([setup.size] * setup.images, device=device)
    maps = {name: level.requires_grad_() for name, level in setup.pyramid().items()}
    ours = functools.partial(head, list(maps.values()), proposals.repeat(setup.images, 1, 1), count, sizes)

    def step(losses: Callable[[], dict[str, Tensor]]) -> Tensor:
        with torch.autocast(device.type, torch.float16, setup.gpu, cache_enabled=False):
            total = torch.stack(list(losses().values())).sum()
        torch.autograd.grad(total, [*maps.values(), *head.parameters()])
        return total.detach().log()

    calls: dict[str, Callable[[], Any]] = {
        "padded": functools.partial(ours, head.pad(lists, OBJECTS)),
        "lists": functools.partial(ours, lists),
        "peer": lambda: peer(maps, [proposals] * setup.images, [setup.size] * setup.images, lists)[1],
    }
    return {name: functools.partial(step, call) for name, call in calls.items()}


def head_step(setup: Setup) -> Iterator[Workload]:
    """The two draw different samples, so their losses only agree within 10%."""
    steps = _steps(replace(setup, images=2))
    if setup.gpu:
        yield Workload("head step, fp16, as a CUDA graph", as_graph(steps["padded"]), steps["peer"], tolerance=0.1)
    else:
        yield Workload("head step", steps["padded"], steps["peer"], tolerance=0.1)


class _Counter(TorchDispatchMode):
    """Counts the ops that launch work, and so not views."""

    count = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not op.is_view:
            self.count += 1
        return op(*args, **kwargs or {})


def op_counts(setup: Setup) -> Iterator[list[str]]:
    for images in (1, 2, 8):
        row = [str(images)]
        for step in _steps(replace(setup, images=images, channels=8)).values():
            counter = _Counter()  # type: ignore[no-untyped-call]
            with counter:
                step()
            row.append(f"{counter.count:,}")
        yield row
