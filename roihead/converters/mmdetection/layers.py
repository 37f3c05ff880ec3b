"""The sections that any part may have: a type, a norm and a convolution."""

import functools
from collections.abc import Collection

from torch import nn

from ...detector.backbones.attention import GlobalContext, SpatialAttention
from ...detector.backbones.convolutions import Standardised
from ...head.layers import Norm, Style
from ..description import Part
from ..settings import Settings

_SCOPES = ("mmdet.", "mmcv.", "mmengine.", "mmpretrain.", "mmcls.", "mmrotate.", "torch.")
INITIAL_WEIGHTS = ("init_cfg", "pretrained")


def type_of(section: Settings, options: Collection[str], default: str | None = None) -> str:
    """A section's `type`, which may have its package's name in front."""
    name = str(section.raw("type", default))
    name = name.rpartition(".")[2] if name.startswith(_SCOPES) else name
    section.skip(*INITIAL_WEIGHTS)
    if name not in options:
        name = section.choice("type", default, options)
        section.skip("")  # whose other keys are those of the refused type
    return name


def norm_of(section: Settings) -> Norm:
    kind = type_of(section, ["BN", "BN2d", "BatchNorm2d", "SyncBN", "MMSyncBN", "GN", "GroupNorm"], "BN")
    eps, trains = section.real("eps", 1e-5), section.flag("requires_grad", True)
    if kind.startswith("G"):
        groups = section.whole("num_groups")
        return lambda width, **_: nn.GroupNorm(groups, width, eps).requires_grad_(trains)
    momentum = section.real("momentum", 0.1)
    return lambda width, **_: nn.BatchNorm2d(width, eps, momentum).requires_grad_(trains)


def style_of(part: Settings, has_norm: bool = False) -> Style:
    """From its `norm_cfg` and `conv_cfg`. With `has_norm`, an absent one is BatchNorm."""
    kind = type_of(part["conv_cfg"], ["Conv", "Conv2d", "ConvWS", "ConvAWS"], "Conv")
    conv = functools.partial(Standardised, adaptive=kind == "ConvAWS") if kind.endswith("WS") else nn.Conv2d
    return Style(norm_of(part["norm_cfg"]) if has_norm or "norm_cfg" in part else None, conv)


def plugin(section: Settings) -> tuple[str, Part]:
    """Its name among a block's layers, and itself."""
    section.skip("in_channels")
    kind, postfix = type_of(section, ["ContextBlock", "GeneralizedAttention"]), section.raw("postfix", "")
    if kind == "ContextBlock":
        section.usual(pooling_type="att", fusion_types=["channel_add"])
        return f"context_block{postfix}", functools.partial(GlobalContext, ratio=section.real("ratio", most=64))
    section.usual(spatial_range=-1, position_embedding_dim=-1, position_magnitude=1, q_stride=1)
    terms = section.choice("attention_type", "1111", [f"{number:04b}" for number in range(1, 16)])
    heads, stride = section.whole("num_heads", 9), section.whole("kv_stride", 2)
    return f"gen_attention_block{postfix}", functools.partial(SpatialAttention, heads=heads, stride=stride, terms=terms)
