"""The standard workloads. Each gives our call and the peer's, which must agree."""

import copy
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.ops import MultiScaleRoIAlign, nms

from roihead import RoIHead, ops

from . import mmcv_peer

STRIDES = (4, 8, 16, 32)
NAMES = ["0", "1", "2", "3"]
CLASSES = 91
SCORE_THRESH = 0.05
NMS_THRESH = 0.5


@dataclass(frozen=True)
class Setup:
    device: torch.device
    size: tuple[int, int] = (800, 1344)
    frame: tuple[int, int] = (1080, 1920)
    blocks: tuple[int, ...] = (3, 4, 6, 3)  # of the full-size detector's ResNet
    mosaics: tuple[tuple[int, int], ...] = ((7, 8), (24, 24))  # rows and columns of images
    channels: int = 256
    boxes: int = 1000
    images: int = 1
    dtype: torch.dtype = torch.float32
    gpu: bool = False  # whether to time with CUDA events, and add the workloads that only a GPU has
    repeats: int = 9

    def pyramid(self, channels_last: bool = False) -> dict[str, Tensor]:
        torch.manual_seed(0)
        layout = torch.channels_last if channels_last else torch.contiguous_format
        shapes = [(self.images, self.channels, self.size[0] // stride, self.size[1] // stride) for stride in STRIDES]
        return {
            name: torch.randn(shape).to(self.device, self.dtype, memory_format=layout)
            for name, shape in zip(NAMES, shapes, strict=True)
        }

    def random_boxes(self, count: int) -> Tensor:
        """Returns clipped boxes with a uniform centre, and a log-uniform size (16 to 700 px) and aspect (up to 2)."""
        torch.manual_seed(1)
        extent = torch.tensor(self.size[::-1])
        side = torch.empty(count, 1).uniform_(math.log(16), math.log(700)).exp()
        stretch = torch.empty(count, 1).uniform_(-math.log(2), math.log(2)).exp().sqrt()
        half = torch.cat([side * stretch, side / stretch], dim=1) / 2
        centre = torch.rand(count, 2) * extent
        return torch.cat([(centre - half).clamp(min=0), torch.minimum(centre + half, extent)], dim=1).to(self.device)

    def batch_of_one(self, value: Any) -> Tensor:
        return torch.tensor([value], device=self.device)

    def detection_limits(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Returns one image's count of proposals, its size, the score threshold and the IoU threshold."""
        return (
            self.batch_of_one(self.boxes),
            self.batch_of_one(self.size),
            self.batch_of_one(SCORE_THRESH),
            self.batch_of_one(NMS_THRESH),
        )

    @property
    def unpadded_size(self) -> tuple[int, int]:
        """The image's size before it is padded: 800 by 1333, by default."""
        return self.size[0], self.size[1] - 11


SMALL = Setup(  # for tests and rehearsals
    torch.device("cpu"),
    size=(128, 192),
    frame=(180, 320),
    blocks=(1, 1, 1, 1),
    mosaics=((2, 2),),
    channels=8,
    boxes=80,
    repeats=1,
)


class Unavailable(Exception):
    """The machine lacks something that a workload needs, so the workload is left out. The message says what."""


@dataclass(frozen=True)
class LeftOut:
    """Stands for one row that the machine lacks something for, in a group whose other rows can be measured."""

    name: str
    reason: str


@dataclass(frozen=True)
class Workload:
    """Our call and the peer's. Work that may fail, such as an export, waits for the first call, which is not timed."""

    name: str
    ours: Callable[[], Any]
    peer: Callable[[], Any]
    peer_name: str = "torchvision"
    tolerance: float = 1e-3
    calls: int = 1  # that each side's time is divided by


def pooling(setup: Setup, case: str = "", size: int = 7, samples: int = 2) -> Iterator[Workload]:
    boxes = list(setup.random_boxes(setup.boxes).chunk(setup.images))
    sizes = [setup.size] * setup.images
    ours = ops.MultiScaleRoIAlign(NAMES, size, samples)
    peer = MultiScaleRoIAlign(NAMES, size, samples)
    grad = torch.randn(setup.boxes, setup.channels, size, size).to(setup.device, setup.dtype)
    planar = setup.pyramid()  # torchvision's faster layout: it copies any other to this one
    tolerance = 1e-3 if setup.dtype == torch.float32 else 0.25

    def forward(pool: Any, maps: dict[str, Tensor]) -> Callable[[], Any]:
        if pool is peer and setup.dtype != torch.float32:  # as under autocast: it has no kernel that keeps boxes whole
            return lambda: pool({name: level.float() for name, level in maps.items()}, boxes, sizes).to(setup.dtype)
        return lambda: pool(maps, boxes, sizes)

    def train(pool: Any, maps: dict[str, Tensor]) -> Callable[[], Any]:
        leaves = {name: level.detach().requires_grad_() for name, level in maps.items()}
        return lambda: torch.autograd.grad(forward(pool, leaves)(), list(leaves.values()), grad)

    for layout, maps in (("channels-last", setup.pyramid(channels_last=True)), ("NCHW", planar)):
        yield Workload(f"pool, {layout}{case}", forward(ours, maps), forward(peer, planar), tolerance=tolerance)
        if not case:
            yield Workload(f"pool-train, {layout}", train(ours, maps), train(peer, planar))
    if setup.gpu and not case:
        # A copy reads and writes each byte. So the ratio is the share of the card's bandwidth that pooling reaches.
        moved_bytes = sum(level.nbytes for level in planar.values()) + grad.nbytes
        source, target = torch.randint(256, (2, moved_bytes // 2), dtype=torch.uint8, device=setup.device)
        yield Workload(
            "pool, channels-last, beside a copy",
            forward(ours, setup.pyramid(channels_last=True)),
            lambda: target.copy_(source),
            "a copy of as many bytes",
            math.inf,
        )


def pooling_cases(setup: Setup) -> Iterator[Workload]:
    yield from pooling(replace(setup, channels=setup.channels // 4), f", {setup.channels // 4} channels")
    yield from pooling(setup, ", 14\N{MULTIPLICATION SIGN}14", size=14)
    yield from pooling(setup, ", adaptive sampling", samples=0)
    yield from pooling(replace(setup, boxes=setup.boxes // 20), f", {setup.boxes // 20} boxes")
    yield from pooling(replace(setup, images=8, boxes=setup.boxes * 4), f", 8 images of {setup.boxes // 2} boxes")
    yield from pooling(replace(setup, dtype=torch.bfloat16), ", bfloat16")


def torchvision_head(setup: Setup) -> Any:
    torch.manual_seed(2)
    layers = MultiScaleRoIAlign(NAMES, 7, 2), TwoMLPHead(setup.channels * 49, 1024), FastRCNNPredictor(1024, CLASSES)
    torch.nn.init.normal_(layers[2].cls_score.weight, std=0.6)  # so that thousands of scores pass the threshold
    return RoIHeads(*layers, 0.5, 0.5, 512, 0.25, None, 0.05, 0.5, 100).to(setup.device).eval().requires_grad_(False)


def detection(setup: Setup) -> Iterator[Workload]:
    peer = torchvision_head(setup)
    boxes = setup.random_boxes(setup.boxes)
    logits = torch.randn(setup.boxes, CLASSES, device=setup.device) * 1.15  # about 2,600 scores pass 0.05
    deltas = torch.randn(setup.boxes, 4 * CLASSES, device=setup.device)
    count, sizes, min_score, iou = setup.detection_limits()
    yield Workload(
        "detect",
        lambda: ops.select_detections(boxes[None], count, sizes, logits[None], deltas[None], min_score, iou).scores[0],
        lambda: peer.postprocess_detections(logits, deltas, [boxes], [setup.size])[1][0],
    )

    maps = list(setup.pyramid(channels_last=True).values())
    planar = setup.pyramid()
    head = RoIHead(setup.channels, CLASSES, STRIDES, box_head=peer.box_head, box_predictor=peer.box_predictor)
    scripted = torch.jit.script(head.eval())
    yield Workload(
        "box head, scripted",
        lambda: scripted(maps, boxes[None], count, sizes)["scores"][0],
        lambda: peer(planar, [boxes], [setup.size])[0][0]["scores"],
    )
    if not setup.gpu:
        return

    # Under autocast, since torchvision's own fp16 model would round its boxes.
    maps = [level.half() for level in maps]
    planar = {name: level.half() for name, level in planar.items()}
    half_head = copy.deepcopy(head).half()
    peer.box_head = half_head.box_head
    peer.box_predictor = half_head.box_predictor
    yield Workload(
        "box head, fp16, as a CUDA graph",
        as_graph(lambda: half_head(maps, boxes[None], count, sizes)["scores"][0]),
        torch.autocast(setup.device.type, torch.float16)(
            lambda: peer(planar, [boxes], [setup.size])[0][0]["scores"].float()
        ),
        tolerance=0.05,
    )


def as_graph(call: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Returns a function that replays the call as a CUDA graph, which it captures the first time."""

    @functools.cache
    def capture() -> tuple[torch.cuda.CUDAGraph, Tensor]:
        for _ in range(3):
            call()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output = call()
        return graph, output

    def replay() -> Tensor:
        graph, output = capture()
        graph.replay()
        return output

    return replay


def suppression(setup: Setup) -> Iterator[Workload]:
    boxes = setup.random_boxes(5 * setup.boxes)
    scores = torch.randperm(len(boxes), device=setup.device).float()
    yield Workload("nms", lambda: ops.nms(boxes, scores, 0.7), lambda: nms(boxes, scores, 0.7))


def soft_suppression(setup: Setup) -> Iterator[Workload]:
    """mmcv is handed the candidates, which ours must first find. Its soft-NMS runs on a CPU alone."""
    if not mmcv_peer.PYTHON:
        raise Unavailable("needs mmcv: set MMCV_PYTHON to a Python that has it")
    boxes = setup.random_boxes(setup.boxes)
    count, sizes, min_score, iou = setup.detection_limits()
    class_scores = (torch.randn(setup.boxes, CLASSES, device=setup.device) * 1.15).softmax(1)
    for scores, case in ((class_scores, ""), (torch.rand(setup.boxes, 1, device=setup.device), ", one class")):
        rows, labels = (scores > 0.05).nonzero().unbind(1)
        for method in ("linear", "gaussian"):
            inputs = boxes[None, :, None], scores[None], count, sizes, min_score, iou
            ours = functools.partial(ops.multiclass_nms, *inputs, method=method)
            settings = {"type": "soft_nms", "iou_threshold": 0.5, "method": method, "min_score": 0.05}
            with mmcv_peer.in_mmcv("batched_nms", boxes[rows], scores[rows, labels], labels, settings) as peer:
                yield Workload(
                    f"soft-NMS, {method}{case}",
                    lambda ours=ours: ours().scores[0],  # type: ignore[misc]
                    lambda peer=peer: peer()[0][:100, 4].to(setup.device),  # type: ignore[misc]
                    "mmcv",
                )
