"""From our state-dict keys to detectron2's."""

from ..description import Head, Proposer, Rename

# What serves only a loss that roihead lacks, or repeats what the config says.
UNUSED = r"fed_loss_cls_weights|relative_position_index"
UPDATES: list[Rename] = [(r"\.mask_(point|coarse)_head\.", r".mask_head.\1_head."), (r"\.coarse_mask_fc", ".fc")]

_BLOCK: list[Rename] = [
    (r"\.conv2\.conv_offset", ".conv2_offset"),
    (r"\.downsample\.0", ".shortcut"),
    (r"\.downsample\.1", ".shortcut.norm"),
    (r"\.[bg]n(\d)\.", r".conv\1.norm."),
]
RESNET: list[Rename] = [
    (r"body\.(conv1|[bg]n1)", r"body.stem.\1"),
    (r"body\.layer(\d)", lambda match: f"body.res{int(match[1]) + 1}"),
    *_BLOCK,
]
REGNET: list[Rename] = [
    (r"body\.conv1", "body.stem.conv_"),
    (r"body\.[bg]n1", "body.stem.bn_"),
    (r"body\.layer(\d)\.(\d+)", lambda match: f"body.s{match[1]}.b{int(match[2]) + 1}"),
    (r"(\.b\d+)\.(conv|[bg]n)(\d)", lambda m: f"{m[1]}.f.{'abc'[int(m[3]) - 1]}{'_bn' * (m[2] != 'conv')}"),
    (r"\.inside\.se\.fc(\d)", lambda match: f".f.se.f_ex.{2 * int(match[1]) - 2}"),
    (r"\.downsample\.0", ".proj"),
    (r"\.downsample\.1", ".bn_"),
]
_TRANSFORMER: list[Rename] = [
    (r"\.(qkv|proj)\.", r".attn.\1."),
    (r"\.positions\.", ".attn."),
    (r"\.mlp\.(\d)", lambda match: f".mlp.fc{1 + int(match[1]) // 3}"),
    (r"\.projection\.", ".proj."),
]
VIT: list[Rename] = [*_TRANSFORMER, (r"body\.proj\.", "body.patch_embed.proj.")]
SWIN: list[Rename] = [
    *_TRANSFORMER,
    (r"body\.stages\.(\d+)\.", r"body.layers.\1.blocks."),
    (r"body\.shrinks\.0", "body.patch_embed"),
    (r"body\.shrinks\.(\d+)", lambda match: f"body.layers.{int(match[1]) - 1}.downsample"),
    (r"body\.norms\.(\d+)\.0", r"body.norm\1"),
]


def _numbered(pattern: str, name: str, first: int = 1) -> Rename:
    """For the layers of a list, which `pattern` ends before."""
    return rf"{pattern}\.(\d+)", lambda match: f"{name}{int(match[1]) + first}"


def renames(body: str, octave: int, proposer: Proposer | int, head: Head, is_cascade: bool) -> list[Rename]:
    """`body` is the library's path of it, and `octave` that of the pyramid's finest map."""
    has_one_conv = isinstance(proposer, Proposer) and len(proposer.widths) == 1
    return [
        (r"^roi_heads\.box_head\.shared", "roi_heads.res5"),
        *_BLOCK * (head.shared is not None),
        # A norm is a child of its convolution. RegNet's names, which end in an underscore, are spared.
        (r"\.conv\.(\w+)$", r".\1"),
        (r"\.[bg]n\.(\w+)$", r".norm.\1"),
        (r"\.(conv|bn)_\.", r".\1."),
        (r"^backbone\.body", body),
        _numbered(r"fpn\.inner_blocks", "fpn_lateral", octave),
        _numbered(r"fpn\.layer_blocks", "fpn_output", octave),
        _numbered(r"fpn\.simfp", "simfp_", octave),
        (r"^rpn\.head\.convs\.(\d+)", "rpn.head.conv" if has_one_conv else r"rpn.head.conv.conv\1"),
        (r"^rpn\.head\.objectness", "rpn.head.objectness_logits"),
        (r"^rpn\.head\.deltas", "rpn.head.anchor_deltas"),
        (r"^rpn\.head", "proposal_generator.rpn_head"),
        _numbered(r"box_head\.convs", "box_head.conv"),
        _numbered(r"box_head\.fcs", "box_head.fc"),
        (r"^roi_heads\.(box_head|box_predictor)", r"roi_heads.\1" + ".0" * is_cascade),
        (r"^roi_heads\.cascade\.(\d+)\.(\w+)", lambda match: f"roi_heads.{match[2]}.{int(match[1]) + 1}"),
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
