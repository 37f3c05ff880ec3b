"""The section `backbone`. Each type gives its part, and the renames of its keys."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from ...detector.backbones import resnet
from ...detector.backbones.convolutions import Deformable, Switchable
from ...detector.backbones.hrnet import HRNet
from ...detector.backbones.resnet import DEPTHS, ResNet, Stage
from ...detector.backbones.staged import convnext
from ...detector.backbones.swin import swin
from ..description import Rename
from ..settings import Settings
from .layers import plugin, style_of, type_of

Backbone = tuple[Callable[[], nn.Module], Sequence[Rename]]

# The depth, w_0, w_a, w_m and group width of Radosavovic et al. (2020).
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
# The third stage's depth, and the first's width.
_CONVNEXTS = {"tiny": (9, 96), "small": (27, 96), "base": (27, 128), "large": (27, 192), "xlarge": (27, 256)}
_DEEP_STEMS = ("ResNetV1d", "Res2Net", "ResNeSt")
_RESNETS = ("ResNet", "ResNeXt", "RegNet", "TridentResNet", "DetectoRS_ResNet", *_DEEP_STEMS)


def read_backbone(net: Settings) -> Backbone:
    others = {"SwinTransformer": _swin, "ConvNeXt": _convnext, "HRNet": _hrnet}
    kind = type_of(net, [*_RESNETS, *others])
    net.skip("with_cp", "zero_init_residual")
    return others[kind](net) if kind in others else _resnet(net, kind)


def _outputs(net: Settings, stages: int) -> list[int]:
    outputs = net.wholes("out_indices", range(4), least=0)
    if max(outputs) >= stages:
        net.refuse("out_indices", f"there are only {stages} stages")
    return sorted(outputs)


def _resnet(net: Settings, kind: str) -> Backbone:
    net.only("in_channels", 3)
    is_deep = kind in _DEEP_STEMS
    like = Stage(0, 0, 0, style_of(net, has_norm=True), pools_shortcut=net.flag("avg_down", is_deep) or is_deep)
    like = dataclasses.replace(like, stride_first=net.choice("style", "pytorch", ["pytorch", "caffe"]) == "caffe")
    base = net.whole("base_channels", 32 if kind == "RegNet" else 64)
    stages = _regnet_stages(net, like) if kind == "RegNet" else _stages(net, kind, like, base)
    count = len(stages)
    strides = net.wholes("strides", [1 + (kind == "RegNet"), 2, 2, 2][:count], count)
    dilations = net.wholes("dilations", [1] * count, count)
    if kind == "TridentResNet":  # which tests with one branch
        branches = net.wholes("trident_dilations", count=net.whole("num_branch"))
        dilations[-1] = branches[net.whole("test_branch_idx", least=0, most=len(branches) - 1)]
        net.not_followed("num_branch")
    stages = [dataclasses.replace(stages[i], stride=strides[i], dilation=dilations[i]) for i in range(count)]
    if stages[0].block is resnet.Bottleneck:
        stages = [dataclasses.replace(stage, **_extras(net, index)) for index, stage in enumerate(stages)]
    else:
        net.usual(conv_cfg=None, dilations=[1] * count, **({} if kind == "ResNet" else {"style": "pytorch"}))
    net.skip("stage_with_dcn", "stage_with_sac", "rfp_inplanes")
    make = functools.partial(
        ResNet,
        stages,
        [-1] * net.flag("output_img", False) + _outputs(net, count),
        net.whole("stem_channels", 32 if kind == "RegNet" else base),
        "small" if kind == "RegNet" else "deep" if net.flag("deep_stem", is_deep) or is_deep else "plain",
        net.whole("frozen_stages", -1, -1, 4) + 1,
        net.flag("norm_eval", True),
    )
    return make, [(r"\.(inside|after)\.", ".")]


def _stages(net: Settings, kind: str, like: Stage, base: int) -> list[Stage]:
    depth = net.choice("depth", None, [depth for depth in DEPTHS if depth >= 50 or kind in ("ResNet", "ResNetV1d")])
    groups, inner = 1, base
    if kind in ("ResNeXt", "ResNeSt"):
        groups, each = net.whole("groups", 1), net.whole("base_width", 4)
        inner = groups * each if groups > 1 else base
    block: Any = resnet.Bottleneck if depth >= 50 else resnet.basic_block
    if kind == "Res2Net":
        block = functools.partial(resnet.res2net_block, scales=net.whole("scales", 4, 2, 64))
        inner = net.whole("base_width", 26)
    elif kind == "ResNeSt":
        net.usual(reduction_factor=4, avg_down_stride=True)
        block = functools.partial(resnet.resnest_block, radix=net.whole("radix", 2, most=64))
    width = base * (4 if depth >= 50 else 1)
    return [
        dataclasses.replace(like, blocks=blocks, width=width << index, inner=inner << index, groups=groups, block=block)
        for index, blocks in enumerate(DEPTHS[depth][: net.whole("num_stages", 4, most=4)])
    ]


def _regnet_stages(net: Settings, like: Stage) -> list[Stage]:
    if not isinstance((arch := net["arch"]).peek(), dict):
        return resnet.regnet_stages(like, *_REGNETS[net.choice("arch", None, _REGNETS)])
    arch.only("bot_mul", 1)
    plan = arch.whole("depth", most=1024), arch.whole("w0"), arch.real("wa"), arch.real("wm"), arch.whole("group_w")
    return resnet.regnet_stages(like, *plan)


def _is_on(section: Settings, key: str, stage: int, default: bool) -> bool:
    return section.flag(f"{key}.{stage}", default)


def _extras(net: Settings, stage: int) -> dict[str, Any]:
    """What a stage's bottlenecks have beside the usual layers."""
    extras: dict[str, Any] = {"inside": {}, "after": {}}
    middle = deformable(net["dcn"]) if "dcn" in net else None
    if middle is not None and _is_on(net, "stage_with_dcn", stage, False):
        extras["middle"] = middle
    if "sac" in net:
        type_of(net["sac"], ["SAC"])
        is_deformable = net.flag("sac.use_deform", False)
        if _is_on(net, "stage_with_sac", stage, False):
            extras["middle"] = functools.partial(Switchable, deformable=is_deformable)
    for each in net.sections("plugins") if net["plugins"].peek() else ():
        name, make = plugin(each["cfg"])
        place = each.choice("position", None, ["after_conv2", "after_conv3"])
        if _is_on(each, "stages", stage, True):
            extras["inside" if place == "after_conv2" else "after"][name] = make
        each.skip("stages")
    return extras


