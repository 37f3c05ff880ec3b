"""The renames that take our state-dict keys to detectron2's. They apply in order, and a backbone's come first."""

import re

from ..common import has_one_hidden_conv
from ..description import HeadSpec, PrecomputedProposals, Rename, RpnSpec

# Tensors that serve only a loss that roihead lacks, or that repeat what the config says.
UNUSED = r"fed_loss_cls_weights|relative_position_index"
OLDER_RELEASE_RENAMES: list[Rename] = [
    (r"\.mask_(point|coarse)_head\.", r".mask_head.\1_head."),
    (r"\.coarse_mask_fc", ".fc"),
]


def _regnet_layer(match: re.Match[str]) -> str:
    """Renames a block's conv1, conv2 and conv3 to f.a, f.b and f.c, and their norms to f.a_bn and so on."""
    block, layer_type, number = match.groups()
    letter = {"1": "a", "2": "b", "3": "c"}[number]
    if layer_type == "conv":
        return f"{block}.f.{letter}"
    return f"{block}.f.{letter}_bn"


def _numbered(list_pattern: str, prefix: str, first: int = 1) -> Rename:
    """Returns the rename of a list's layers LIST.0, LIST.1, ... to PREFIX1, PREFIX2, ..., counting from `first`."""
    return rf"{list_pattern}\.(\d+)", lambda match: f"{prefix}{int(match[1]) + first}"


_RESNET_BLOCK: list[Rename] = [
    (r"\.conv2\.conv_offset", ".conv2_offset"),
    (r"\.downsample\.0", ".shortcut"),
    (r"\.downsample\.1", ".shortcut.norm"),
    (r"\.[bg]n(\d)\.", r".conv\1.norm."),
]
RESNET: list[Rename] = [
    (r"body\.(conv1|[bg]n1)", r"body.stem.\1"),
    (r"body\.layer(\d)", lambda match: f"body.res{int(match[1]) + 1}"),
    *_RESNET_BLOCK,
]
# `model_renames` turns `.conv.weight` into `.weight`, and `.bn.weight` into `.norm.weight`. A RegNet does have layers
# called `conv` and `bn`, so here they get a trailing underscore, which `model_renames` removes after those two renames.
REGNET: list[Rename] = [
    (r"body\.conv1", "body.stem.conv_"),
    (r"body\.[bg]n1", "body.stem.bn_"),
    (r"body\.layer(\d)\.(\d+)", lambda match: f"body.s{match[1]}.b{int(match[2]) + 1}"),
    (r"(\.b\d+)\.(conv|[bg]n)(\d)", _regnet_layer),
    (r"\.inside\.se\.fc1", ".f.se.f_ex.0"),
    (r"\.inside\.se\.fc2", ".f.se.f_ex.2"),
    (r"\.downsample\.0", ".proj"),
    (r"\.downsample\.1", ".bn_"),
]
_TRANSFORMER_BLOCK: list[Rename] = [
    (r"\.(qkv|proj)\.", r".attn.\1."),
    (r"\.positions\.", ".attn."),
    (r"\.mlp\.0", ".mlp.fc1"),
    (r"\.mlp\.3", ".mlp.fc2"),
    (r"\.projection\.", ".proj."),
]
VIT: list[Rename] = [*_TRANSFORMER_BLOCK, (r"body\.proj\.", "body.patch_embed.proj.")]
SWIN: list[Rename] = [
    *_TRANSFORMER_BLOCK,
    (r"body\.stages\.(\d+)\.", r"body.layers.\1.blocks."),
    (r"body\.shrinks\.0", "body.patch_embed"),
    (r"body\.shrinks\.(\d+)", lambda match: f"body.layers.{int(match[1]) - 1}.downsample"),
    (r"body\.norms\.(\d+)\.0", r"body.norm\1"),
]
_BRANCHES: list[Rename] = [
    _numbered("mask_head", "mask_head.mask_fcn"),
    (r"mask_predictor\.conv5_mask", "mask_head.deconv"),
    (r"mask_predictor\.mask_fcn_logits", "mask_head.predictor"),
    _numbered("keypoint_head", "keypoint_head.conv_fcn"),
    (r"keypoint_predictor\.kps_", "keypoint_head."),
    _numbered(r"branches\.point_rend\.coarse\.fcs", "mask_head.coarse_head.fc"),
    _numbered(r"branches\.point_rend\.fcs", "mask_head.point_head.fc"),
    (r"branches\.point_rend\.narrow", "mask_head.coarse_head.reduce_channel_dim_conv"),
    (r"branches\.point_rend\.halve", "mask_head.coarse_head.reduce_spatial_dim_conv"),
    (r"branches\.point_rend\.prediction", "mask_head.coarse_head.prediction"),
    (r"branches\.point_rend\.predictor", "mask_head.point_head.predictor"),
]


def model_renames(
    body_path: str, first_level: int, rpn: RpnSpec | PrecomputedProposals, head: HeadSpec, is_cascade: bool
) -> list[Rename]:
    """Returns the renames to apply after the backbone's renames.

    Args:
        body_path: where detectron2 has the backbone's body.
        first_level: the number in the name of the pyramid's finest map: 2 for p2.
        is_cascade: whether detectron2 keeps the box heads and predictors in lists, with an index in their keys.
    """
    renames: list[Rename] = []
    if head.shared_layers is not None:
        renames.append((r"^roi_heads\.box_head\.shared", "roi_heads.res5"))
        renames += _RESNET_BLOCK
    renames += [
        # In detectron2, a norm is a child of its convolution.
        (r"\.conv\.(\w+)$", r".\1"),
        (r"\.[bg]n\.(\w+)$", r".norm.\1"),
        # This removes the underscores that `REGNET` added.
        (r"\.(conv|bn)_\.", r".\1."),
        (r"^backbone\.body", body_path),
        _numbered(r"fpn\.inner_blocks", "fpn_lateral", first_level),
        _numbered(r"fpn\.layer_blocks", "fpn_output", first_level),
        _numbered(r"fpn\.simfp", "simfp_", first_level),
        (r"^rpn\.head\.convs\.(\d+)", "rpn.head.conv" if has_one_hidden_conv(rpn) else r"rpn.head.conv.conv\1"),
        (r"^rpn\.head\.objectness", "rpn.head.objectness_logits"),
        (r"^rpn\.head\.deltas", "rpn.head.anchor_deltas"),
        (r"^rpn\.head", "proposal_generator.rpn_head"),
        _numbered(r"box_head\.convs", "box_head.conv"),
        _numbered(r"box_head\.fcs", "box_head.fc"),
    ]
    if is_cascade:
        renames += [
            (r"^roi_heads\.(box_head|box_predictor)", r"roi_heads.\1.0"),
            (r"^roi_heads\.cascade\.(\d+)\.(\w+)", lambda match: f"roi_heads.{match[2]}.{int(match[1]) + 1}"),
        ]
    return renames + _BRANCHES
