"""The section `neck`, which may be a list."""

import functools
from collections.abc import Callable
from typing import Any

from ...detector.necks.balanced import Balanced
from ...detector.necks.grid import PyramidGrid
from ...detector.necks.pyramids import FPN, HRFPN
from ...detector.necks.recursive import Recursive
from ...head.layers import Style
from ..settings import Settings
from .backbones import read_backbone
from .layers import norm_of, style_of, type_of

Neck = Callable[[list[int]], Any]


def read_neck(neck: Settings) -> Neck:
    kinds = {"FPN": _fpn, "PAFPN": _fpn, "HRFPN": _hrfpn, "BFP": _balanced, "FPG": _grid, "RFP": _recursive}
    kind = type_of(neck, kinds)
    neck.skip("in_channels")
    return functools.partial(_fpn(neck), climbs=True) if kind == "PAFPN" else kinds[kind](neck)


def _fpn(neck: Settings) -> Any:
    maps = len(neck.wholes("in_channels"))
    neck.skip("relu_before_extra_convs")
    neck.choice("end_level", -1, [-1, maps - 1])
    neck.usual(add_extra_convs=False, no_norm_on_lateral=False)
    neck.only("upsample_cfg.mode", "nearest")
    first = neck.whole("start_level", 0, 0, maps - 1)
    levels = neck.whole("num_outs", least=maps - first, most=16)
    return functools.partial(FPN, width=neck.whole("out_channels"), levels=levels, style=style_of(neck), first=first)


def _hrfpn(neck: Settings) -> Neck:
    neck.usual(pooling_type="AVG", stride=1)
    neck.skip("with_cp", "norm_cfg")  # which it does not use
    return functools.partial(HRFPN, width=neck.whole("out_channels"), levels=neck.whole("num_outs", 5, most=16))


def _balanced(neck: Settings) -> Neck:
    level = neck.whole("refine_level", 2, 0, neck.whole("num_levels") - 1)
    refine = neck.choice("refine_type", None, [None, "conv", "non_local"])
    return functools.partial(Balanced, level=level, refine=refine, style=style_of(neck))


def _grid(neck: Settings) -> Neck:
    pyramids, width = neck.whole("stack_times", most=64), neck.whole("out_channels")
    neck.usual(paths=["bu"] * pyramids, start_level=0, end_level=-1, add_extra_convs=False)
    neck.skip("norm_cfg")  # which it does not use
    links: dict[str, dict[str, Any]] = {
        "same_up": {"type": "conv", "kernel_size": 3, "stride": 2, "padding": 1},
        "across_lateral": {"type": "conv", "kernel_size": 1},
        "across_skip": {"type": "conv", "kernel_size": 1},
        "across_down": {"type": "interpolation_conv", "kernel_size": 3, "mode": "nearest"},
        "output": {"type": "last_conv", "kernel_size": 3},
    }
    norm = neck["same_up_trans.norm_cfg"]
    for name, usual in links.items():
        usual |= {"order": ["act", "conv", "norm"], "inplace": False}
        for key, value in (usual | ({} if name == "output" else {"norm_cfg": norm.peek()})).items():
            neck.choice(f"{name}_trans.{key}", None, [value])
    skipped = [neck.wholes(f"skip_inds.{level}", [], least=0) for level in range(neck.whole("num_outs", most=16))]
    sizes: dict[str, Any] = {"width": width, "inner": neck.whole("inter_channels", width), "pyramids": pyramids}
    return functools.partial(
        PyramidGrid, **sizes, skipped=skipped, style=Style(norm_of(norm) if norm.is_given else None)
    )


def _recursive(neck: Settings) -> Neck:
    neck.choice("rfp_steps", None, [2])
    neck.only("start_level", 0)
    type_of(second := neck["rfp_backbone"], ["DetectoRS_ResNet"])
    second.usual(num_stages=4, out_indices=range(4), output_img=False)
    *widening, last = neck.wholes("aspp_dilations", (1, 3, 6, 1), 4)
    if last != 1:
        neck.refuse("aspp_dilations", "the last must be 1")
    options: dict[str, Any] = {
        "second": read_backbone(second)[0],
        "branch_width": neck.whole("aspp_out_channels"),
        "widening": widening,
    }
    return functools.partial(Recursive, pyramid=_fpn(neck), **options)
