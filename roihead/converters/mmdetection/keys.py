"""From our state-dict keys to MMDetection's. A backbone's own renames come first."""

from ..description import Head, Proposer, Rename

# What serves only a loss that roihead lacks, or repeats what the config says.
UNUSED = r"semantic_head\.conv_logits|glbctx_head\.fc|relative_position_index"
UPDATES: list[Rename] = [(r"\.conv2_offset\.", ".conv2.conv_offset.")]

_NECKS: list[Rename] = [
    (r"^backbone\.fpn\.pyramid\.", "backbone.fpn."),
    (r"^backbone\.fpn\.second\.", "neck.rfp_modules.0."),
    (r"^backbone\.fpn\.fed\.(\d)\.", lambda match: f"neck.rfp_modules.0.layer{int(match[1]) + 2}.fed."),
    (r"\.fed\.(first|(rfp_conv))\.", lambda match: ".0." + "rfp_conv." * bool(match[2])),
    (r"\.fed\.rest\.", "."),
    (r"^backbone\.fpn\.aspp", "neck.rfp_aspp.aspp"),
    (r"^backbone\.fpn\.whole", "neck.rfp_aspp.aspp.3"),
    (r"\.across_down\.1\.", ".across_down.conv."),
    (r"(output_transition\.\d+)", r"\1.conv_out"),
    (r"\.inner_blocks\.", ".lateral_convs."),
    (r"\.layer_blocks\.", ".fpn_convs."),
    (r"^backbone\.body\.", "backbone."),
]
_HEADS: list[Rename] = [
    (r"^rpn\.head\.objectness", "rpn_head.rpn_cls"),
    (r"^rpn\.head\.deltas", "rpn_head.rpn_reg"),
    (r"^rpn\.head\.convs", "rpn_head.rpn_conv"),
    (r"\.(first|second)\.(conv|bn|gn)\.", lambda match: f".{match[2]}{1 + (match[1] == 'second')}."),
    (r"^roi_heads\.box_head\.shared\.", "roi_head.shared_head.layer4."),
    (r"^roi_heads\.mask_roi_pool\.relay", "roi_head.feat_relay_head.fc"),
    (r"^roi_heads\.box_roi_pool", "roi_head.bbox_roi_extractor"),
    (r"^roi_heads\.mask_roi_pool", "roi_head.mask_roi_extractor"),
    (r"^roi_heads\.branches\.scoring\.predictor", "roi_head.mask_iou_head.fc_mask_iou"),
    (r"^roi_heads\.branches\.scoring\.layers\.(9|11)", lambda m: f"roi_head.mask_iou_head.fcs.{(int(m[1]) - 9) // 2}"),
    (r"^roi_heads\.branches\.scoring\.layers\.(\d)", lambda m: f"roi_head.mask_iou_head.convs.{int(m[1]) // 2}"),
    (r"^roi_heads\.branches\.point_rend\.halve", "roi_head.mask_head.downsample_conv"),
    (r"^roi_heads\.branches\.point_rend\.coarse", "roi_head.mask_head"),
    (r"^roi_heads\.branches\.point_rend\.prediction", "roi_head.mask_head.fc_logits"),
    (r"^roi_heads\.branches\.point_rend\.(fcs\.\d+)", r"roi_head.point_head.\1.conv"),
    (r"^roi_heads\.branches\.point_rend\.predictor", "roi_head.point_head.fc_logits"),
    (r"^roi_heads\.mask_head\.stages\.(\d+)(\.predictor)?", r"roi_head.mask_head.\1"),
    # From here on a stage's layers are roi_heads.STAGE.PART.
    (r"^roi_heads\.(?!cascade)", "roi_heads.0."),
    (r"^roi_heads\.cascade\.(\d+)", lambda match: f"roi_heads.{int(match[1]) + 1}"),
    (r"\.box_head\.(convs|fcs)\.", r".box_head.shared_\1."),
    (r"\.box_head\.(conv[12]|conv_identity)\.", r".box_head.res_block.\1."),
    (r"\.fc_branch\.fcs\.", ".fc_branch."),
    (r"\.box_predictor\.cls_score", ".box_head.fc_cls"),
    (r"\.box_predictor\.bbox_pred", ".box_head.fc_reg"),
    (r"\.classifier\.seen", ".box_head.loss_cls.cum_samples"),
    (r"^(roi_heads\.\d+)\.(mask_head|mask_layers\.0)\.", r"\1.mask_head.convs."),
    (r"\.(mask_predictor|mask_layers\.1)\.", ".mask_head."),
    (r"\.conv5_mask", ".upsample"),
    (r"\.mask_fcn_logits", ".conv_logits"),
]


def renames(necks: list[str], proposer: Proposer | int, head: Head, is_cascade: bool) -> list[Rename]:
    """`necks` has the name of each."""
    places = ["fpn", *(f"later\\.{index}" for index in range(len(necks)))]
    has_one_conv = isinstance(proposer, Proposer) and len(proposer.widths) == 1
    has_stage_masks = is_cascade and head.stages[-1].masks is not None
    return [
        *_NECKS,
        *((rf"^backbone\.{place}\.", f"{name}.") for place, name in zip(places, necks, strict=False)),
        *_HEADS,
        *[(r"rpn_conv\.0\.conv", "rpn_conv")] * has_one_conv,
        (r"^roi_heads\.(\d+)\.box_head", r"roi_head.bbox_head" + r".\1" * is_cascade),
        (r"^roi_heads\.(\d+)\.mask_head", r"roi_head.mask_head" + r".\1" * has_stage_masks),
    ]
