"""`roihead.train`."""

import operator
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._files import PathLike
from .callbacks import Callback
from .config import TrainConfig
from .interrupts import deferring_interrupt
from .prepare import holding_run


def train(
    data: PathLike,
    output: PathLike,
    *,
    model: PathLike | None = None,
    weights: PathLike | None = None,
    steps: int | None = None,
    batch: int | None = None,
    lr: float | None = None,
    size: int | None = None,
    tile: int | None = None,
    bands: Sequence[int] | None = None,
    value_range: Sequence[float] | None = None,
    flips: str | None = None,
    amp: str | None = None,
    seed: int | None = None,
    resume: bool = False,
    workers: int | None = None,
    device: str | None = None,
    ignore: Sequence[str] | None = None,
    detectron2: PathLike | None = None,
    oriented: bool = False,
    rotation: float | None = None,
    prefix: str | None = None,
    include_trained: bool = False,
    format: str | None = None,
    angles: str | None = None,
    classes: Sequence[str] | None = None,
    nms_across_classes: bool | None = None,
    attributes: Sequence[str] | None = None,
    freeze: str | None = None,
    augment: float | None = None,
    transform: Callable[..., Any] | None = None,
    minutes: float | None = None,
    patience: int | None = None,
    callbacks: Callback | Sequence[Callback] = (),
    tensorboard: bool | None = None,
) -> dict[str, float]:
    """Trains a detector, and leaves checkpoint.pth, model.onnx and a report in the folder `output`.

    It prints what it chooses. Ctrl-C saves the run, exports the best model so far, and raises `KeyboardInterrupt`.

    Args:
        data: a folder, a COCO file or a data.yaml.
        output: the run's folder.
        model: "nano", "small", "medium", "timm:NAME", or any source of `roihead.export.load_model`.
        weights: a file to start from, or "none". A model that is only a name starts from its published weights.
        steps: how many optimiser steps to take. By default 8 epochs and at least 800 steps for a designed model, and 12
            epochs and at least 1,000 steps for any other.
        batch: images per step and process. By default 2, or on a GPU as many as suit its memory and the data.
        lr: the highest learning rate.
        size: the shorter side of a resized image.
        tile: trains on crops of this side, in the images' pixels. By default they are chosen for large images with
            small objects, and 0 turns that off.
        bands, value_range: as in `Predictor`. By default they are measured.
        flips: "none", "horizontal" or "both".
        amp: "float16" or "bfloat16" for mixed precision, or "float32". By default bfloat16 where the device has it.
        seed: decides the random weights, the order of the images and their augmentation. By default 0.
        resume: goes on from the checkpoint in `output`, with its settings.
        workers: how many processes load images.
        device: a torch device, such as "cpu" or "cuda:1". By default a GPU if there is one.
        ignore, detectron2, prefix: as in `roihead.export.load_model`.
        oriented: trains an Oriented R-CNN, on each object's oriented box or the smallest rectangle around it.
        rotation: for an oriented model, the largest angle in degrees by which half of the images are rotated.
            By default 180, or 0 if most boxes but not all are upright.
        include_trained: validates also on images that the model trains on, or was trained on before.
        format: reads only the labels of this format, such as "coco" or "yolo".
        angles: "degrees" or "radians", for rotated boxes whose angles leave a doubt.
        classes: the class names for labels that have none.
        nms_across_classes: whether a detection suppresses those of other classes too. By default as the model has it.
        attributes: the fields of the labels to learn, each perhaps with marks, as docs/attributes.md explains.
        freeze: "backbone" keeps the backbone's weights as they are, and those of its pyramid if that was loaded too.
        augment: how much the images' sizes and colours vary, from 0 to 3. By default 1. With 0 there are also no flips
            and no rotation, unless those are given.
        transform: a torchvision v2 transform, which gets each training image and its target after the built-in
            augmentation. Give it again to resume.
        minutes: chooses the count of steps so that the whole run, with its export, takes about this long.
        patience: stops after this many validations in a row with no higher AP. A run has ten.
        callbacks: functions that get an event after each step, after each validation and at the end. It has `name`,
            `step`, `steps`, `metrics` and `model`. One that returns True stops the run, which can be resumed.
        tensorboard: whether to log to the subfolder `tensorboard`. By default it does if TensorBoard is installed.

    Returns:
        The best checkpoint's validation AP: `bbox` and, where they apply, `segm` and `keypoints`.
    """
    if isinstance(attributes, str):
        attributes = [attributes]
    config = TrainConfig(
        model=None if model is None else os.fspath(model),
        weights=None if weights is None else os.fspath(weights),
        steps=steps,
        batch=batch,
        lr=lr,
        size=size,
        tile=tile,
        bands=None if bands is None else np.asarray(bands).tolist(),
        value_range=None if value_range is None else np.asarray(value_range).tolist(),
        flips=flips,
        amp=amp,
        seed=seed,
        ignore=None if ignore is None else list(ignore),
        detectron2=None if detectron2 is None else os.fspath(detectron2),
        oriented=True if oriented else None,
        rotation=rotation,
        prefix=prefix,
        include_trained=True if include_trained else None,
        format=format,
        angles=angles,
        classes=None if classes is None else np.asarray(classes).tolist(),
        nms_across_classes=nms_across_classes,
        attributes=list(attributes) if attributes else None,
        freeze=freeze,
        augment=None if augment is None else float(augment),
        transform=transform,
        minutes=None if minutes is None else float(minutes),
        patience=None if patience is None else operator.index(patience),
        callbacks=[callbacks] if callable(callbacks) else list(callbacks),
        tensorboard=tensorboard,
        resume=resume,
        workers=workers,
        device=device,
    )
    with holding_run(data, output, config) as run:
        try:
            ap = run.train()
        except KeyboardInterrupt:
            run.export_if_trained()
            raise
        with deferring_interrupt():
            run.export()
    return ap
