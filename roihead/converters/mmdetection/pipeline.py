"""Reads how MMDetection prepares an image: the test pipeline and, in version 3, the data preprocessor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ...detector import Transform
from ..common import DEFAULT_MAX_SIZE, make_transform
from ..settings import Settings
from .layers import read_type

_LOADING_STEPS = ("LoadImageFromFile", "LoadImageFromNDArray", "LoadImageFromWebcam")
_STEPS_THAT_KEEP_PIXELS = (
    "LoadAnnotations",
    "PackDetInputs",
    "ImageToTensor",
    "DefaultFormatBundle",
    "Collect",
    "RandomFlip",  # within MultiScaleFlipAug, whose key `flip` decides whether anything is flipped
    "ConvertBoxType",
    "ConvertMask2BoxType",
    "LoadProposals",
    "ToTensor",
    "ToDataContainer",
)
_STEP_TYPES = (
    *_LOADING_STEPS,
    "MultiScaleFlipAug",
    "ProposalBroadcaster",
    "Resize",
    "RResize",
    "Normalize",
    "Pad",
    *_STEPS_THAT_KEEP_PIXELS,
)
_FILTERS = {"cv2": "opencv", "pillow": "pillow"}  # our filter for each of MMDetection's backends
_MAX_SIZE_DIVISOR = 4096  # this limit keeps a typing error from asking for huge padding


@dataclass
class _Resize:
    """How the pipeline resizes an image. The default, a `min_size` of 0, means no resize."""

    min_size: int = 0
    max_size: int = DEFAULT_MAX_SIZE
    fixed_size: tuple[int, int] | None = None  # height and width
    filter: str = "opencv"


@dataclass
class _Normalisation:
    """How the pipeline normalises an image. The defaults leave it as MMDetection loads it: BGR in 0..255."""

    mean: Sequence[float] = (0, 0, 0)
    std: Sequence[float] = (1, 1, 1)
    bgr: bool = True


@dataclass
class _Steps:
    """The steps that have been read so far."""

    resize: _Resize | None = None
    normalisation: _Normalisation | None = None
    size_multiple: int = 1


def read_transform(preprocessor: Settings, config: Settings) -> Transform:
    """Reads the section `data_preprocessor`, which may be absent, and the config's test pipeline."""
    steps = _read_pipeline(_find_test_pipeline(config))
    if preprocessor.is_present:
        read_type(preprocessor, ["DetDataPreprocessor"])
        preprocessor.skip("pad_mask", "mask_pad_value", "pad_seg", "seg_pad_value", "boxtype2tensor", "non_blocking")
        preprocessor.warn_in_training("batch_augments")
        preprocessor.require_default("pad_value", 0)
        bgr_to_rgb = preprocessor.get_bool("bgr_to_rgb", False)
        rgb_to_bgr = preprocessor.get_bool("rgb_to_bgr", False)
        if steps.normalisation is not None:
            preprocessor.refuse("", "the test pipeline normalises too")
        # Images are loaded as BGR, so either swap gives RGB.
        steps.normalisation = _read_normalisation(preprocessor, to_rgb=bgr_to_rgb or rgb_to_bgr)
        steps.size_multiple = preprocessor.get_int("pad_size_divisor", 1, maximum=_MAX_SIZE_DIVISOR)

    resize = steps.resize or _Resize()
    normalisation = steps.normalisation or _Normalisation()
    return make_transform(
        normalisation.mean,
        normalisation.std,
        normalisation.bgr,
        min_size=[resize.min_size],
        max_size=resize.max_size,
        fixed_size=resize.fixed_size,
        filter=resize.filter,
        rounding="nearest",
        size_multiple=steps.size_multiple,
    )


def is_version_2(config: Settings) -> bool:
    """Returns whether the config is MMDetection 2's, which has `data` where version 3 has dataloaders."""
    return "data" in config and "test_dataloader" not in config


def find_test_dataset(config: Settings) -> Settings:
    """Returns the section of the test set that has the pipeline, within any wrappers and lists."""
    dataset = config["data.test" if is_version_2(config) else "test_dataloader.dataset"]
    while "pipeline" not in dataset:
        # A wrapper holds `dataset` or `datasets`, and "0" is the first item of a list.
        inner_keys = [key for key in ("dataset", "datasets", "0") if key in dataset]
        if not inner_keys:
            break
        dataset = dataset[inner_keys[0]]
    return dataset


