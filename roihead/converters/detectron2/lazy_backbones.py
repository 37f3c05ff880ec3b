"""Reads the section `backbone` of a Python config, whose sections are calls: a `_target_` and its arguments."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from ...detector.backbones.convolutions import Deformable
from ...detector.backbones.resnet import DEPTHS, Bottleneck, ResNet, Stage, basic_block, regnet_stages
from ...detector.backbones.swin import swin
from ...detector.backbones.vit import ViT
from ...detector.necks.pyramids import FPN, SimplePyramid
from ...head.layers import Style
from ..common import contiguous_slices, suffixes
from ..description import BackboneSpec, Rename
from ..settings import Settings
from . import keys
from .common import FIRST_STAGE_STRIDE, NORMS, MapStrides

# The key in NORMS of each norm class.
_NORM_CLASSES = {
    "FrozenBatchNorm2d": "FrozenBN",
    "LayerNorm": "LN",
    "BatchNorm2d": "BN",
    "SyncBatchNorm": "BN",
    "NaiveSyncBatchNorm": "BN",
}
_BLOCK_CLASSES: dict[str, Callable[..., nn.Module]] = {
    "BottleneckBlock": Bottleneck,
    "DeformBottleneckBlock": Bottleneck,
    "BasicBlock": basic_block,
}
# Upper limits, so that a typing error cannot ask for a huge model.
_MAX_BLOCKS = 256
_MAX_REGNET_DEPTH = 1024
_MAX_WINDOW_SIZE = 256


@dataclass
class Backbone:
    """A backbone's description, with what the rest of the config needs to know of it."""

    spec: BackboneSpec
    maps: MapStrides
    renames: Sequence[Rename]  # these turn our state-dict keys of the body into detectron2's keys
    body_path: str = "backbone"  # where detectron2 has the body
    size_multiple: int = 1  # each side of an image is padded to a multiple of this
    square_side: int = 0  # if not 0, every image is padded to this square


def read_target(call: Settings, options: Collection[str], key: str = "_target_") -> str:
    """Returns the bare name of a class or function of detectron2 or torch, which must be one of `options`."""
    dotted_name = str(call.get(key, None))
    name = dotted_name.rpartition(".")[2]
    if not dotted_name.startswith(("detectron2.", "torch.")) or name not in options:
        call.refuse(key, f"roihead supports only detectron2's {' or '.join(options)}")
    return name


def read_style(call: Settings, key: str, default: str) -> Style:
    """Reads a norm, which may be a name such as "GN", a class, or a function that calls a class."""
    value = call[key].peek()
    if isinstance(value, str) and value.endswith("<lambda>"):
        # A saved config does not say what a lambda does. In detectron2's own configs the lambda makes a BatchNorm.
        # If this guess is wrong, the checkpoint's tensors will not fit, and loading fails.
        call.skip(key)
        return Style(nn.BatchNorm2d)

    is_call = isinstance(value, dict)
    is_class = "." in str(value)
    if is_call or is_class:
        call[key].skip("stats_mode")
        class_name = read_target(call, _NORM_CLASSES, f"{key}._target_" if is_call else key)
        return Style(NORMS[_NORM_CLASSES[class_name]])
    return Style(NORMS[call.get_choice(key, default, NORMS)])


def read_backbone(call: Settings, in_channels: int) -> Backbone:
    readers = {"FPN": _read_fpn, "SimpleFeaturePyramid": _read_simple_pyramid, "ResNet": _read_resnet}
    return readers[read_target(call, readers)](call, in_channels)


def _read_fpn(call: Settings, in_channels: int) -> Backbone:
    call.require_default("fuse_type", "sum")
    readers = {"ResNet": _read_resnet, "RegNet": _read_regnet, "SwinTransformer": _read_swin}
    body = readers[read_target(call["bottom_up"], readers)](call["bottom_up"], in_channels)
    input_names = call.get_choice("in_features", None, suffixes(list(body.maps)))
    neck = functools.partial(FPN, style=read_style(call, "norm", default=""), first=len(body.maps) - len(input_names))
    strides = [body.maps[name] for name in input_names]
    return _add_pyramid(call, body, neck, strides, body_path="backbone.bottom_up")


def _read_simple_pyramid(call: Settings, in_channels: int) -> Backbone:
    body = _read_vit(call["net"], square_side=call.get_int("square_pad", 0, minimum=0))
    call.skip("in_feature")
    scales = call.get_floats("scale_factors")
    if scales not in suffixes([4, 2, 1, 0.5]):
        call.refuse("scale_factors", "roihead supports only [4, 2, 1, 0.5], [2, 1, 0.5], [1, 0.5] or [0.5]")
    neck = functools.partial(SimplePyramid, style=read_style(call, "norm", default="LN"), scales=scales)
    strides = [int(body.maps["last"] / scale) for scale in scales]
    return _add_pyramid(call, body, neck, strides, body_path="backbone.net")


