"""The section `backbone` of a Python config, whose sections are calls: a `_target_` and its arguments."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from torch import nn

from ...detector.backbones.convolutions import Deformable
from ...detector.backbones.resnet import DEPTHS, Bottleneck, ResNet, Stage, basic_block, regnet_stages
from ...detector.backbones.swin import swin
from ...detector.backbones.vit import ViT
from ...detector.necks.pyramids import FPN, SimplePyramid
from ...head.layers import Style
from ..description import Rename
from ..settings import Settings
from . import keys
from .parts import NORMS, Maps

_NORM_CLASSES = {"FrozenBatchNorm2d": "FrozenBN", "LayerNorm": "LN"}
_NORM_CLASSES |= dict.fromkeys(["BatchNorm2d", "SyncBatchNorm", "NaiveSyncBatchNorm"], "BN")


class Backbone(NamedTuple):
    body: Callable[[], nn.Module]
    maps: Maps
    renames: Sequence[Rename]
    necks: Sequence[Callable[[list[int]], nn.Module]] = ()
    path: str = "backbone"  # the library's, of the body
    multiple: int = 1
    square: int = 0


def target_of(call: Settings, options: Collection[str], key: str = "_target_") -> str:
    """The last name of one of detectron2's or torch's own, whichever module it was imported from."""
    name = str(call.raw(key, None))
    if not name.startswith(("detectron2.", "torch.")) or name.rpartition(".")[2] not in options:
        call.refuse(key, f"roihead supports only detectron2's {' or '.join(options)}")
    return name.rpartition(".")[2]


def style_of(call: Settings, key: str, default: str) -> Style:
    """A norm may be a name, a class or a function that calls one. A saved config does not say what a function does."""
    given = call[key].peek()
    if isinstance(given, str) and given.endswith("<lambda>"):
        call.skip(key)
        return Style(nn.BatchNorm2d)  # as in the new baselines. Only a BatchNorm's checkpoint will fit
    if isinstance(given, dict) or "." in str(given):
        call[key].skip("stats_mode")
        kind = target_of(call, _NORM_CLASSES, f"{key}._target_" if isinstance(given, dict) else key)
        return Style(NORMS[_NORM_CLASSES[kind]])
    return Style(NORMS[call.choice(key, default, NORMS)])


def read_backbone(call: Settings, channels: int) -> Backbone:
    kind = target_of(call, ["FPN", "SimpleFeaturePyramid", "ResNet"])
    if kind == "ResNet":
        return _resnet(call, channels)
    width, square = call.whole("out_channels"), call.whole("square_pad", 0, 0)
    extra = "top_block" in call and bool(target_of(call["top_block"], ["LastLevelMaxPool"]))
    neck: Any
    if kind == "FPN":
        call.only("fuse_type", "sum")
        bodies = {"ResNet": _resnet, "RegNet": _regnet, "SwinTransformer": _swin}
        body = bodies[target_of(call["bottom_up"], bodies)](call["bottom_up"], channels)
        names = list(body.maps)
        taken = call.choice("in_features", None, [names[first:] for first in range(len(names))])
        strides, path = [body.maps[name] for name in taken], "backbone.bottom_up"
        neck = functools.partial(FPN, style=style_of(call, "norm", ""), first=len(names) - len(taken))
    else:
        body, scales = _vit(call["net"], square), call.reals("scale_factors")
        call.skip("in_feature")
        if scales not in [[4, 2, 1, 0.5][first:] for first in range(4)]:
            call.refuse("scale_factors", "roihead supports only 4, 2, 1 and 0.5, or the last of those")
        strides, path = [int(body.maps["last"] / scale) for scale in scales], "backbone.net"
        neck = functools.partial(SimplePyramid, style=style_of(call, "norm", "LN"), scales=scales)
    maps = {f"p{round(math.log2(stride))}": stride for stride in [*strides, *[2 * strides[-1]] * extra]}
    necks = [functools.partial(neck, width=width, levels=len(maps))]
    return Backbone(body.body, maps, body.renames, necks, path, strides[-1], square)


def _outputs(call: Settings, strides: Maps) -> Maps:
    names = list(strides)
    runs = [names[start:end] for end in range(1, len(names) + 1) for start in range(end)]
    return {name: strides[name] for name in call.choice("out_features", None, runs)}


def read_stage(call: Settings, like: Stage) -> Stage:
    """`like` with the arguments that go to each block."""
    kinds = ["BottleneckBlock", "DeformBottleneckBlock", "BasicBlock"]
    kind = target_of(call, kinds, "block_class") if "block_class" in call else None
    options: dict[str, Any] = {
        "offset_groups": call.whole("deform_num_groups", 1),
        "modulated": call.flag("deform_modulated", False),
    }
    return dataclasses.replace(
        like,
        inner=call.whole("bottleneck_channels", like.inner),
        style=style_of(call, "norm", "BN"),
        dilation=call.whole("dilation", 1),
        groups=call.whole("num_groups", 1),
        stride_first=call.flag("stride_in_1x1", False),
        block=like.block if kind is None else basic_block if kind == "BasicBlock" else Bottleneck,
        middle=functools.partial(Deformable, **options) if kind == kinds[1] else None,
    )


def read_whole_stage(call: Settings) -> Stage:
    target_of(call, ["make_stage"])
    call.skip("in_channels")
    blocks = call.whole("num_blocks", most=256)
    strides = call.choice("stride_per_block", [1] * blocks, [[first] + [1] * (blocks - 1) for first in (1, 2)])
    return read_stage(call, Stage(blocks, call.whole("out_channels"), 1, Style(), strides[0]))


def _resnet(call: Settings, channels: int) -> Backbone:
    stem, given = call["stem"], call["stages"]
    target_of(stem, ["BasicStem"])
    stem.skip("in_channels")
    if "0" in given:
        stages = [read_whole_stage(stage) for stage in call.sections("stages")]
    else:
        target_of(given, ["make_default_stages"])
        depth = given.choice("depth", None, DEPTHS)
        width, block = (256, Bottleneck) if depth >= 50 else (64, basic_block)
        plain = [Stage(n, width << i, 64 << i, Style(), 1 + (i > 0), block=block) for i, n in enumerate(DEPTHS[depth])]
        stages = [read_stage(given, stage) for stage in plain]
    strides = {f"res{i + 2}": 4 * math.prod(x.stride for x in stages[: i + 1]) for i in range(len(stages))}
    maps, norm = _outputs(call, strides), style_of(stem, "norm", "BN")
    outputs, frozen = [int(name[3:]) - 2 for name in maps], call.whole("freeze_at", 0, -1)
    make = functools.partial(ResNet, stages[: outputs[-1] + 1], outputs, stem.whole("out_channels", 64), frozen=frozen)
    return Backbone(functools.partial(make, in_channels=channels, stem_style=norm), maps, keys.RESNET)


def _regnet(call: Settings, channels: int) -> Backbone:
    target_of(call, ["SimpleStem"], "stem_class")
    target_of(call, ["ResBottleneckBlock"], "block_class")
    call.usual(stride=2, bottleneck_ratio=1)
    like = Stage(0, 0, 0, style_of(call, "norm", "BN"), squeeze=call.real("se_ratio", 0, most=1))
    plan = call.whole("depth", most=1024), call.whole("w_0"), call.real("w_a"), call.real("w_m")
    stages = regnet_stages(like, *plan, call.whole("group_width"))
    maps = _outputs(call, {f"s{index + 1}": 4 << index for index in range(len(stages))})
    outputs, frozen = [int(name[1:]) - 1 for name in maps], call.whole("freeze_at", 0, -1)
    make = functools.partial(ResNet, stages, outputs, call.whole("stem_width"), "small", frozen, in_channels=channels)
    return Backbone(make, maps, keys.REGNET)


def _block_options(call: Settings, drop_path: float) -> dict[str, Any]:
    norm, eps = call["norm_layer"], 1e-5
    if norm.is_given:
        is_call = isinstance(norm.peek(), dict)
        target_of(norm, ["LayerNorm"], "_target_" if is_call else "")
        eps = norm.real("eps", eps) if is_call else eps
    call.only("in_chans", 3)
    options = {"mlp_ratio": call.real("mlp_ratio", 4), "qkv_bias": call.flag("qkv_bias", True), "eps": eps}
    return options | {"drop_path": call.real("drop_path_rate", drop_path, most=1)}


def _swin(call: Settings, channels: int) -> Backbone:
    call.usual(patch_size=4, ape=False, patch_norm=True, qk_scale=None, norm_layer=None)
    call.skip("pretrain_img_size", "use_checkpoint")
    call.not_followed("drop_rate", "attn_drop_rate", usual=0)
    depths = call.wholes("depths", (2, 2, 6, 2))
    outputs = call.choice("out_indices", range(4), [list(range(first, len(depths))) for first in range(len(depths))])
    heads, side = call.wholes("num_heads", (3, 6, 12, 24), len(depths)), call.whole("window_size", 7, most=256)
    options = _block_options(call, 0.2)
    options |= {"merges_by_channel": False, "frozen": call.whole("frozen_stages", -1, -1)}
    make = functools.partial(swin, call.whole("embed_dim", 96), depths, heads, side, outputs, **options)
    return Backbone(make, {f"p{index}": 4 << index for index in outputs}, keys.SWIN)


def _vit(call: Settings, square: int) -> Backbone:
    target_of(call, ["ViT"])
    call.usual(use_abs_pos=True, residual_block_indexes=[])
    call.choice("use_rel_pos", False, [True])
    call.skip("rel_pos_zero_init", "use_act_checkpoint", "out_feature")
    if call.whole("img_size", 1024) != square:
        call.refuse("img_size", f"it must equal the pyramid's square_pad, {square}")
    patch = call.whole("patch_size", 16)
    make = functools.partial(
        ViT,
        call.whole("embed_dim", 768),
        call.whole("depth", 12, most=256),
        call.whole("num_heads", 12),
        patch=patch,
        grid=square // patch,
        side=call.whole("window_size", 0, 0, 256),
        windowed=call.wholes("window_block_indexes", [], least=0),
        stored_grid=call.whole("pretrain_img_size", 224) // patch,
        stored_tokens=int(call.flag("pretrain_use_cls_token", True)),
        **_block_options(call, 0),
    )
    return Backbone(make, {"last": patch}, keys.VIT)