def deformable(dcn: Settings) -> Callable[..., nn.Module]:
    modulated = type_of(dcn, ["DCN", "DCNv2"]) == "DCNv2"
    dcn.only("fallback_on_stride", False)
    dcn.skip("im2col_step")
    groups = dcn.whole(dcn.first_of("deform_groups", "deformable_groups"), 1)
    return functools.partial(Deformable, offset_groups=groups, modulated=modulated)


def _hrnet(net: Settings) -> Backbone:
    net.usual(in_channels=3, multiscale_output=True)
    type_of(net["norm_cfg"], ["BN", "SyncBN", "MMSyncBN"], "BN")
    net.only("norm_cfg.requires_grad", True)
    stages = {}
    for count in range(1, 5):
        own, block = net[f"extra.stage{count}"], "BASIC" if count > 1 else "BOTTLENECK"
        own.usual(block=block, num_branches=count)
        stages[f"stage{count}"] = {key: own.wholes(key, count=count) for key in ("num_blocks", "num_channels")} | {
            "num_modules": own.whole("num_modules", most=64),
            "num_branches": count,
            "block_type": block,
            "fuse_method": "SUM",
        }
        before = stages.get(f"stage{count - 1}", {}).get("num_channels")
        if count > 2 and own.wholes("num_channels")[:-1] != before:
            own.refuse("num_channels", "each branch must keep the width that it had")
    return functools.partial(HRNet, stages, net.flag("norm_eval", True)), []


def _swin(net: Settings) -> Backbone:
    net.usual(
        in_channels=3, patch_size=4, strides=(4, 2, 2, 2), patch_norm=True, use_abs_pos_embed=False, qk_scale=None
    )
    type_of(net["act_cfg"], ["GELU"], "GELU")
    type_of(net["norm_cfg"], ["LN"], "LN")
    net.skip("pretrain_img_size", "convert_weights")
    net.not_followed("drop_rate", "attn_drop_rate", usual=0)
    depths = net.wholes("depths", (2, 2, 6, 2))
    make = functools.partial(
        swin,
        net.whole("embed_dims", 96),
        depths,
        net.wholes("num_heads", (3, 6, 12, 24), len(depths)),
        net.whole("window_size", 7, most=256),
        _outputs(net, len(depths)),
        merges_by_channel=True,
        drop_path=net.real("drop_path_rate", 0.1, most=1),
        frozen=net.whole("frozen_stages", -1, -1) + 1,
        mlp_ratio=net.real("mlp_ratio", 4),
        qkv_bias=net.flag("qkv_bias", True),
        eps=1e-5,
    )
    return make, [
        (r"body\.stages\.(\d+)\.", r"body.stages.\1.blocks."),
        (r"body\.shrinks\.0", "body.patch_embed"),
        (r"body\.shrinks\.(\d+)", lambda match: f"body.stages.{int(match[1]) - 1}.downsample"),
        (r"body\.norms\.(\d+)\.0", r"body.norm\1"),
        (r"\.(qkv|proj)\.", r".attn.w_msa.\1."),
        (r"\.positions\.", ".attn.w_msa."),
        (r"\.mlp\.0", ".ffn.layers.0.0"),
        (r"\.mlp\.3", ".ffn.layers.1"),
    ]


def _convnext(net: Settings) -> Backbone:
    net.usual(in_channels=3, stem_patch_size=4, linear_pw_conv=True, use_grn=False)
    net.choice("gap_before_final_norm", True, [False])
    if isinstance(net["arch"].peek(), dict):
        depths = net.wholes("arch.depths")
        widths = net.wholes("arch.channels", count=len(depths))
    else:
        depth, width = _CONVNEXTS[net.choice("arch", "tiny", _CONVNEXTS)]
        depths, widths = [3, 3, depth, 3], [width << stage for stage in range(4)]
    options = net.real("layer_scale_init_value", 1e-6), net.real("drop_path_rate", 0, most=1)
    make = functools.partial(
        convnext, depths, widths, _outputs(net, len(depths)), *options, net.whole("frozen_stages", 0, 0)
    )
    return make, [
        (r"body\.shrinks", "body.downsample_layers"),
        (r"body\.norms\.", "body.norm"),
        (r"\.conv_dw", ".depthwise_conv"),
        (r"\.mlp\.fc", ".pointwise_conv"),
    ]
