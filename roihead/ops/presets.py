"""The conventions in which detection libraries differ."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Literal

import torch

_SEARCH_ULPS = 256  # how many float32 values to try on each side of the boundary between two levels
_SMALLEST_MIN_SIZE = 1e-30  # above the denormals, which a GPU may take for 0


@dataclass(frozen=True)
class Preset:
    """One library's conventions. The defaults are torchvision's; vary them with `dataclasses.replace`."""

    aligned: bool = False
    """Whether pooling, mask targets and pasting correct for the half pixel between a pixel's index and its centre."""
    sampling_ratio: int = 2
    """RoIAlign's samples per bin and axis. 0 takes about one per pixel."""
    canonical_scale: float = 224
    canonical_level: int = 4
    """A square box with a side of `canonical_scale` is pooled from the map of stride 2 ** `canonical_level`."""
    background_last: bool = False
    """Whether the background is the last class rather than class 0."""
    coder_weights: tuple[float, float, float, float] = (10.0, 10.0, 5.0, 5.0)
    """What the regressor's four outputs are divided by. See `coder_means`."""
    coder_means: tuple[float, float, float, float] = (0.0, 0.0, 0.0, 0.0)
    """A box's offset (dx, dy, dw, dh) from its proposal is the regressor's output / weights + means."""
    max_log_scale: float = math.log(1000 / 16)
    """The upper bound on dw and dh. The default, which all three libraries use, lets a 16-pixel side grow to 1000."""
    clamp_both_signs: bool = False
    """Whether dw and dh also have a lower bound, of -`max_log_scale`."""
    min_size: float = 0.01
    """A detection whose width or height is less than this is dropped before NMS."""
    box_loss_beta: float = 1 / 9
    """Where the box loss turns from quadratic to linear. 0 makes it L1."""
    binary_mask_targets: bool = False
    """Whether mask targets are rounded to 0 or 1."""
    softmax_keypoint_scores: bool = False
    """Whether a keypoint's score is its share of the heatmap's softmax, rather than its logit."""
    average_logits: bool = False
    """Whether a cascade averages its stages' logits, rather than their probabilities."""
    level_formula: Literal["torchvision", "detectron2", "mmdetection"] = "torchvision"
    """Which library's formula gives a box's pyramid level. They differ only within rounding error of a boundary."""

    def level_area(self, level: int) -> float:
        """Returns the smallest area of a box that belongs on `level` or above."""
        return _level_area(self.canonical_scale, self.canonical_level, level, self.level_formula)


@functools.cache
def _level_area(canonical_scale: float, canonical_level: int, level: int, formula: str) -> float:
    """Returns the smallest float32 area that a library's `formula` assigns to `level` or above.

    The libraries compute a box's level with a logarithm. The kernels compare the box's area with thresholds instead, so
    that they agree with each other whatever their maths library. To find the exact threshold, this function runs the
    formula, with that library's epsilon, on each float32 value near the nominal area.
    """
    side = canonical_scale * 2.0 ** (level - canonical_level)
    nominal_area = torch.tensor(side**2, dtype=torch.float32, device="cpu")
    # Neighbouring floats have neighbouring bit patterns, so adding n to the bits moves a float by n steps, or ulps.
    ulps = torch.arange(-_SEARCH_ULPS, _SEARCH_ULPS, dtype=torch.int32, device="cpu")
    areas = (nominal_area.view(torch.int32) + ulps).view(torch.float32)
    ratios = areas.sqrt() / canonical_scale
    levels_by_formula = {
        "torchvision": torch.floor(canonical_level + torch.log2(ratios) + 1e-6),
        "detectron2": torch.floor(canonical_level + torch.log2(ratios + 1e-8)),
        "mmdetection": canonical_level + torch.floor(torch.log2(ratios + 1e-6)),
    }
    return float(areas[levels_by_formula[formula] >= level][0])


def just_above(size: float) -> float:
    """Returns the `min_size` that keeps only the sides greater than `size`: the next float32 after it."""
    rounded = torch.tensor(size, dtype=torch.float32, device="cpu")
    next_float = float(rounded.nextafter(rounded.new_tensor(math.inf)))
    return max(next_float, _SMALLEST_MIN_SIZE)


TORCHVISION = Preset()
DETECTRON2 = Preset(
    aligned=True,
    sampling_ratio=0,
    background_last=True,
    min_size=just_above(0),
    box_loss_beta=0,
    binary_mask_targets=True,
    softmax_keypoint_scores=True,
    level_formula="detectron2",
)
MMDETECTION = replace(
    DETECTRON2,
    canonical_scale=56,
    canonical_level=2,
    clamp_both_signs=True,
    min_size=0,
    average_logits=True,
    level_formula="mmdetection",
)
