"""Reads the section `backbone`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from ...detector.backbones import resnet
from ...detector.backbones.convolutions import Switchable
from ...detector.backbones.hrnet import HRNet
from ...detector.backbones.resnet import DEPTHS, ResNet, Stage
from ...detector.backbones.staged import convnext
from ...detector.backbones.swin import swin
from ..common import MAX_LAYERS
from ..description import ModuleFactory, Rename
from ..settings import Settings
from . import keys
from .layers import is_caffe_style, read_deformable_conv, read_plugin, read_style, read_type

# Each RegNet's depth, initial width (w_0), slope (w_a), width multiplier (w_m) and group width, as in
# Radosavovic et al. (2020).
_REGNETS = {
    "regnetx_400mf": (22, 24, 24.48, 2.54, 16),
    "regnetx_800mf": (16, 56, 35.73, 2.28, 16),
    "regnetx_1.6gf": (18, 80, 34.01, 2.25, 24),
    "regnetx_3.2gf": (25, 88, 26.31, 2.25, 48),
    "regnetx_4.0gf": (23, 96, 38.65, 2.43, 40),
    "regnetx_6.4gf": (17, 184, 60.83, 2.07, 56),
    "regnetx_8.0gf": (23, 80, 49.56, 2.88, 120),
    "regnetx_12gf": (19, 168, 73.36, 2.37, 112),
}
# The depth of the third stage, and the width of the first.
_CONVNEXTS = {"tiny": (9, 96), "small": (27, 96), "base": (27, 128), "large": (27, 192), "xlarge": (27, 256)}
_DEEP_STEM_TYPES = ("ResNetV1d", "Res2Net", "ResNeSt")
_RESNET_TYPES = ("ResNet", "ResNeXt", "RegNet", "TridentResNet", "DetectoRS_ResNet", *_DEEP_STEM_TYPES)
_IMAGE_OUTPUT = -1  # among the outputs of `ResNet`, this index stands for the input image


@dataclass
class Body:
    """A backbone without its necks."""

    make: Callable[[], nn.Module]
    renames: Sequence[Rename]


def read_backbone(backbone: Settings) -> Body:
    other_readers = {"SwinTransformer": _read_swin, "ConvNeXt": _read_convnext, "HRNet": _read_hrnet}
    backbone_type = read_type(backbone, [*_RESNET_TYPES, *other_readers])
    backbone.skip("with_cp", "zero_init_residual")
    if backbone_type in other_readers:
        return other_readers[backbone_type](backbone)
    return _read_resnet(backbone, backbone_type)


def _read_out_indices(backbone: Settings, num_stages: int) -> list[int]:
    outputs = backbone.get_ints("out_indices", range(4), minimum=0)
    if max(outputs) >= num_stages:
        backbone.refuse("out_indices", f"there are only {num_stages} stages")
    return sorted(outputs)


def _read_resnet(backbone: Settings, backbone_type: str) -> Body:
    backbone.require_default("in_channels", 3)
    is_regnet = backbone_type == "RegNet"
    is_always_deep = backbone_type in _DEEP_STEM_TYPES  # these types ignore deep_stem and avg_down, and use both
    # The settings that all stages share. The three zeros are filled in for each stage below.
    template = Stage(
        blocks=0,
        width=0,
        inner=0,
        style=read_style(backbone, has_norm=True),
        stride_first=is_caffe_style(backbone),
        pools_shortcut=backbone.get_bool("avg_down", is_always_deep) or is_always_deep,
    )
    base_width = backbone.get_int("base_channels", 32 if is_regnet else 64)
    if is_regnet:
        stages = _read_regnet_stages(backbone, template)
    else:
        stages = _read_resnet_stages(backbone, backbone_type, template, base_width)
    stages = _with_strides_and_dilations(backbone, backbone_type, stages)

    if stages[0].block is resnet.Bottleneck:
        stages = [_with_extra_layers(backbone, stage, index) for index, stage in enumerate(stages)]
    else:
        backbone.require_defaults(conv_cfg=None, dilations=[1] * len(stages))
        if backbone_type != "ResNet":
            backbone.require_default("style", "pytorch")
    backbone.skip("stage_with_dcn", "stage_with_sac", "rfp_inplanes")

    outputs = _read_out_indices(backbone, len(stages))
    if backbone.get_bool("output_img", False):
        outputs.insert(0, _IMAGE_OUTPUT)
    if is_regnet:
        stem = "small"
    elif backbone.get_bool("deep_stem", is_always_deep) or is_always_deep:
        stem = "deep"
    else:
        stem = "plain"
    make = functools.partial(
        ResNet,
        stages,
        outputs,
        stem_width=backbone.get_int("stem_channels", 32 if is_regnet else base_width),
        stem=stem,
        # MMDetection's 0 freezes the stem alone, which is our 1.
        frozen=backbone.get_int("frozen_stages", -1, minimum=-1, maximum=4) + 1,
        freeze_statistics=backbone.get_bool("norm_eval", True),
    )
    return Body(make, keys.RESNET)


def _read_resnet_stages(backbone: Settings, backbone_type: str, template: Stage, base_width: int) -> list[Stage]:
    allows_basic_blocks = backbone_type in ("ResNet", "ResNetV1d")
    depth = backbone.get_choice("depth", None, [depth for depth in DEPTHS if depth >= 50 or allows_basic_blocks])
    has_bottlenecks = depth >= 50
    block: Callable[..., nn.Module] = resnet.Bottleneck if has_bottlenecks else resnet.basic_block
    width = 4 * base_width if has_bottlenecks else base_width  # a bottleneck expands its width four times
    inner_width = base_width
    groups = 1
    if backbone_type in ("ResNeXt", "ResNeSt"):
        groups = backbone.get_int("groups", 1)
        group_width = backbone.get_int("base_width", 4)
        if groups > 1:
            inner_width = groups * group_width
    if backbone_type == "Res2Net":
        block = functools.partial(resnet.res2net_block, scales=backbone.get_int("scales", 4, minimum=2, maximum=64))
        inner_width = backbone.get_int("base_width", 26)
    if backbone_type == "ResNeSt":
        backbone.require_defaults(reduction_factor=4, avg_down_stride=True)
        block = functools.partial(resnet.resnest_block, radix=backbone.get_int("radix", 2, maximum=64))

    template = dataclasses.replace(template, groups=groups, block=block)
    num_stages = backbone.get_int("num_stages", 4, maximum=4)
    return [
        dataclasses.replace(template, blocks=num_blocks, width=width * 2**index, inner=inner_width * 2**index)
        for index, num_blocks in enumerate(DEPTHS[depth][:num_stages])
    ]


def _read_regnet_stages(backbone: Settings, template: Stage) -> list[Stage]:
    arch = backbone["arch"]
    if not isinstance(arch.peek(), dict):
        return resnet.regnet_stages(template, *_REGNETS[backbone.get_choice("arch", None, _REGNETS)])
    arch.require_default("bot_mul", 1)
    return resnet.regnet_stages(
        template,
        arch.get_int("depth", maximum=1024),
        arch.get_int("w0"),
        arch.get_float("wa"),
        arch.get_float("wm"),
        arch.get_int("group_w"),
    )


def _with_strides_and_dilations(backbone: Settings, backbone_type: str, stages: list[Stage]) -> list[Stage]:
    num_stages = len(stages)
    default_strides = [2, 2, 2, 2] if backbone_type == "RegNet" else [1, 2, 2, 2]
    strides = backbone.get_ints("strides", default_strides[:num_stages], length=num_stages)
    dilations = backbone.get_ints("dilations", [1] * num_stages, length=num_stages)
    if backbone_type == "TridentResNet":
        # TridentNet trains several branches that differ in dilation, and detects with one branch. roihead builds only
        # that branch.
        num_branches = backbone.get_int("num_branch")
        branch_dilations = backbone.get_ints("trident_dilations", length=num_branches)
        dilations[-1] = branch_dilations[backbone.get_int("test_branch_idx", minimum=0, maximum=num_branches - 1)]
        backbone.warn_in_training("num_branch")
    return [
        dataclasses.replace(stage, stride=stride, dilation=dilation)
        for stage, stride, dilation in zip(stages, strides, dilations, strict=True)
    ]


def _with_extra_layers(backbone: Settings, stage: Stage, index: int) -> Stage:
    """Returns the stage with any deformable or switchable convolution, and with any plugins."""
    middle_conv = None
    if "dcn" in backbone:
        deformable_conv = read_deformable_conv(backbone["dcn"])
        if backbone.get_bool(f"stage_with_dcn.{index}", False):
            middle_conv = deformable_conv
    if "sac" in backbone:
        read_type(backbone["sac"], ["SAC"])
        is_deformable = backbone.get_bool("sac.use_deform", False)
        if backbone.get_bool(f"stage_with_sac.{index}", False):
            middle_conv = functools.partial(Switchable, deformable=is_deformable)

    plugins: dict[str, dict[str, ModuleFactory]] = {"after_conv2": {}, "after_conv3": {}}
    if backbone["plugins"].peek():
        for plugin in backbone.sections("plugins"):
            name, make_plugin = read_plugin(plugin["cfg"])
            position = plugin.get_choice("position", None, plugins)
            if plugin.get_bool(f"stages.{index}", True):
                plugins[position][name] = make_plugin
            plugin.skip("stages")
    return dataclasses.replace(stage, middle=middle_conv, inside=plugins["after_conv2"], after=plugins["after_conv3"])


def _read_hrnet(backbone: Settings) -> Body:
    backbone.require_defaults(in_channels=3, multiscale_output=True)
    read_type(backbone["norm_cfg"], ["BN", "SyncBN", "MMSyncBN"], "BN")
    backbone.require_default("norm_cfg.requires_grad", True)
    stages: dict[str, Any] = {}  # in the form of timm's HRNet
    previous_widths: list[int] = []
    for num_branches in range(1, 5):  # stage N has N branches
        stage = backbone[f"extra.stage{num_branches}"]
        block = "BOTTLENECK" if num_branches == 1 else "BASIC"
        stage.require_defaults(block=block, num_branches=num_branches)
        widths = stage.get_ints("num_channels", length=num_branches)
        if num_branches > 2 and widths[:-1] != previous_widths:
            stage.refuse("num_channels", "each branch must keep the width that it had in the previous stage")
        previous_widths = widths
        stages[f"stage{num_branches}"] = {
            "num_blocks": stage.get_ints("num_blocks", length=num_branches),
            "num_channels": widths,
            "num_modules": stage.get_int("num_modules", maximum=MAX_LAYERS),
            "num_branches": num_branches,
            "block_type": block,
            "fuse_method": "SUM",
        }
    return Body(functools.partial(HRNet, stages, backbone.get_bool("norm_eval", True)), renames=[])


def _read_swin(backbone: Settings) -> Body:
    backbone.require_defaults(
        in_channels=3, patch_size=4, strides=(4, 2, 2, 2), patch_norm=True, use_abs_pos_embed=False, qk_scale=None
    )
    read_type(backbone["act_cfg"], ["GELU"], "GELU")
    read_type(backbone["norm_cfg"], ["LN"], "LN")
    backbone.skip("pretrain_img_size", "convert_weights")
    backbone.warn_in_training("drop_rate", "attn_drop_rate", supported_value=0)
    depths = backbone.get_ints("depths", (2, 2, 6, 2))
    make = functools.partial(
        swin,
        backbone.get_int("embed_dims", 96),
        depths,
        backbone.get_ints("num_heads", (3, 6, 12, 24), length=len(depths)),
        backbone.get_int("window_size", 7, maximum=256),
        _read_out_indices(backbone, len(depths)),
        merges_by_channel=True,
        drop_path=backbone.get_float("drop_path_rate", 0.1, maximum=1),
        # MMDetection's 0 freezes the patch embedding alone, which is our 1.
        frozen=backbone.get_int("frozen_stages", -1, minimum=-1) + 1,
        mlp_ratio=backbone.get_float("mlp_ratio", 4),
        qkv_bias=backbone.get_bool("qkv_bias", True),
        eps=1e-5,
    )
    return Body(make, keys.SWIN)


def _read_convnext(backbone: Settings) -> Body:
    backbone.require_defaults(in_channels=3, stem_patch_size=4, linear_pw_conv=True, use_grn=False)
    backbone.get_choice("gap_before_final_norm", True, [False])
    if isinstance(backbone["arch"].peek(), dict):
        depths = backbone.get_ints("arch.depths")
        widths = backbone.get_ints("arch.channels", length=len(depths))
    else:
        third_depth, first_width = _CONVNEXTS[backbone.get_choice("arch", "tiny", _CONVNEXTS)]
        depths = [3, 3, third_depth, 3]
        widths = [first_width * 2**index for index in range(4)]
    make = functools.partial(
        convnext,
        depths,
        widths,
        _read_out_indices(backbone, len(depths)),
        backbone.get_float("layer_scale_init_value", 1e-6),
        backbone.get_float("drop_path_rate", 0, maximum=1),
        backbone.get_int("frozen_stages", 0, minimum=0),
    )
    return Body(make, keys.CONVNEXT)
