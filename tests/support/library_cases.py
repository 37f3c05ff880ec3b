"""The configs of detectron2 and MMDetection that have recordings, and how to compare with those."""

import functools
from pathlib import Path

import numpy as np
import torch

from roihead import Detections
from roihead.evaluation.comparison import pair_up
from roihead.models.configs import read_config
from roihead.structures.mask_forms import run_lengths

from . import recordings

CONFIGS = Path(__file__).parents[1] / "converters" / "configs"
NAMES = sorted(path.name.split(".")[0] for path in CONFIGS.with_name("recorded").iterdir())
BASIC_NAMES = [name for name in NAMES if name.split("_")[1] in ("faster", "mask", "keypoint", "cascade")]
WITHOUT_RPN = ("detectron2_fast", "mmdetection_grid")
MASK_THRESHOLDS = {"mmdetection_dcn": 0.3}
TOLERANCES = {"box": 0.05, "angle": 0.05, "score": 1e-3, "mask": 0.01, "keypoint": 1}


@functools.cache
def recording(name):
    return recordings.read(CONFIGS.with_name("recorded") / f"{name}.json.gz")


def config_of(name):
    return CONFIGS / recording(name)["config"]


def config_with(name, settings):
    """Returns the named config as plain data, with these values at their dotted keys."""
    config = read_config(config_of(name))
    for key, value in settings.items():
        *parents, last = [int(part) if part.isdigit() else part for part in key.split(".")]
        section = config
        for parent in parents:
            if isinstance(section, dict) and not section.get(parent):
                section[parent] = {}
            section = section[parent]
        section[last] = value
    return config


def weights_of(name):
    return recordings.seeded_weights(recording(name)["tensors"], recording(name)["seed"])


def detector_on_bytes(model):
    """Returns a function that calls the torch model as one calls a Predictor."""

    def detect(images, proposals=None):
        targets = None
        if proposals is not None:
            targets = [{"proposals": torch.tensor(boxes)} for boxes in proposals]
        with torch.no_grad():
            result = model([torch.tensor(image).permute(2, 0, 1) / 255 for image in images], targets)
        is_scripted = isinstance(result, tuple)
        return result[1] if is_scripted else result

    return detect


def detect_in(detect, name, images):
    """Returns each image's detections. A model with no RPN also gets the proposals that its recording had."""
    if name in WITHOUT_RPN:
        return detect(images, [recordings.proposals(image) for image in images])
    return detect(images)


def as_detections(columns):
    """Returns a dict of arrays as the `Detections` that `pair_up` takes. Any masks must be run lengths."""
    is_rotated = columns["boxes"].shape[-1] == 5
    kinds = {"boxes": "oriented" if is_rotated else "boxes", "masks": "masks", "keypoints": "points"}
    return Detections(columns, kinds, mask_form="rle")


def pair_with_recording(detect, name, image_name, shared=None):
    """Returns the detections in an image, each paired with the one that the library gave."""
    [detections] = detect_in(detect, name, [recordings.pixels(image_name, shared)])
    actual = {key: np.asarray(value) for key, value in detections.items()}
    recorded = recording(name)["detections"][image_name]
    expected = {key: value if key == "masks" else np.array(value) for key, value in recorded.items()}
    if "masks" in actual:
        actual["masks"] = [run_lengths(mask[0] >= MASK_THRESHOLDS.get(name, 0.5)) for mask in actual["masks"]]
    if "keypoints" in actual:  # so that a score within 1e-3 counts as a pixel does
        actual["keypoints"][:, :, 2] = actual["keypoints_scores"] * 1000
        expected["keypoints"][:, :, 2] *= 1000
    assert actual.keys() - {"keypoints_scores", "mask_iou"} == expected.keys()
    return pair_up(as_detections(expected), as_detections(actual))


def assert_as_recorded(detect, name, images=(), shared=None, tolerances=TOLERANCES):
    """Checks that 95% of either side's detections have a partner within the tolerances."""
    for image_name in images or [recordings.first_image(name)]:
        pairs = pair_with_recording(detect, name, image_name, shared)
        assert len(pairs) >= 15
        assert np.mean([pair.agrees(tolerances) for pair in pairs]) >= 0.95