def _find_test_pipeline(config: Settings) -> Settings:
    dataset = find_test_dataset(config)
    if "pipeline" not in dataset and "test_pipeline" in config:
        return config["test_pipeline"]
    return dataset["pipeline"]


def _read_normalisation(section: Settings, to_rgb: bool) -> _Normalisation:
    mean = section.get_floats("mean", [0, 0, 0], length=3, minimum=-math.inf)
    std = section.get_floats("std", [1, 1, 1], length=3)
    return _Normalisation(mean, std, bgr=not to_rgb)


def _read_pipeline(pipeline: Settings) -> _Steps:
    """Returns the resize, normalisation and padding of a test pipeline, which must come in that order.

    The steps inside a wrapper step are read as if they stood in the wrapper's place.
    """
    if not pipeline.is_present:
        pipeline.refuse("", "roihead needs a test pipeline")
    steps = _Steps()
    wrapper = None  # version 2's MultiScaleFlipAug, which holds the size
    pending = pipeline.sections("")
    while pending:
        step = pending.pop(0)
        step_type = read_type(step, _STEP_TYPES)
        is_normalised = steps.normalisation is not None
        if step_type in _LOADING_STEPS:
            step.skip("backend_args", "file_client_args", "imdecode_backend", "ignore_empty")
            step.require_defaults(color_type="color", channel_order="bgr", to_float32=False)
        elif step_type == "MultiScaleFlipAug":
            step.require_default("flip", False)
            step.skip("flip_direction")
            wrapper = step
            pending = step.sections("transforms") + pending
        elif step_type == "ProposalBroadcaster":
            pending = step.sections("transforms") + pending
        elif step_type in ("Resize", "RResize") and steps.resize is None and not is_normalised:
            steps.resize = _read_resize(step, wrapper)
        elif step_type == "Normalize" and not is_normalised:
            steps.normalisation = _read_normalisation(step, step.get_bool("to_rgb", True))
        elif step_type == "Pad" and is_normalised:
            step.require_default("pad_val", 0)
            steps.size_multiple = step.get_int("size_divisor", maximum=_MAX_SIZE_DIVISOR)
        elif step_type in _STEPS_THAT_KEEP_PIXELS and (step_type != "RandomFlip" or wrapper is not None):
            step.skip("")
        else:
            step.refuse("type", "roihead supports only one Resize, then Normalize, and then Pad")
    pipeline.check_all_read()
    return steps


def _read_resize(step: Settings, wrapper: Settings | None) -> _Resize:
    size_owner = step if wrapper is None else wrapper
    if "scale_factor" in size_owner and "scale" not in size_owner and "img_scale" not in size_owner:
        size_owner.get_choice("scale_factor", None, [1, [1], [1, 1]])  # the spellings of "no resize"
        step.skip("")
        return _Resize()

    if wrapper is None:
        size = step["scale"]
    else:
        step.skip("img_scale")  # the wrapper's img_scale overrides the step's
        size = _find_wrapper_size(wrapper)
    if isinstance(size.get(""), int):
        width = height = size.get_int("")
    else:
        width, height = size.get_ints("", length=2)

    step.require_default("interpolation", "bilinear")
    step.skip("clip_object_border", "bbox_clip_border", "multiscale_mode")
    keeps_ratio = step.get_bool("keep_ratio", default=wrapper is not None)  # True only in version 2
    return _Resize(
        min_size=min(width, height),
        max_size=max(width, height),
        fixed_size=None if keeps_ratio else (height, width),
        filter=_FILTERS[step.get_choice("backend", "cv2", _FILTERS)],
    )


def _find_wrapper_size(wrapper: Settings) -> Settings:
    """Returns the size in `img_scale`, which is a pair or a list of one pair."""
    items = wrapper.sections("img_scale")
    if not isinstance(items[0].peek(), list):
        return wrapper["img_scale"]
    if len(items) > 1:
        wrapper.refuse("img_scale", "roihead supports only one size")
    return items[0]
