"""Chooses a model, and the sizes, anchors and limits that suit the data."""

import dataclasses
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.error import URLError

import numpy as np
import torch
from torch import nn

from ..detector import Detector
from ..models.adapting import adapt_to_dataset, anchor_sides
from ..models.checkpoints import CHECKPOINTS, Checkpoint
from ..models.configs import read_config
from ..models.sources import is_config, read_source
from ..models.spec import TIMM, ModelSpec, from_timm
from ..structures.annotations import Example, kinds_of
from .crops import cells

RANDOM = "none"  # as the weights
_ON_A_GPU = {
    "bbox": "fasterrcnn_resnet50_fpn_v2",
    "segm": "maskrcnn_resnet50_fpn_v2",
    "keypoints": "keypointrcnn_resnet50_fpn",
}
_ON_A_CPU = "timm:resnet18.a1_in1k"
_SMALL_OBJECT = 24  # the pixels that the smallest twentieth of the objects should have, where the image allows


def default_model(examples: Sequence[Example], on_gpu: bool) -> str:
    return _ON_A_GPU[kinds_of(x for example in examples for x in example.objects)[-1]] if on_gpu else _ON_A_CPU


def is_named(source: str) -> bool:
    """Whether it is only a name, so that its author has made no choices for this data."""
    return source.startswith(TIMM) or source.isidentifier()


def measure(
    source: str, examples: Sequence[Example], class_names: list[str], size: int | None, tile: int | None = None
) -> ModelSpec:
    """`size` is the user's choice of the shorter side."""
    examples = list(cells(examples, tile)) if tile else examples
    single = [(x, example.size) for example in examples for x in example.objects if x.has_size and not x.is_crowd]
    boxes, shorter = np.array([item.box for item, _ in single]), np.array([min(size) for _, size in single])
    width, height = (boxes[:, 2:] - boxes[:, :2]).T
    small, large = np.quantile(np.sqrt(width * height) / shorter, [0.05, 0.99])
    usual = np.median([min(example.size) for example in examples])
    side = size or 32 * math.ceil(min(max(_SMALL_OBJECT / small, 320), 1.25 * usual, max(800, tile or 0)) / 32)
    stretch = np.quantile([max(example.size) / min(example.size) for example in examples], 0.99)
    flat, tall = np.quantile(height / width, [0.05, 0.95])
    kinds = kinds_of(item for item, _ in single)
    return ModelSpec(
        source,
        class_names,
        tile=tile,
        masks="segm" in kinds,
        keypoints=max(len(item.keypoints or ()) // 3 for item, _ in single) * ("keypoints" in kinds),
        aspect_ratios=[round(float(np.clip(flat, 0.1, 0.5)), 2), 1.0, round(float(np.clip(tall, 2, 10)), 2)],
        detections=50 * math.ceil(max(1.4 * max(len(example.objects) for example in examples), 100) / 50),
        size=(side, 32 * math.ceil(side * np.clip(stretch, 4 / 3, 3) / 32)),
        # The largest anchor is 16 times the smallest, and should be half the size of the large objects.
        anchor=float(round(np.clip(max(small, large / 32) * side, 8, 32))),
    )


def start(plan: ModelSpec, weights: str | None, keeps_size: bool, **of_config: Any) -> tuple[Detector, ModelSpec]:
    """The model to train, and the plan as its checkpoints store it. With `keeps_size`, a model's own size wins."""
    source, files = plan.source, [x for x in (weights, plan.source) if x and Path(x).suffix.lower() in CHECKPOINTS]
    weights = None if weights == RANDOM else weights or ("DEFAULT" if is_named(source) else None)
    if earlier := ModelSpec.of(Checkpoint.read(files[0]) if files else None):
        kept = {name: getattr(earlier, name) for name in ("source", "config", "aspect_ratios")}
        kept["oriented"] = plan.oriented or earlier.oriented
        plan = dataclasses.replace(plan, detections=max(plan.detections, earlier.detections), **kept)
        if earlier.mean and not plan.mean:
            raise ValueError(f"{files[0]} was trained on deep or multi-band images, and these are plain ones")
    elif is_config(source):
        config = read_config(Path(source), None, of_config.get("ignore", ()), of_config.get("detectron2"))
        plan = dataclasses.replace(plan, config=json.dumps(config, default=str))
    if not is_named(plan.source):
        plan = dataclasses.replace(plan, anchor=None, size=getattr(earlier, "size", None) if keeps_size else plan.size)
    try:
        built = (
            from_timm(plan, weights)
            if source.startswith(TIMM) and not earlier
            else read_source(source, weights, **of_config)[0]
        )
    except URLError as error:
        raise OSError(f"cannot download the weights of {source}: {error.reason}. Give --weights FILE") from error
    if not hasattr(built, "backbone"):
        raise ValueError(f"{source} has no backbone, but training needs a whole detector")
    if hasattr(getattr(built, "rpn", None), "is_given"):
        raise ValueError(f"{source} has no RPN, and the labels hold no proposals. Choose another --model")
    has = {name for name in ("mask", "keypoint") if getattr(getattr(built, "roi_heads", None), f"{name}_head", None)}
    has |= {"mask"} if "masks" in getattr(getattr(built, "roi_heads", None), "output_names", ()) else set()
    if has and plan.oriented:
        raise ValueError(f"{source} finds {min(has)}s, which an oriented model cannot. Choose another --model")
    for name, is_labelled in (("mask", plan.masks), ("keypoint", plan.keypoints)):
        if name in has and not is_labelled:
            raise ValueError(f"{source} trains on {name}s, but the labels have none. Choose another --model")
    plan = dataclasses.replace(plan, masks="mask" in has, keypoints=plan.keypoints * ("keypoint" in has))
    model = adapt_to_dataset(built, plan).train()
    plan = dataclasses.replace(plan, oriented=model.roi_heads.oriented)
    if is_named(plan.source):
        model.to(memory_format=torch.channels_last)
        for layer in model.modules() if weights or earlier else ():  # a batch is too small for new statistics
            if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                layer.eval()
    return model, plan


def describe(model: Detector, plan: ModelSpec) -> list[str]:
    head, sides, transform = model.roi_heads, anchor_sides(model), model.transform
    outputs = [
        "oriented boxes" if plan.oriented else "boxes",
        *["masks"] * plan.masks,
        *[f"{plan.keypoints} keypoints"] * bool(plan.keypoints),
    ]
    rule = f"{transform.min_size[-1]} on the shorter side, and at most {transform.max_size} on the longer"
    return [
        f"Model: {plan.source}, for {' and '.join(outputs)}",
        f"  image size: {rule if transform.min_size[-1] else 'as it is'}",
        *[f"  tiles: {plan.tile} pixels"] * bool(plan.tile),
        *[f"  bands: {', '.join(map(str, plan.bands or ()))}"] * bool(plan.bands),
        *(["  range: {:g} to {:g}".format(*plan.value_range)] if plan.value_range else []),
        f"  anchors: {sides[0]:.0f} to {sides[-1]:.0f} pixels",
        f"  limits: {model.rpn.max_proposals[1]:,} proposals and {head.detections_per_img:,} detections per image",
    ]
