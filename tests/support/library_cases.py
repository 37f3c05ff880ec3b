"""The configs of detectron2 and MMDetection that have recordings, and how to compare with those."""

from pathlib import Path

import numpy as np
import torch

from roihead.evaluation.comparison import pair_up
from roihead.structures.mask_forms import run_lengths

from . import recordings

CONFIGS = Path(__file__).parents[1] / "converters" / "configs"
NAMES = sorted(path.name.split(".")[0] for path in CONFIGS.with_name("recorded").iterdir())
PLAIN = [name for name in NAMES if name.split("_")[1] in ("faster", "mask", "keypoint", "cascade")]
WITHOUT_RPN, MASK_THRESHOLDS = ("detectron2_fast", "mmdetection_grid"), {"mmdetection_dcn": 0.3}
_TOLERANCES = {"box": 0.05, "angle": 0.05, "score": 1e-3, "mask": 0.01, "keypoint": 1}


def recording(name):
    return recordings.read(CONFIGS.with_name("recorded") / f"{name}.json.gz")


def config_of(name):
    return CONFIGS / recording(name)["config"]


def weights_of(name):
    return recordings.seeded_weights(recording(name)["tensors"], recording(name)["seed"])


def detector_on_bytes(model):
    """The model as a function like Predictor."""

    def detect(images, proposals=None):
        targets = proposals and [{"proposals": torch.tensor(own)} for own in proposals]
        with torch.no_grad():
            found = model([torch.tensor(image).permute(2, 0, 1) / 255 for image in images], targets)
        return found[1] if isinstance(found, tuple) else found

    return detect


def share_agreeing(found, expected, tolerances=_TOLERANCES, threshold=0.5):
    """The share of either side's detections that have a partner within the tolerances."""
    found = {name: np.asarray(value) for name, value in found.items()}
    expected = {name: value if name == "masks" else np.array(value) for name, value in expected.items()}
    if "masks" in found:
        found["masks"] = [run_lengths(mask[0] >= threshold) for mask in found["masks"]]
    if "keypoints" in found:  # so that a score within 1e-3 counts as a pixel does
        found["keypoints"][:, :, 2] = found["keypoints_scores"] * 1000
        expected["keypoints"][:, :, 2] *= 1000
    assert found.keys() - {"keypoints_scores", "mask_iou"} == expected.keys()
    pairs = pair_up(expected, found)
    assert len(pairs) >= 15
    return np.mean([pair.agrees(tolerances) for pair in pairs])


def assert_as_recorded(detect, name, images=(), shared=None):
    for image in images or [recordings.first_image(name)]:
        pixels, threshold = recordings.pixels(image, shared), MASK_THRESHOLDS.get(name, 0.5)
        [found] = detect([pixels], *[[recordings.proposals(pixels)]] * (name in WITHOUT_RPN))
        assert share_agreeing(found, recording(name)["detections"][image], threshold=threshold) >= 0.95
