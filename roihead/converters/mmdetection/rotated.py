"""MMRotate's coders, in version 0.3 and in 1.0."""

import dataclasses

from ...head.box.oriented import MidpointCoder, OrientedCoder
from ...ops.presets import MMDETECTION, Preset
from ..settings import Settings, four
from .layers import type_of


def _weights(coder: Settings, count: int) -> list[float]:
    coder.skip("use_box_type", "ctr_clamp")
    coder.choice(coder.first_of("angle_range", "angle_version"), "oc", ["le90"])
    coder.only("target_means", [0] * count)
    return [1 / std for std in coder.reals("target_stds", [1] * count, count)]


def read_midpoints(coder: Settings) -> MidpointCoder:
    type_of(coder, ["MidpointOffsetCoder"])
    return MidpointCoder(tuple(_weights(coder, 6)))


def read_oriented(coder: Settings) -> tuple[Preset, OrientedCoder]:
    type_of(coder, ["DeltaXYWHAOBBoxCoder", "DeltaXYWHTRBBoxCoder"])
    coder.usual(norm_factor=None, add_ctr_clamp=False)
    for key in ("edge_swap", "proj_xy"):
        coder.choice(key, False, [True])
    *weights, turn = _weights(coder, 5)
    preset = dataclasses.replace(MMDETECTION, coder_weights=four(weights))
    return preset, OrientedCoder(preset, turn)