def _add_pyramid(
    call: Settings, body: Backbone, neck: Callable[..., nn.Module], strides: list[int], body_path: str
) -> Backbone:
    """Returns `body` with the pyramid `neck`, after reading the keys that FPN and SimpleFeaturePyramid share.

    `strides` has the stride of each of the pyramid's maps, without the extra map that a `top_block` pools.
    """
    all_strides = list(strides)
    if "top_block" in call:
        read_target(call["top_block"], ["LastLevelMaxPool"])
        all_strides.append(2 * strides[-1])
    maps = {f"p{round(math.log2(stride))}": stride for stride in all_strides}
    neck = functools.partial(neck, width=call.get_int("out_channels"), levels=len(maps))
    return Backbone(
        BackboneSpec(body.spec.body, [neck]),
        maps,
        body.renames,
        body_path,
        size_multiple=strides[-1],
        square_side=call.get_int("square_pad", 0, minimum=0),
    )


def _read_out_features(call: Settings, stage_strides: MapStrides) -> tuple[MapStrides, list[int]]:
    """Returns the strides of the stages that the backbone outputs, by name, and the indices of those stages."""
    stage_names = list(stage_strides)
    names = call.get_choice("out_features", None, contiguous_slices(stage_names))
    return {name: stage_strides[name] for name in names}, [stage_names.index(name) for name in names]


def _with_block_arguments(call: Settings, stage: Stage) -> Stage:
    """Returns `stage` with the arguments that the call passes on to each block."""
    block = stage.block
    block_class = None
    if "block_class" in call:
        block_class = read_target(call, _BLOCK_CLASSES, "block_class")
        block = _BLOCK_CLASSES[block_class]
    deformable_conv = functools.partial(
        Deformable,
        offset_groups=call.get_int("deform_num_groups", 1),
        modulated=call.get_bool("deform_modulated", False),
    )
    return dataclasses.replace(
        stage,
        inner=call.get_int("bottleneck_channels", stage.inner),
        style=read_style(call, "norm", default="BN"),
        dilation=call.get_int("dilation", 1),
        groups=call.get_int("num_groups", 1),
        stride_first=call.get_bool("stride_in_1x1", False),
        block=block,
        middle=deformable_conv if block_class == "DeformBottleneckBlock" else None,
    )


def read_make_stage(call: Settings) -> Stage:
    """Reads a call of `ResNet.make_stage`."""
    read_target(call, ["make_stage"])
    call.skip("in_channels")
    num_blocks = call.get_int("num_blocks", maximum=_MAX_BLOCKS)
    keeps_size = [1] * num_blocks
    halves_size = [2] + [1] * (num_blocks - 1)
    strides = call.get_choice("stride_per_block", keeps_size, [keeps_size, halves_size])
    # `inner` and `style` are placeholders, which `_with_block_arguments` replaces.
    stage = Stage(blocks=num_blocks, width=call.get_int("out_channels"), inner=1, style=Style(), stride=strides[0])
    return _with_block_arguments(call, stage)


def _read_make_default_stages(call: Settings) -> list[Stage]:
    read_target(call, ["make_default_stages"])
    depth = call.get_choice("depth", None, DEPTHS)
    has_bottlenecks = depth >= 50  # ResNet-18 and ResNet-34 have basic blocks
    first_width = 256 if has_bottlenecks else 64
    stages = []
    for index, num_blocks in enumerate(DEPTHS[depth]):
        stage = Stage(
            blocks=num_blocks,
            width=first_width * 2**index,
            inner=64 * 2**index,
            style=Style(),
            stride=1 if index == 0 else 2,
            block=Bottleneck if has_bottlenecks else basic_block,
        )
        stages.append(_with_block_arguments(call, stage))
    return stages


def _read_resnet(call: Settings, in_channels: int) -> Backbone:
    stem = call["stem"]
    read_target(stem, ["BasicStem"])
    stem.skip("in_channels")
    if "stages.0" in call:
        stages = [read_make_stage(stage) for stage in call.sections("stages")]
    else:
        stages = _read_make_default_stages(call["stages"])

    stage_strides = {}
    stride = FIRST_STAGE_STRIDE  # the stem's output already has this stride
    for index, stage in enumerate(stages):
        stride *= stage.stride
        stage_strides[f"res{index + 2}"] = stride
    maps, outputs = _read_out_features(call, stage_strides)
    body = functools.partial(
        ResNet,
        stages[: outputs[-1] + 1],
        outputs,
        stem_width=stem.get_int("out_channels", 64),
        frozen=call.get_int("freeze_at", 0, minimum=-1),
        in_channels=in_channels,
        stem_style=read_style(stem, "norm", default="BN"),
    )
    return Backbone(BackboneSpec(body), maps, keys.RESNET)


