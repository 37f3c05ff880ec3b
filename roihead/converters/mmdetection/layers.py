"""Reads the keys that any part may have: its type, its norm, its kind of convolution and its plugins."""

import functools
from collections.abc import Callable, Collection

from torch import nn

from ...detector.backbones.attention import GlobalContext, SpatialAttention
from ...detector.backbones.convolutions import Deformable, Standardised
from ...head.layers import Norm, Style
from ..description import ModuleFactory
from ..settings import Settings

DEFAULT_NUM_CLASSES = 80
MAX_LEVELS = 16  # a pyramid's levels are limited, so that a typing error cannot ask for a huge model

_PACKAGE_PREFIXES = ("mmdet.", "mmcv.", "mmengine.", "mmpretrain.", "mmcls.", "mmrotate.", "torch.")
# "0001" to "1111". Each digit switches on one of the four terms of generalised attention.
_ATTENTION_TYPES = [f"{number:04b}" for number in range(1, 16)]


def read_type(section: Settings, options: Collection[str], default: str | None = None) -> str:
    """Returns the section's `type` without any package in front. It must be one of `options`."""
    name = str(section.get("type", default))
    if name.startswith(_PACKAGE_PREFIXES):
        name = name.rpartition(".")[2]
    section.skip("init_cfg", "pretrained")  # these keys only give initial weights
    if name not in options:
        # This refuses the type. If errors are being collected, reading goes on with the default type.
        name = section.get_choice("type", default, options)
        section.skip("")  # its other keys belong to the refused type
    return name


def require_num_classes(section: Settings, num_classes: int) -> None:
    """Checks that a part has as many classes as the box head."""
    section.get_choice("num_classes", DEFAULT_NUM_CLASSES, [num_classes])


def read_norm(section: Settings) -> Norm:
    norm_type = read_type(section, ["BN", "BN2d", "BatchNorm2d", "SyncBN", "MMSyncBN", "GN", "GroupNorm"], "BN")
    eps = section.get_float("eps", 1e-5)
    requires_grad = section.get_bool("requires_grad", True)
    if norm_type in ("GN", "GroupNorm"):
        groups = section.get_int("num_groups")
        return lambda width, **_: nn.GroupNorm(groups, width, eps).requires_grad_(requires_grad)
    momentum = section.get_float("momentum", 0.1)
    return lambda width, **_: nn.BatchNorm2d(width, eps, momentum).requires_grad_(requires_grad)


def read_style(part: Settings, has_norm: bool = False) -> Style:
    """Reads a part's `norm_cfg` and `conv_cfg`. With `has_norm`, an absent `norm_cfg` means BatchNorm."""
    conv_type = read_type(part["conv_cfg"], ["Conv", "Conv2d", "ConvWS", "ConvAWS"], "Conv")
    conv: Callable[..., nn.Module] = nn.Conv2d
    if conv_type in ("ConvWS", "ConvAWS"):
        conv = functools.partial(Standardised, adaptive=conv_type == "ConvAWS")
    norm = read_norm(part["norm_cfg"]) if has_norm or "norm_cfg" in part else None
    return Style(norm, conv)


def is_caffe_style(resnet: Settings) -> bool:
    """Returns whether a ResNet's bottlenecks stride in their first convolution."""
    return resnet.get_choice("style", "pytorch", ["pytorch", "caffe"]) == "caffe"


def read_deformable_conv(dcn: Settings) -> Callable[..., nn.Module]:
    is_modulated = read_type(dcn, ["DCN", "DCNv2"]) == "DCNv2"
    dcn.require_default("fallback_on_stride", False)
    dcn.skip("im2col_step")
    groups = dcn.get_int(dcn.first_present("deform_groups", "deformable_groups"), 1)
    return functools.partial(Deformable, offset_groups=groups, modulated=is_modulated)


def read_plugin(section: Settings) -> tuple[str, ModuleFactory]:
    """Returns the plugin's name among the layers of a block, and its factory."""
    section.skip("in_channels")
    plugin_type = read_type(section, ["ContextBlock", "GeneralizedAttention"])
    postfix = section.get("postfix", "")
    if plugin_type == "ContextBlock":
        section.require_defaults(pooling_type="att", fusion_types=["channel_add"])
        return f"context_block{postfix}", functools.partial(GlobalContext, ratio=section.get_float("ratio", maximum=64))

    section.require_defaults(spatial_range=-1, position_embedding_dim=-1, position_magnitude=1, q_stride=1)
    attention = functools.partial(
        SpatialAttention,
        heads=section.get_int("num_heads", 9),
        stride=section.get_int("kv_stride", 2),
        terms=section.get_choice("attention_type", "1111", _ATTENTION_TYPES),
    )
    return f"gen_attention_block{postfix}", attention
