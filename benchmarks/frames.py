"""Workloads that start from a video frame: the resize, detectors with random weights, and Predictor's share."""

import contextlib
import functools
import importlib
import math
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchvision.models import resnet
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.backbone_utils import BackboneWithFPN

import roihead
from roihead import ops
from roihead.detector.designs import DESIGNS

from . import routes
from .report import figure
from .runtimes import TimedSession, predictor_around
from .timing import medians
from .workloads import Setup, Workload

_DETECTIONS = 20
_COCO_CLASSES = 81  # with the background
_FORMS = ("rle", "polygons", "labels", "bool", "float")


def _frame(setup: Setup) -> NDArray[np.uint8]:
    """Returns a frame that is smooth, so that the filters nearly agree."""
    torch.manual_seed(0)
    image = torch.nn.functional.interpolate(torch.rand(1, 3, 36, 64), setup.frame, mode="bilinear")
    return (image[0].permute(1, 2, 0) * 255).byte().contiguous().numpy()


def resizing(setup: Setup) -> Iterator[Workload]:
    """The peers are spared the padding and, but for torch, the change to planes."""
    frame = _frame(setup)
    batch = torch.from_numpy(frame).to(setup.device)[None]
    resize = functools.partial(ops.resize_frames, batch, *setup.unpadded_size)
    height, width = resize()[1][0].tolist()

    def ours(filter: str) -> Callable[[], Tensor]:
        return lambda: resize(filter=filter)[0][0, :, :height, :width]

    def to_floats(resized: Any) -> Tensor:
        return torch.from_numpy(np.multiply(resized, np.float32(1 / 255))).permute(2, 0, 1)

    yield Workload(
        "resize, as torchvision",
        ours("bilinear"),
        lambda: torch.nn.functional.interpolate(routes.to_floats(batch[0])[None], (height, width), mode="bilinear")[0],
        "torch",
    )
    if setup.gpu:
        return
    import cv2
    from PIL import Image

    cv2.setNumThreads(torch.get_num_threads())
    yield Workload("resize, as OpenCV", ours("opencv"), lambda: to_floats(cv2.resize(frame, (width, height))), "OpenCV")
    picture = Image.fromarray(frame)
    bilinear = Image.Resampling.BILINEAR
    yield Workload(
        "resize, as Pillow", ours("pillow"), lambda: to_floats(picture.resize((width, height), bilinear)), "Pillow"
    )


@functools.cache
def _full_size_model(setup: Setup) -> Any:
    """Returns a Mask R-CNN whose random weights give activations of a trained model's size, and 20 detections."""
    torch.manual_seed(0)
    body = resnet.ResNet(resnet.Bottleneck, list(setup.blocks), width_per_group=setup.channels // 4)
    levels = {f"layer{index + 1}": str(index) for index in range(4)}
    backbone = BackboneWithFPN(body, levels, [256, 512, 1024, 2048], setup.channels)
    model = MaskRCNN(backbone, _COCO_CLASSES, *setup.unpadded_size, rpn_post_nms_top_n_test=setup.boxes)
    _imitate_training(model.to(setup.device), setup)
    return model


@torch.no_grad()
def _imitate_training(model: Any, setup: Setup) -> None:
    """Sets a random model's statistics, class weights and threshold, so that 20 detections pass on the frame."""
    image = routes.to_floats(torch.from_numpy(_frame(setup)).to(setup.device))
    for layer in model.backbone.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    model.eval().backbone.train()
    model([image])
    heads = model.eval().roi_heads
    heads.score_thresh = 0.0
    logits: dict[Any, Tensor] = {}
    with contextlib.ExitStack() as hooks:
        for name, layer in heads.named_modules():
            if name.endswith("cls_score"):  # a cascade has several
                hooks.enter_context(
                    layer.register_forward_hook(lambda layer, _, output: logits.update({layer: output}))
                )
        model([image])
    for classifier, output in logits.items():
        classifier.weight *= 2 / output.std()
    heads.score_thresh = float(model([image])[0]["scores"][_DETECTIONS - 1 : _DETECTIONS + 1].mean())


def full_size(setup: Setup) -> Iterator[Workload]:
    yield from routes.each_route(setup, "full-size", _full_size_model(setup), [_frame(setup)])


def designed_on_gpu(setup: Setup) -> Iterator[Workload]:
    """Gives each designed model the work of full-size. A CPU has the table of the trained ones instead."""
    if not setup.gpu:
        return
    importlib.import_module("timm")  # so that the group is left out by that name
    min_size, max_size = setup.unpadded_size
    for name in DESIGNS:
        torch.manual_seed(0)
        model = roihead.build_detector(name, _COCO_CLASSES, masks=True, min_size=min_size, max_size=max_size)
        _imitate_training(model.to(setup.device), setup)
        yield from routes.each_half_route(setup, name, model, [_frame(setup)])


def profile(setup: Setup) -> Iterator[list[str]]:
    """Yields each part's share of a call, as `roihead bench` prints it."""
    from roihead.evaluation.bench import time_shares

    deployed = roihead.export.Predictor(
        routes.export_once(_full_size_model(setup)), provider="cpu", threads=torch.get_num_threads()
    )
    shares = time_shares(deployed, [_frame(setup)], 2)
    for name, share in shares.items():
        yield [name, f"{share:.1%}"]


def around_the_session(setup: Setup) -> Iterator[list[str]]:
    frame = _frame(setup)
    for form in _FORMS:
        path = routes.export_once(_full_size_model(setup))
        session = TimedSession(path)
        deployed = predictor_around(session.run, path, masks=form)
        inside = []
        outside = []
        for _ in range(setup.repeats + 1):  # the first call warms up
            start = time.perf_counter()
            deployed([frame])
            inside.append(session.milliseconds)
            outside.append((time.perf_counter() - start) * 1000 - session.milliseconds)
        yield [f'`masks="{form}"`', figure(statistics.median(inside[1:])), figure(statistics.median(outside[1:]))]


def encoding(setup: Setup) -> Iterator[list[str]]:
    from roihead.structures.mask_forms import finish_masks

    ramp = np.linspace(-1, 1, 28, dtype=np.float32)
    disc = (1 - np.hypot(ramp, ramp[:, None]) / math.sqrt(2))[None]
    count = 100
    masks = disc.repeat(count, 0)
    boxes = np.array([[100, 100, 140, 140]] * count, np.float32)
    for form in ("rle", "polygons"):
        calls = [functools.partial(finish_masks, masks, boxes, (side, side), False, form) for side in (256, 6000)]
        times = medians(calls, False, setup.repeats)
        yield [f'`masks="{form}"`', *(figure(milliseconds / count) for milliseconds in times)]