def _read_regnet(call: Settings, in_channels: int) -> Backbone:
    read_target(call, ["SimpleStem"], "stem_class")
    read_target(call, ["ResBottleneckBlock"], "block_class")
    call.require_defaults(stride=2, bottleneck_ratio=1)
    style = read_style(call, "norm", default="BN")
    # `regnet_stages` fills in the three zeros for each stage.
    template = Stage(blocks=0, width=0, inner=0, style=style, squeeze=call.get_float("se_ratio", 0, maximum=1))
    stages = regnet_stages(
        template,
        call.get_int("depth", maximum=_MAX_REGNET_DEPTH),
        call.get_int("w_0"),
        call.get_float("w_a"),
        call.get_float("w_m"),
        call.get_int("group_width"),
    )
    maps, outputs = _read_out_features(
        call, {f"s{index + 1}": FIRST_STAGE_STRIDE * 2**index for index in range(len(stages))}
    )
    body = functools.partial(
        ResNet,
        stages,
        outputs,
        stem_width=call.get_int("stem_width"),
        stem="small",
        frozen=call.get_int("freeze_at", 0, minimum=-1),
        in_channels=in_channels,
    )
    return Backbone(BackboneSpec(body), maps, keys.REGNET)


def _read_transformer_options(call: Settings, default_drop_path: float) -> dict[str, Any]:
    """Returns the keyword arguments that Swin and ViT share."""
    eps = 1e-5  # LayerNorm's default
    norm = call["norm_layer"]
    if isinstance(norm.peek(), dict):
        read_target(norm, ["LayerNorm"])
        eps = norm.get_float("eps", eps)
    elif norm.is_present:
        read_target(call, ["LayerNorm"], "norm_layer")
    call.require_default("in_chans", 3)
    return {
        "mlp_ratio": call.get_float("mlp_ratio", 4),
        "qkv_bias": call.get_bool("qkv_bias", True),
        "eps": eps,
        "drop_path": call.get_float("drop_path_rate", default_drop_path, maximum=1),
    }


def _read_swin(call: Settings, in_channels: int) -> Backbone:
    call.require_defaults(patch_size=4, ape=False, patch_norm=True, qk_scale=None, norm_layer=None)
    call.skip("pretrain_img_size", "use_checkpoint")
    call.warn_in_training("drop_rate", "attn_drop_rate", supported_value=0)
    depths = call.get_ints("depths", (2, 2, 6, 2))
    outputs = call.get_choice("out_indices", range(4), suffixes(range(len(depths))))
    body = functools.partial(
        swin,
        call.get_int("embed_dim", 96),
        depths,
        call.get_ints("num_heads", (3, 6, 12, 24), length=len(depths)),
        call.get_int("window_size", 7, maximum=_MAX_WINDOW_SIZE),
        outputs,
        merges_by_channel=False,
        frozen=call.get_int("frozen_stages", -1, minimum=-1),
        **_read_transformer_options(call, default_drop_path=0.2),
    )
    return Backbone(BackboneSpec(body), {f"p{index}": FIRST_STAGE_STRIDE * 2**index for index in outputs}, keys.SWIN)


def _read_vit(call: Settings, square_side: int) -> Backbone:
    read_target(call, ["ViT"])
    call.require_defaults(use_abs_pos=True, residual_block_indexes=[])
    call.get_choice("use_rel_pos", False, [True])
    call.skip("rel_pos_zero_init", "use_act_checkpoint", "out_feature")
    if call.get_int("img_size", 1024) != square_side:
        call.refuse("img_size", f"it must equal the pyramid's square_pad, {square_side}")
    patch_size = call.get_int("patch_size", 16)
    body = functools.partial(
        ViT,
        call.get_int("embed_dim", 768),
        call.get_int("depth", 12, maximum=_MAX_BLOCKS),
        call.get_int("num_heads", 12),
        patch=patch_size,
        grid=square_side // patch_size,
        side=call.get_int("window_size", 0, minimum=0, maximum=_MAX_WINDOW_SIZE),
        windowed=call.get_ints("window_block_indexes", [], minimum=0),
        stored_grid=call.get_int("pretrain_img_size", 224) // patch_size,
        stored_tokens=1 if call.get_bool("pretrain_use_cls_token", True) else 0,
        **_read_transformer_options(call, default_drop_path=0),
    )
    return Backbone(BackboneSpec(body), {"last": patch_size}, keys.VIT)
