"""Workloads that start from a video frame: the resize, a full-size detector, and Predictor's share of a call."""

import functools
import importlib.util
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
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

from .report import figure
from .runtimes import predictor, runner, traced
from .timing import medians
from .workloads import Setup, Workload

_DETECTIONS = 20
_FORMS = ("rle", "polygons", "labels", "bool", "float")


def _frame(setup: Setup) -> NDArray[np.uint8]:
    """Smooth, so that the filters nearly agree."""
    torch.manual_seed(0)
    image = torch.nn.functional.interpolate(torch.rand(1, 3, 36, 64), setup.frame, mode="bilinear")
    return (image[0].permute(1, 2, 0) * 255).byte().contiguous().numpy()


def _floats(frame: Tensor) -> Tensor:
    return frame.permute(2, 0, 1) / 255


def resizing(setup: Setup) -> Iterator[Workload]:
    """The peers are spared the padding and, but for torch, the change to planes."""
    frame = _frame(setup)
    batch = torch.from_numpy(frame).to(setup.device)[None]
    resize = functools.partial(ops.resize_frames, batch, setup.size[0], setup.size[1] - 11)
    height, width = resize()[1][0].tolist()

    def ours(filter: str) -> Callable[[], Tensor]:
        return lambda: resize(filter=filter)[0][0, :, :height, :width]

    def floats(resized: Any) -> Tensor:
        return torch.from_numpy(np.multiply(resized, np.float32(1 / 255))).permute(2, 0, 1)

    yield Workload(
        "resize, as torchvision",
        ours("bilinear"),
        lambda: torch.nn.functional.interpolate(_floats(batch[0])[None], (height, width), mode="bilinear")[0],
        "torch",
    )
    if setup.gpu:
        return
    import cv2
    from PIL import Image

    cv2.setNumThreads(torch.get_num_threads())
    yield Workload("resize, as OpenCV", ours("opencv"), lambda: floats(cv2.resize(frame, (width, height))), "OpenCV")
    picture, bilinear = Image.fromarray(frame), Image.Resampling.BILINEAR
    yield Workload(
        "resize, as Pillow", ours("pillow"), lambda: floats(picture.resize((width, height), bilinear)), "Pillow"
    )


