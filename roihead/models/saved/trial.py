"""Runs a model on a fixed test image, to show that a rebuilt one computes what the saved one did."""

import math
from collections.abc import Mapping, Sequence
from importlib import metadata
from typing import Any

import torch
from torch import Tensor, nn

from ... import __version__
from ...converters import convert
from ...detector import Detector
from ...head.copying import copy_module

TRIAL_KEY = "roihead_trial"
_MAX_PROPOSALS = 16  # so few keep the trial of a large model short
_MAX_DETECTIONS = 4
_SAMPLES_PER_MAP = 32
_TOLERANCE = 1e-3  # of the largest sample. It allows for another machine's rounding


def pattern_image(shape: Sequence[int]) -> Tensor:
    """Returns fixed values in 0..1. They are no random noise, which another release of torch might draw otherwise."""
    return (torch.arange(math.prod(shape), device="cpu") ** 2 % 251 / 250).view(*shape).float()


def run_trial(model: nn.Module) -> dict[str, Tensor]:
    """Returns the feature maps, proposals and detections of a copy of the model, on the CPU in fp32."""
    with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.autocast("cpu", enabled=False):
        detector = copy_module(model) if isinstance(model, Detector) else convert(model)
        detector.to("cpu", torch.float32).eval()
        detector.roi_heads.score_thresh = 0.0  # so that every branch has something to work on
        detector.roi_heads.detections_per_img = _MAX_DETECTIONS

        blank = detector.transform.blank_batch()
        height, width = blank.shape[2:]
        images = pattern_image(blank.shape)
        sizes = torch.tensor([[height, width]], dtype=torch.int32, device="cpu")
        if detector.rpn.takes_proposals:
            whole_image = images.new_tensor([[[0, 0, width, height]]])
            features, proposals, count = detector.take_given(images, whole_image, sizes.new_ones(1), sizes)
        else:
            features, proposals, count = detector.propose(images, sizes)
        outputs = detector.roi_heads(features, proposals[:, :_MAX_PROPOSALS], count.clamp(max=_MAX_PROPOSALS), sizes)
    return {f"features {level}": values for level, values in enumerate(features)} | {"proposals": proposals, **outputs}


def record_trial(results: Mapping[str, Tensor]) -> dict[str, Any]:
    """Returns the libraries' versions and samples of the feature maps, for `check_trial`."""
    return {"versions": _versions(), "features": _feature_samples(results).tolist()}


def check_trial(model: nn.Module, record: Mapping[str, Any], source: str) -> None:
    """Raises if the libraries have changed since the model was saved, and their layers now compute something else."""
    if record.get("versions") == _versions():
        return
    problem = (
        f"the model in {source} does not run here as it did with {record.get('versions')}, which saved it. Install "
        f"those, or give a file.py:factory that builds it as MODEL, and --weights {source}"
    )
    try:
        samples = _feature_samples(run_trial(model))
        expected = samples.new_tensor(record["features"])
        tolerance = _TOLERANCE * float(expected.nan_to_num().abs().max())
        is_same = torch.allclose(samples, expected, rtol=0, atol=tolerance, equal_nan=True)
    except (AttributeError, LookupError, RuntimeError, TypeError) as error:
        raise ValueError(problem) from error
    if not is_same:
        raise ValueError(problem)


def _feature_samples(results: Mapping[str, Tensor]) -> Tensor:
    maps = [values.flatten() for name, values in results.items() if name.startswith("features ")]
    steps = torch.arange(_SAMPLES_PER_MAP, device="cpu")
    return torch.cat([values[steps * (len(values) - 1) // (_SAMPLES_PER_MAP - 1)] for values in maps])


def _versions() -> str:
    versions = [f"roihead {__version__}"]
    for package in ("torch", "torchvision", "timm"):
        versions += [f"{package} {found.version}" for found in metadata.distributions(name=package)][:1]
    return ", ".join(versions)
