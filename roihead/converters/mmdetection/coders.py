"""Reads the section `bbox_coder`: MMDetection's, and MMRotate's in versions 0.3 and 1.0."""

import dataclasses
import math
from collections.abc import Sequence

from ...head.box.oriented import MidpointCoder, OrientedCoder
from ...ops.presets import MMDETECTION, Preset
from ..common import as_four_floats
from ..settings import Settings
from .layers import read_type


def coder_preset(means: Sequence[float], stds: Sequence[float]) -> Preset:
    """Returns MMDetection's conventions with the means and standard deviations of a `DeltaXYWHBBoxCoder`."""
    # MMDetection divides each delta by a std, where roihead multiplies by a weight.
    weights = as_four_floats([1 / std for std in stds])
    return dataclasses.replace(MMDETECTION, coder_weights=weights, coder_means=as_four_floats(means))


def read_coder(coder: Settings, stds_if_absent: list[float]) -> Preset:
    """Reads a coder of upright boxes. `stds_if_absent` applies if the RPN or box head has no `bbox_coder` at all."""
    read_type(coder, ["DeltaXYWHBBoxCoder"], "DeltaXYWHBBoxCoder")
    coder.require_defaults(clip_border=True, add_ctr_clamp=False)
    coder.skip("ctr_clamp", "use_box_type")
    stds = coder.get_floats("target_stds", [1, 1, 1, 1] if coder.is_present else stds_if_absent, length=4)
    means = coder.get_floats("target_means", [0, 0, 0, 0], length=4, minimum=-math.inf)
    return coder_preset(means, stds)


def read_midpoint_coder(coder: Settings) -> MidpointCoder:
    """Reads the coder of an oriented RPN."""
    read_type(coder, ["MidpointOffsetCoder"])
    return MidpointCoder(tuple(_read_rotated_weights(coder, num_deltas=6)))


def read_rotated_coder(coder: Settings) -> tuple[Preset, OrientedCoder]:
    """Reads the coder of an oriented box head."""
    read_type(coder, ["DeltaXYWHAOBBoxCoder", "DeltaXYWHTRBBoxCoder"])
    coder.require_defaults(norm_factor=None, add_ctr_clamp=False)
    coder.get_choice("edge_swap", False, [True])
    coder.get_choice("proj_xy", False, [True])
    *box_weights, angle_weight = _read_rotated_weights(coder, num_deltas=5)
    preset = dataclasses.replace(MMDETECTION, coder_weights=as_four_floats(box_weights))
    return preset, OrientedCoder(preset, angle_weight)


def _read_rotated_weights(coder: Settings, num_deltas: int) -> list[float]:
    coder.skip("use_box_type", "ctr_clamp")
    # MMRotate's default angle convention is "oc". roihead has only "le90", with angles in -90..90 degrees.
    coder.get_choice(coder.first_present("angle_range", "angle_version"), "oc", ["le90"])
    coder.require_default("target_means", [0] * num_deltas)
    return [1 / std for std in coder.get_floats("target_stds", [1] * num_deltas, length=num_deltas)]
