"""Reads the section `neck`, or one item of it if it is a list."""

import functools
from typing import Any

from ...detector.necks.balanced import Balanced
from ...detector.necks.grid import PyramidGrid
from ...detector.necks.pyramids import FPN, HRFPN
from ...detector.necks.recursive import Recursive
from ...head.layers import Style
from ..common import MAX_LAYERS
from ..description import NeckFactory
from ..settings import Settings
from .backbones import read_backbone
from .layers import MAX_LEVELS, read_norm, read_style, read_type

# The only form of each of FPG's connections that roihead supports.
_FPG_CONNECTIONS: dict[str, dict[str, Any]] = {
    "same_up_trans": {"type": "conv", "kernel_size": 3, "stride": 2, "padding": 1},
    "across_lateral_trans": {"type": "conv", "kernel_size": 1},
    "across_skip_trans": {"type": "conv", "kernel_size": 1},
    "across_down_trans": {"type": "interpolation_conv", "kernel_size": 3, "mode": "nearest"},
    "output_trans": {"type": "last_conv", "kernel_size": 3},
}


def read_neck(neck: Settings) -> NeckFactory:
    readers = {
        "FPN": _read_fpn,
        "PAFPN": _read_pafpn,
        "HRFPN": _read_hrfpn,
        "BFP": _read_balanced_pyramid,
        "FPG": _read_pyramid_grid,
        "RFP": _read_recursive_pyramid,
    }
    neck_type = read_type(neck, readers)
    neck.skip("in_channels")
    return readers[neck_type](neck)


def _read_fpn(neck: Settings, has_bottom_up_path: bool = False) -> NeckFactory:
    num_inputs = len(neck.get_ints("in_channels"))
    neck.skip("relu_before_extra_convs")
    neck.get_choice("end_level", -1, [-1, num_inputs - 1])
    neck.require_defaults(add_extra_convs=False, no_norm_on_lateral=False)
    neck.require_default("upsample_cfg.mode", "nearest")
    start_level = neck.get_int("start_level", 0, minimum=0, maximum=num_inputs - 1)
    return functools.partial(
        FPN,
        levels=neck.get_int("num_outs", minimum=num_inputs - start_level, maximum=MAX_LEVELS),
        width=neck.get_int("out_channels"),
        style=read_style(neck),
        first=start_level,
        has_bottom_up=has_bottom_up_path,
    )


def _read_pafpn(neck: Settings) -> NeckFactory:
    return _read_fpn(neck, has_bottom_up_path=True)


def _read_hrfpn(neck: Settings) -> NeckFactory:
    neck.require_defaults(pooling_type="AVG", stride=1)
    neck.skip("with_cp", "norm_cfg")  # HRFPN takes a norm but does not use it
    return functools.partial(
        HRFPN, width=neck.get_int("out_channels"), levels=neck.get_int("num_outs", 5, maximum=MAX_LEVELS)
    )


def _read_balanced_pyramid(neck: Settings) -> NeckFactory:
    return functools.partial(
        Balanced,
        level=neck.get_int("refine_level", 2, minimum=0, maximum=neck.get_int("num_levels") - 1),
        refine=neck.get_choice("refine_type", None, [None, "conv", "non_local"]),
        style=read_style(neck),
    )


def _read_pyramid_grid(neck: Settings) -> NeckFactory:
    num_pyramids = neck.get_int("stack_times", maximum=MAX_LAYERS)
    width = neck.get_int("out_channels")
    # "bu" stands for a bottom-up path.
    neck.require_defaults(paths=["bu"] * num_pyramids, start_level=0, end_level=-1, add_extra_convs=False)
    neck.skip("norm_cfg")  # FPG takes a norm but uses only the norms of its connections

    norm = neck["same_up_trans.norm_cfg"]
    for name, form in _FPG_CONNECTIONS.items():
        required = form | {"order": ["act", "conv", "norm"], "inplace": False}
        if name != "output_trans":
            required["norm_cfg"] = norm.peek()
        for key, value in required.items():
            neck[name].get_choice(key, None, [value])

    num_levels = neck.get_int("num_outs", maximum=MAX_LEVELS)
    return functools.partial(
        PyramidGrid,
        width=width,
        inner=neck.get_int("inter_channels", width),
        pyramids=num_pyramids,
        skipped=[neck.get_ints(f"skip_inds.{level}", [], minimum=0) for level in range(num_levels)],
        style=Style(read_norm(norm) if norm.is_present else None),
    )


def _read_recursive_pyramid(neck: Settings) -> NeckFactory:
    neck.get_choice("rfp_steps", None, [2])
    neck.require_default("start_level", 0)
    second_backbone = neck["rfp_backbone"]
    read_type(second_backbone, ["DetectoRS_ResNet"])
    second_backbone.require_defaults(num_stages=4, out_indices=range(4), output_img=False)
    dilations = neck.get_ints("aspp_dilations", (1, 3, 6, 1), length=4)
    if dilations[-1] != 1:  # the last branch sees only the mean of the whole map
        neck.refuse("aspp_dilations", "the last dilation must be 1")
    return functools.partial(
        Recursive,
        second=read_backbone(second_backbone).make,
        branch_width=neck.get_int("aspp_out_channels"),
        dilations=dilations[:-1],
        pyramid=_read_fpn(neck),
    )
