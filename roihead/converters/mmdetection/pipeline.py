"""How MMDetection prepares an image, from its config."""

import math
from typing import Any

from ...detector import Transform
from ..parts import transform
from ..settings import Settings
from .layers import type_of

# Steps of a test pipeline that leave the pixels as they are. There RandomFlip flips only if it is told to.
_IDLE_STEPS = ("LoadAnnotations", "PackDetInputs", "ImageToTensor", "DefaultFormatBundle", "Collect", "RandomFlip")
_IDLE_STEPS_OF_BOXES = ("ConvertBoxType", "ConvertMask2BoxType", "LoadProposals", "ToTensor", "ToDataContainer")
_UNRESIZED: dict[str, Any] = {"min_size": [0], "max_size": 1333, "rounding": "nearest", "filter": "opencv"}
_LOADING_STEPS = ("LoadImageFromFile", "LoadImageFromNDArray", "LoadImageFromWebcam")


def read_transform(config: Settings, preprocessor: Settings) -> Transform:
    """From the test pipeline and, in version 3, the data preprocessor. Both versions load images as BGR."""
    options = _pipeline_options(_test_pipeline(config))
    if preprocessor.is_given:
        type_of(preprocessor, ["DetDataPreprocessor"])
        preprocessor.skip(*["pad_mask", "mask_pad_value", "pad_seg", "seg_pad_value", "boxtype2tensor", "non_blocking"])
        preprocessor.not_followed("batch_augments")
        preprocessor.only("pad_value", 0)
        swaps = preprocessor.flag("bgr_to_rgb", False) | preprocessor.flag("rgb_to_bgr", False)
        if "mean" in options:
            preprocessor.refuse("", "the test pipeline normalises too")
        options |= _normalisation(preprocessor, swaps)
        options["size_multiple"] = preprocessor.whole("pad_size_divisor", 1, most=4096)
    as_loaded: dict[str, Any] = {"mean": [0, 0, 0], "std": [1, 1, 1], "bgr": True, "size_multiple": 1}
    return transform(**as_loaded | _UNRESIZED | options)


def _normalisation(section: Settings, to_rgb: bool) -> dict[str, Any]:
    mean = section.reals("mean", [0, 0, 0], 3, -math.inf)
    return {"mean": mean, "std": section.reals("std", [1, 1, 1], 3), "bgr": not to_rgb}


def evaluation_dataset(config: Settings) -> Settings:
    dataset = config["data.test" if "data" in config and "test_dataloader" not in config else "test_dataloader.dataset"]
    while "pipeline" not in dataset and ("dataset" in dataset or "datasets" in dataset or "0" in dataset):
        dataset = dataset[next(key for key in ("dataset", "datasets", "0") if key in dataset)]
    return dataset


def _test_pipeline(config: Settings) -> Settings:
    dataset = evaluation_dataset(config)
    return config["test_pipeline"] if "pipeline" not in dataset and "test_pipeline" in config else dataset["pipeline"]


def _pipeline_options(pipeline: Settings) -> dict[str, Any]:
    options: dict[str, Any] = {}
    steps, outer = pipeline.sections(""), None
    while steps and pipeline.is_given:
        step = steps.pop(0)
        idle, wrappers = (*_IDLE_STEPS, *_IDLE_STEPS_OF_BOXES), ("MultiScaleFlipAug", "ProposalBroadcaster")
        kind = type_of(step, [*_LOADING_STEPS, *wrappers, "Resize", "RResize", "Normalize", "Pad", *idle])
        if kind in _LOADING_STEPS:
            step.skip("backend_args", "file_client_args", "imdecode_backend", "ignore_empty")
            step.only("color_type", "color")
            step.only("channel_order", "bgr")
            step.only("to_float32", False)
        elif kind == "MultiScaleFlipAug":  # version 2's wrapper, which holds the size
            step.only("flip", False)
            step.skip("flip_direction")
            steps[:0], outer = step.sections("transforms"), step
        elif kind == "ProposalBroadcaster":
            steps[:0] = step.sections("transforms")
        elif kind in ("Resize", "RResize") and not options:
            options |= _resize(step, outer)
        elif kind == "Normalize" and "mean" not in options:
            options |= _normalisation(step, step.flag("to_rgb", True))
        elif kind == "Pad" and "mean" in options:
            step.only("pad_val", 0)
            options["size_multiple"] = step.whole("size_divisor", most=4096)
        elif kind in idle and (kind != "RandomFlip" or outer):
            step.skip("")
        else:
            step.refuse("type", "roihead supports only one Resize, then Normalize, and then Pad")
    if not pipeline.is_given:
        pipeline.refuse("", "roihead needs a test pipeline")
    pipeline.check_all_read()
    return options


def _resize(step: Settings, outer: Settings | None) -> dict[str, Any]:
    if "scale_factor" in (sizes := outer or step) and "scale" not in sizes and "img_scale" not in sizes:
        sizes.choice("scale_factor", None, [1, [1], [1, 1]])
        step.skip("")
        return dict(_UNRESIZED)
    if outer:  # which overrides any size of the step's
        step.skip("img_scale")
        sizes, *others = outer.sections("img_scale")
        if not isinstance(sizes.peek(), list):
            sizes = outer["img_scale"]
        elif others:
            outer.refuse("img_scale", "roihead supports only one size")
    else:
        sizes = step["scale"]
    width, height = [sizes.whole("")] * 2 if isinstance(sizes.raw(""), int) else sizes.wholes("", count=2)
    step.only("interpolation", "bilinear")
    step.skip("clip_object_border", "bbox_clip_border", "multiscale_mode")
    return {
        "min_size": [min(width, height)],
        "max_size": max(width, height),
        "fixed_size": None if step.flag("keep_ratio", outer is not None) else (height, width),
        "rounding": "nearest",
        "filter": {"cv2": "opencv", "pillow": "pillow"}[step.choice("backend", "cv2", ["cv2", "pillow"])],
    }