@functools.cache
@torch.no_grad()
def _stock(setup: Setup) -> Any:
    """Random weights, scaled so that activations have a trained model's size and 20 detections pass."""
    torch.manual_seed(0)
    body = resnet.ResNet(resnet.Bottleneck, list(setup.blocks), width_per_group=setup.channels // 4)
    levels = {f"layer{index + 1}": str(index) for index in range(4)}
    backbone = BackboneWithFPN(body, levels, [256, 512, 1024, 2048], setup.channels)
    model = MaskRCNN(backbone, 81, setup.size[0], setup.size[1] - 11, rpn_post_nms_top_n_test=setup.boxes)
    model, image = model.to(setup.device).eval(), _floats(torch.from_numpy(_frame(setup)).to(setup.device))
    for layer in backbone.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    backbone.train()(model.transform([image])[0].tensors)
    heads, classifier = model.eval().roi_heads, model.roi_heads.box_predictor.cls_score
    heads.score_thresh, logits = 0, []
    with classifier.register_forward_hook(lambda _, inputs, output: logits.append(output)):
        model([image])
    classifier.weight *= 2 / logits[0].std()
    heads.score_thresh = float(model([image])[0]["scores"][_DETECTIONS - 1 : _DETECTIONS + 1].mean())
    return model


@functools.cache
def _folder() -> Any:
    return tempfile.TemporaryDirectory()


@functools.cache
def _exported(setup: Setup) -> Path:
    path = Path(tempfile.mkdtemp(dir=_folder().name), "model.onnx")
    roihead.export.export_onnx(roihead.convert(_stock(setup)).cpu(), path, half=setup.gpu)
    return path


def _best(scores: Any) -> Tensor:
    """Near the threshold, rounding decides which pass."""
    return torch.from_dlpack(scores)[: _DETECTIONS // 2].float()


def full_size(setup: Setup) -> Iterator[Workload]:
    """From a frame in the host's memory to detections with pasted masks, on the device that computed them."""
    stock, frame, name = _stock(setup), _frame(setup), "full-size, fp16," if setup.gpu else "full-size"
    half = torch.autocast(setup.device.type, torch.float16, enabled=setup.device.type == "cuda")

    def in_torch(model: Any) -> Callable[[], Tensor]:
        def detect() -> Tensor:
            with torch.no_grad(), half:
                return _best(model([_floats(torch.from_numpy(frame).to(setup.device))])[0]["scores"])

        return detect

    compared = functools.partial(Workload, tolerance=0.05 if setup.gpu else 1e-3)
    yield compared(f"{name} in torch", in_torch(roihead.convert(stock)), in_torch(stock))
    if setup.gpu:
        for runtime, deployed in _on_the_gpu(setup):
            yield compared(f"{name} in {runtime}", _detecting(deployed, frame), in_torch(stock))
        return
    peer = runner(traced(lambda frame: stock([_floats(frame)]), [torch.from_numpy(frame)], stock))
    ours = _detecting(predictor(_exported(setup))[0], frame)
    yield compared(
        f"{name} in ONNX Runtime", ours, lambda: _best(peer(torch.from_numpy(frame))[2]), "torchvision's export"
    )


def _detecting(deployed: Any, frame: NDArray[np.uint8]) -> Callable[[], Tensor]:
    return lambda: _best(deployed([frame])[0]["scores"])


def _on_the_gpu(setup: Setup) -> Iterator[tuple[str, Any]]:
    """A Predictor in each runtime that is installed."""
    start = functools.partial(roihead.export.Predictor, device=str(setup.device), on_device=True)
    providers = importlib.import_module("onnxruntime").get_available_providers() if _has("onnxruntime") else []
    if f"{setup.device.type.upper()}ExecutionProvider" in providers:
        yield "ONNX Runtime", start(_exported(setup))
    else:
        print("No workload in ONNX Runtime: install onnxruntime-gpu", file=sys.stderr)
    if setup.device.type == "cuda" and (_has("tensorrt") or _has("tensorrt_rtx")):
        roihead.export.build_engine(_exported(setup), engine := _exported(setup).with_suffix(".engine"), max_batch=1)
        yield "TensorRT" if _has("tensorrt") else "TensorRT-RTX", start(engine)
    else:
        print("No workload in an engine: install TensorRT or TensorRT-RTX", file=sys.stderr)


def _has(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def around_the_session(setup: Setup, repeats: int) -> Iterator[list[str]]:
    frame = _frame(setup)
    for form in _FORMS:
        deployed, session = predictor(_exported(setup), masks=form)
        inside, outside = [], []
        for _ in range(repeats + 1):
            start = time.perf_counter()
            deployed([frame])
            inside.append(session.milliseconds)
            outside.append((time.perf_counter() - start) * 1000 - session.milliseconds)
        yield [f'`masks="{form}"`', *(figure(statistics.median(times[1:])) for times in (inside, outside))]


def encoding(repeats: int) -> Iterator[list[str]]:
    from roihead.export.runtime.masks import finish_masks

    ramp = np.linspace(-1, 1, 28, dtype=np.float32)
    disc, count = (1 - np.hypot(ramp, ramp[:, None]) / math.sqrt(2))[None], 100
    masks, boxes = disc.repeat(count, 0), np.array([[100, 100, 140, 140]] * count, np.float32)
    for form in ("rle", "polygons"):
        calls = [functools.partial(finish_masks, masks, boxes, (side, side), False, form) for side in (256, 6000)]
        yield [f'`masks="{form}"`', *(figure(each / count) for each in medians(calls, False, repeats))]
