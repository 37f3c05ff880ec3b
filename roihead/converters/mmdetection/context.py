"""Reads the parts of HTC and SCNet that add context to pooled features.

The semantic head and the global context head each become a neck, which appends one map to the pyramid's.
"""

import functools
from collections.abc import Collection

from ...detector.necks.context import GlobalContextNeck, Semantic
from ...head.branches.hybrid import WithContext, WithRelay
from ...ops import PyramidRoIAlign
from ..common import MAX_LAYERS
from ..description import HeadSpec, ModuleFactory, NeckFactory
from ..settings import Settings
from .layers import MAX_LEVELS, read_style, read_type
from .poolers import read_pooler, read_roi_align


def read_context(
    roi_head: Settings, head: HeadSpec, box_roi_align: PyramidRoIAlign, mask_roi_align: PyramidRoIAlign
) -> list[NeckFactory]:
    """Makes the poolers of `head` add the context, and returns the necks that give it."""
    necks: list[NeckFactory] = []
    fused_branches = roi_head.get("semantic_fusion", ["bbox", "mask"])
    has_global_context = "glbctx_head" in roi_head
    if "semantic_head" in roi_head:
        num_levels = roi_head.get_int("semantic_head.num_ins", maximum=MAX_LEVELS)
        necks.append(_read_semantic_head(roi_head["semantic_head"], num_levels))
        if has_global_context:
            necks.append(_read_global_context_head(roi_head["glbctx_head"], num_levels))
        extractor = roi_head["semantic_roi_extractor"]
        read_pooler(extractor)  # the result is not needed, but reading the extractor checks its keys
        extractor.require_default("roi_layer.type", "RoIAlign")
        add_context(head, extractor, num_levels, has_global_context, fused_branches, box_roi_align, mask_roi_align)
    elif has_global_context:
        roi_head.refuse("glbctx_head", "roihead supports it only beside a semantic_head")
    else:
        roi_head.skip("semantic_roi_extractor")

    relay = roi_head["feat_relay_head"]
    if relay.is_present:
        read_type(relay, ["FeatureRelayHead"])
        relay.skip("in_channels")
        side = relay.get_int("roi_feat_size", 7)
        shape = (relay.get_int("out_conv_channels", 256), side, side)
        head.mask_relay = functools.partial(WithRelay, shape=shape, scale=relay.get_int("scale_factor", 2))
    return necks


def add_context(
    head: HeadSpec,
    semantic_extractor: Settings,
    num_levels: int,
    has_global_context: bool,
    fused_branches: Collection[str],
    box_roi_align: PyramidRoIAlign,
    mask_roi_align: PyramidRoIAlign,
) -> None:
    """Changes the poolers and strides of `head`, so that each RoI also gets the features of the context maps.

    Args:
        semantic_extractor: the section `semantic_roi_extractor`.
        num_levels: how many maps the pyramid has. The semantic map comes next, and then any global context map.
        fused_branches: the branches that get the context: "bbox", "mask" or both.
        box_roi_align, mask_roi_align: the plain poolers of the two branches, for their output sizes.
    """
    [semantic_stride] = semantic_extractor.get_ints("featmap_strides", length=1)
    semantic_pool = read_roi_align(semantic_extractor, levels=[num_levels])
    pyramid_strides = [head.strides[0] * 2**level for level in range(num_levels)]
    head.strides = [*pyramid_strides, semantic_stride]
    global_level = 0  # to `WithContext`, level 0 means that there is no global context
    if has_global_context:
        global_level = len(head.strides)
        head.strides = [*head.strides, pyramid_strides[-1]]

    def with_context(make_pool: ModuleFactory, output_size: list[int]) -> ModuleFactory:
        size_ratio = semantic_pool.output_size[0] // output_size[0]
        if [side * size_ratio for side in output_size] != semantic_pool.output_size:
            semantic_extractor.refuse("roi_layer", "its size must be a multiple of the box and mask poolers' sizes")
        return lambda channels: WithContext(make_pool(channels), semantic_pool, size_ratio, global_level)

    if "bbox" in fused_branches:
        head.box_pool = with_context(head.box_pool, box_roi_align.output_size)
    if "mask" in fused_branches and head.mask_pool is not None:
        head.mask_pool = with_context(head.mask_pool, mask_roi_align.output_size)


def _read_semantic_head(section: Settings, num_levels: int) -> NeckFactory:
    is_scnet = read_type(section, ["FusedSemanticHead", "SCNetSemanticHead"]) == "SCNetSemanticHead"
    layers = _read_convolutions(section, is_residual=is_scnet and section.get_bool("conv_to_res", True))
    section.warn_in_training("loss_seg", "loss_weight")
    section.skip("seg_scale_factor", "ignore_label")
    fusion_level = section.get_int("fusion_level", minimum=0, maximum=num_levels - 1)
    return functools.partial(Semantic, level=fusion_level, layers=layers, style=read_style(section))


def _read_global_context_head(section: Settings, num_levels: int) -> NeckFactory:
    read_type(section, ["GlobalContextHead"])
    section.warn_in_training("loss_weight")
    layers = _read_convolutions(section, is_residual=section.get_bool("conv_to_res", False))
    return functools.partial(GlobalContextNeck, level=num_levels - 1, layers=layers)


def _read_convolutions(section: Settings, is_residual: bool) -> ModuleFactory:
    style = read_style(section)
    num_convs = section.get_int("num_convs", 4, minimum=0, maximum=MAX_LAYERS)
    section.get_choice("conv_out_channels", 256, [section.get_int("in_channels", 256)])
    section.skip("num_classes")
    if is_residual:
        return lambda channels: style.residual_blocks(channels, num_convs)
    return lambda channels: style.blocks(channels, [channels] * num_convs)
