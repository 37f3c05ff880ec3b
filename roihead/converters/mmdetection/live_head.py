"""Describes the RoI head of a live MMDetection 3 model. Its settings go through the same readers as a config's."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from ...head import SeesawClassifier
from ...head.box.double import DoublePooler
from ...head.poolers import AllLevels, DeformablePooler
from ...ops import Preset, PyramidRoIAlign
from ..description import BoxStageSpec, ExistingMaskLayers, HeadSpec, ModuleFactory, existing
from ..live import require_builtin, require_one_of
from ..settings import Settings
from .coders import coder_preset
from .context import add_context
from .head import HTC, SCNET, TYPES_WITH_OTHER_TRAINING, read_htc_options, set_mask_loss_weights
from .live_layers import DoubleHead, HtcMaskHeads, OneBackgroundLogit, RelayPooler
from .masks import read_mask_scoring, read_point_rend
from .poolers import Pooler, read_roi_align
from .postprocessing import read_postprocessing
from .training import (
    CLASSIFIER_LOSSES,
    read_classifier,
    read_head_sampler,
    read_loss_weight,
    read_mask_loss_weight,
    read_regression_loss,
    read_stage_iou,
    set_loss_weight,
)

# Subclasses come before their bases.
_HEAD_TYPES = (
    HTC,
    SCNET,
    "CascadeRoIHead",
    "DoubleHeadRoIHead",
    "MaskScoringRoIHead",
    "PointRendRoIHead",
    *TYPES_WITH_OTHER_TRAINING,
    "StandardRoIHead",
)
# The methods through which each part detects. roihead's code replaces them.
_HEAD_METHODS = (
    "predict",
    "predict_bbox",
    "predict_mask",
    "_bbox_forward",
    "_mask_forward",
    "_refine_roi",
    "_fuse_glbctx",
    "_mask_point_forward_test",
    "_get_fine_grained_point_feats",
)
_BOX_METHODS = ("predict_by_feat", "_predict_by_feat_single", "regress_by_class")
_MASK_METHODS = ("predict_by_feat", "_predict_by_feat_single")
_LOSS_ATTRIBUTES = ("loss_weight", "reduction", "class_weight", "alpha", "beta", "gamma", "mode", "p", "q")


@dataclass
class LiveHead:
    """The description of a live RoI head, and what the backbone must know of that head."""

    spec: HeadSpec
    pooled_channels: int  # the width of the maps that the head pools
    context_heads: list[nn.Module]  # the context heads of HTC and SCNet, which run with the backbone


def read_live_head(roi_head: Any, config: Settings, train: Settings) -> LiveHead:
    """Describes `roi_head`, which is a copy that the result takes its layers from."""
    from mmdet.models import roi_heads

    head_classes = [getattr(roi_heads, name) for name in _HEAD_TYPES]
    head_type = require_one_of(roi_head, "roi_head", head_classes, _HEAD_METHODS).__name__
    settings = config.attach("roi_head", vars(roi_head) | {"type": head_type})
    if head_type in TYPES_WITH_OTHER_TRAINING:
        settings.warn_in_training("type")
    test = config.attach("test_cfg.rcnn", roi_head.test_cfg)

    box_heads = _per_stage(roi_head.bbox_head)
    box_pooler = _read_pooler(roi_head, "bbox_roi_extractor")
    head = HeadSpec(
        num_classes=box_heads[0].num_classes,
        strides=box_pooler.strides,
        box_pool=box_pooler.make,
        sampler=read_head_sampler(train),
        postprocessing=read_postprocessing(test),
    )
    if roi_head.with_shared_head:
        # The builder reads the width of the shared layers from this attribute.
        roi_head.shared_head.channels = box_heads[0].in_channels
        head.shared_layers = existing(roi_head.shared_head)
    if head_type == "DoubleHeadRoIHead":
        if roi_head.with_shared_head or not _is_plain(box_pooler):
            raise ValueError("cannot convert roi_head: roihead's Double-Head needs plain RoIAlign and no shared_head")
        head.box_pool = existing(DoublePooler(box_pooler.roi_align, roi_head.reg_roi_scale_factor))
    for index, box_head in enumerate(box_heads):
        stage, loss_weights = _read_box_stage(box_head, config, is_double=head_type == "DoubleHeadRoIHead")
        stage.foreground_iou = read_stage_iou(train, index)
        stage.loss_weight = settings.get_float(f"stage_loss_weights.{index}", 1)
        head.stages.append(stage)
        for name, weight in loss_weights.items():
            set_loss_weight(head, name, index, weight)

    mask_pooler = box_pooler
    if head_type == "PointRendRoIHead":
        _add_point_rend(head, roi_head, config, train, test)
    elif roi_head.with_mask:
        mask_pooler = _read_pooler(roi_head, "mask_roi_extractor")
        head.mask_pool = mask_pooler.make
        # Both poolers start at the finest map, so the longer list of strides covers the maps of both.
        head.strides = max(head.strides, mask_pooler.strides, key=len)
        _add_masks(head, roi_head, head_type, settings)
    if head_type == "MaskScoringRoIHead":
        head.branches["scoring"] = _read_mask_scoring(roi_head.mask_iou_head, mask_pooler)
    context_heads = []
    if head_type in (HTC, SCNET):
        context_heads = _add_context(head, roi_head, settings, box_pooler, mask_pooler)
    test.check_all_read()
    return LiveHead(head, _per_stage(roi_head.bbox_roi_extractor)[0].out_channels, context_heads)


def read_live_coder(owner: Any, path: str) -> Preset:
    """Reads the box coder of an RPN or a box head."""
    from mmdet.models.task_modules import DeltaXYWHBBoxCoder

    coder = owner.bbox_coder
    require_builtin(coder, f"{path}.bbox_coder", DeltaXYWHBBoxCoder)
    Settings(vars(coder), (path, "bbox_coder")).require_defaults(clip_border=True, add_ctr_clamp=False)
    return coder_preset(coder.means, coder.stds)


def loss_as_config(loss: nn.Module) -> dict[str, Any]:
    """Returns the section of a config that would make this loss, as far as roihead reads it."""
    return _as_config(loss, *[name for name in _LOSS_ATTRIBUTES if name in vars(loss)])


def _as_config(module: Any, *attributes: str) -> dict[str, Any]:
    """Returns the module's type and those attributes, as a section of a config."""
    return {"type": type(module).__name__} | {name: getattr(module, name) for name in attributes}


def _per_stage(part: Any) -> list[Any]:
    return list(part) if isinstance(part, nn.ModuleList) else [part]


def _require_relu(layer: Any, path: str) -> None:
    """Checks an activation that roihead's branch applies in the model's place."""
    require_builtin(layer, path, nn.ReLU)


def _is_plain(pooler: Pooler) -> bool:
    """Returns whether the pooler is RoIAlign alone, with no layers of its own."""
    any_channels = 1
    return pooler.make(any_channels) is pooler.roi_align


def _read_pooler(roi_head: Any, name: str) -> Pooler:
    """Reads the extractor `name`, which all stages must share."""
    path = f"roi_head.{name}"
    extractors = _per_stage(getattr(roi_head, name))
    sections = [_extractor_as_config(extractor, path) for extractor in extractors]
    roi_align = read_roi_align(Settings(sections[0], ("roi_head", name)))
    pooler = Pooler(existing(_with_extractor_layers(extractors[0], roi_align)), roi_align)
    differ = any(section != sections[0] for section in sections)
    if len(extractors) > 1 and (differ or not _is_plain(pooler)):
        raise ValueError(
            f"cannot convert {path}: roihead supports only one extractor for all stages, which must have no weights"
        )
    return pooler


def _extractor_as_config(extractor: Any, path: str) -> dict[str, Any]:
    from mmcv.ops import DeformRoIPoolPack, ModulatedDeformRoIPoolPack, RoIAlign
    from mmdet.models import GenericRoIExtractor, SingleRoIExtractor

    if require_one_of(extractor, path, [GenericRoIExtractor, SingleRoIExtractor]) is GenericRoIExtractor:
        Settings(vars(extractor), (path,)).require_default("aggregation", "sum")
        section = _as_config(extractor, "featmap_strides")
        layer_classes = [RoIAlign]
    else:
        section = _as_config(extractor, "featmap_strides", "finest_scale")
        layer_classes = [DeformRoIPoolPack, ModulatedDeformRoIPoolPack, RoIAlign]

    layer = extractor.roi_layers[0]
    if require_one_of(layer, f"{path}.roi_layers", layer_classes) is RoIAlign:
        section["roi_layer"] = _as_config(layer, "output_size", "sampling_ratio", "pool_mode", "aligned")
    else:
        section["roi_layer"] = _as_config(layer, "output_size", "sampling_ratio")
    return section


def _with_extractor_layers(extractor: Any, roi_align: PyramidRoIAlign) -> nn.Module:
    """Returns our pooler that runs the extractor's own layers, or `roi_align` if it has none."""
    from mmcv.ops import ModulatedDeformRoIPoolPack, RoIAlign
    from mmdet.models import GenericRoIExtractor

    channels = extractor.out_channels
    if isinstance(extractor, GenericRoIExtractor) and len(extractor.roi_layers) > 1:
        before_sum = extractor.pre_module if extractor.with_pre else nn.Identity()
        after_sum = extractor.post_module if extractor.with_post else nn.Identity()
        return AllLevels(channels, roi_align, existing(before_sum), existing(after_sum))

    first_layer = extractor.roi_layers[0]
    if isinstance(first_layer, RoIAlign):
        return roi_align
    is_modulated = isinstance(first_layer, ModulatedDeformRoIPoolPack)
    pooler = DeformablePooler(channels, roi_align, first_layer.deform_fc_channels, first_layer.gamma, is_modulated)
    for level, source in zip(pooler.roi_layers, extractor.roi_layers, strict=True):
        level.offset_fc = source.offset_fc
        if is_modulated:
            level.mask_fc = source.mask_fc
    return pooler


def _read_box_stage(box_head: Any, config: Settings, is_double: bool) -> tuple[BoxStageSpec, dict[str, float]]:
    """Returns one box stage, and the weights of its losses."""
    from mmdet.models import BBoxHead

    path = "roi_head.bbox_head"
    require_builtin(box_head, path, BBoxHead, _BOX_METHODS)
    if not (box_head.with_cls and box_head.with_reg):
        raise ValueError(f"cannot convert {path}: roihead needs both class logits and box deltas")
    values = {"loss_bbox": loss_as_config(box_head.loss_bbox), "reg_decoded_bbox": box_head.reg_decoded_bbox}
    regression_loss, regression_weight = read_regression_loss(config.attach(path, values), beta_if_absent=1)

    loss_cls = box_head.loss_cls
    class_loss_values = loss_as_config(loss_cls) | {"use_sigmoid": getattr(loss_cls, "use_sigmoid", False)}
    class_loss = config.attach(f"{path}.loss_cls", class_loss_values)
    if not box_head.custom_cls_channels:  # it predicts by a softmax, so any loss only affects training
        class_loss = class_loss.warn_only_section()
    elif class_loss_values["type"] not in CLASSIFIER_LOSSES:
        raise ValueError(f"cannot convert {path}.loss_cls: {class_loss_values['type']} has an activation of its own")
    classifier, num_background_logits = read_classifier(class_loss, box_head.num_classes)
    if isinstance(classifier, SeesawClassifier):
        # Seesaw's count of the samples of each class that training has seen.
        classifier.seen.copy_(loss_cls.cum_samples)

    predictor: nn.Module = box_head
    if is_double:
        predictor = DoubleHead(predictor)
    if num_background_logits != 1:
        predictor = OneBackgroundLogit(predictor, num_background_logits)
    # MMDetection's box head is one module that ends in the logits and deltas, so all of it is our predictor.
    stage = BoxStageSpec(
        existing(nn.Identity()), predictor, read_live_coder(box_head, path), classifier, regression_loss
    )
    return stage, {"loss_classifier": read_loss_weight(class_loss), "loss_box_reg": regression_weight}


def _add_masks(head: HeadSpec, roi_head: Any, head_type: str, settings: Settings) -> None:
    from mmdet.models import FCNMaskHead

    mask_heads = _per_stage(roi_head.mask_head)
    sections = []
    for mask_head in mask_heads:
        require_builtin(mask_head, "roi_head.mask_head", FCNMaskHead, _MASK_METHODS)
        sections.append(settings.attach("roi_head.mask_head", {"loss_mask": loss_as_config(mask_head.loss_mask)}))
    set_mask_loss_weights(head, head_type, sections)

    if head_type == HTC:
        read_htc_options(settings)
        # Only the last head predicts a mask. The predictors of the other heads get no gradient, so freeze them.
        for mask_head in mask_heads[:-1]:
            mask_head.upsample.requires_grad_(False)
            mask_head.conv_logits.requires_grad_(False)
        head.stages[0].masks = ExistingMaskLayers(nn.Identity(), HtcMaskHeads(mask_heads))
        return
    # MMDetection's mask head is one module that ends in the logits, so all of it is our predictor.
    for stage, mask_head in zip(head.stages, mask_heads, strict=False):
        stage.masks = ExistingMaskLayers(nn.Identity(), mask_head)


def _read_mask_scoring(source: Any, mask_pooler: Pooler) -> ModuleFactory:
    from mmdet.models import MaskIoUHead

    path = "roi_head.mask_iou_head"
    require_builtin(source, path, MaskIoUHead, ["forward", "predict_by_feat"])
    if not _is_plain(mask_pooler):
        raise ValueError(f"cannot convert {path}: roihead needs a mask_roi_extractor without weights")
    section = _as_config(source, "num_classes", "conv_out_channels", "fc_out_channels") | {"type": "MaskIoUHead"}
    make_branch = read_mask_scoring(Settings(section, (path,)), mask_pooler.roi_align, source.num_classes)

    branch = make_branch(source.in_channels)
    # Replace the branch's new layers by the live model's.
    branch.layers = nn.Sequential()
    for conv in source.convs:
        branch.layers.extend([conv, source.relu])
    branch.layers.append(nn.Flatten())
    for linear in source.fcs:
        branch.layers.extend([linear, source.relu])
    branch.predictor = source.fc_mask_iou
    return existing(branch)


def _add_point_rend(head: HeadSpec, roi_head: Any, config: Settings, train: Settings, test: Settings) -> None:
    from mmcv.ops import SimpleRoIAlign
    from mmdet.models.roi_heads import CoarseMaskHead, GenericRoIExtractor, MaskPointHead, SingleRoIExtractor

    extractor = roi_head.mask_roi_extractor
    coarse_head = roi_head.mask_head
    point_head = roi_head.point_head
    layer = extractor.roi_layers[0]
    require_one_of(extractor, "roi_head.mask_roi_extractor", [SingleRoIExtractor, GenericRoIExtractor])
    require_builtin(layer, "roi_head.mask_roi_extractor.roi_layers", SimpleRoIAlign)
    require_builtin(coarse_head, "roi_head.mask_head", CoarseMaskHead, ["forward", *_MASK_METHODS])
    require_builtin(point_head, "roi_head.point_head", MaskPointHead, ["forward", "get_roi_rel_points_test"])
    _require_relu(coarse_head.relu, "roi_head.mask_head.relu")
    for point_layer in point_head.fcs:
        _require_relu(getattr(point_layer, "activate", None), "roi_head.point_head.fcs.activate")

    height, width = layer.output_size
    roi_layer = {"type": "SimpleRoIAlign", "aligned": layer.aligned}
    roi_layer["output_size"] = height if height == width else [height, width]  # the reader refuses a pair
    # Write the live parts as the sections of a config, so that `read_point_rend` checks them.
    shared_keys = ("num_classes", "class_agnostic", "num_fcs")
    coarse_keys = (*shared_keys, "num_convs", "downsample_factor", "conv_out_channels", "fc_out_channels")
    point_keys = (*shared_keys, "fc_channels", "coarse_pred_each_layer")
    values = {
        "mask_roi_extractor": {
            "type": "GenericRoIExtractor",
            "featmap_strides": extractor.featmap_strides,
            "roi_layer": roi_layer,
        },
        "mask_head": _as_config(coarse_head, *coarse_keys) | {"type": "CoarseMaskHead"},
        "point_head": _as_config(point_head, *point_keys) | {"type": "MaskPointHead"},
    }
    make_branch = read_point_rend(config.attach("roi_head", values), head.num_classes, train.sections("rcnn")[0], test)

    branch = make_branch(extractor.out_channels)
    # Replace the branch's new layers by the live model's.
    branch.halve = coarse_head.downsample_conv
    branch.coarse.fcs = coarse_head.fcs
    branch.prediction = coarse_head.fc_logits
    branch.fcs = point_head.fcs
    branch.predictor = point_head.fc_logits
    head.branches["point_rend"] = existing(branch)

    mask_loss = config.attach("roi_head.mask_head.loss_mask", loss_as_config(coarse_head.loss_mask))
    point_loss = config.attach("roi_head.point_head.loss_point", loss_as_config(point_head.loss_point))
    set_loss_weight(head, "loss_mask", stage_index=0, weight=read_mask_loss_weight(mask_loss))
    set_loss_weight(head, "loss_mask_point", stage_index=0, weight=read_mask_loss_weight(point_loss))


def _add_context(
    head: HeadSpec, roi_head: Any, settings: Settings, box_pooler: Pooler, mask_pooler: Pooler
) -> list[nn.Module]:
    """Makes the poolers of `head` add the context of HTC or SCNet, and returns the heads that give it."""
    from mmdet.models.roi_heads import FeatureRelayHead

    relay_head = getattr(roi_head, "feat_relay_head", None)
    if relay_head is not None:
        require_builtin(relay_head, "roi_head.feat_relay_head", FeatureRelayHead)
        last_box_head = roi_head.bbox_head[-1]
        head.mask_relay = lambda mask_pool, box_pool, _: RelayPooler(mask_pool, box_pool, last_box_head, relay_head)

    global_head = getattr(roi_head, "glbctx_head", None)
    if not roi_head.with_semantic:
        if global_head is not None:
            raise ValueError("cannot convert roi_head.glbctx_head: roihead supports it only beside a semantic_head")
        return []

    path = "roi_head.semantic_roi_extractor"
    if not _is_plain(_read_pooler(roi_head, "semantic_roi_extractor")):
        raise ValueError(f"cannot convert {path}: roihead supports only plain RoIAlign")
    add_context(
        head,
        settings.attach(path, _extractor_as_config(roi_head.semantic_roi_extractor, path)),
        num_levels=roi_head.semantic_head.num_ins,
        has_global_context=global_head is not None,
        fused_branches=settings.get("semantic_fusion", ["bbox", "mask"]),
        box_roi_align=box_pooler.roi_align,
        mask_roi_align=mask_pooler.roi_align,
    )
    # roihead lacks the losses of these heads, so freeze the layers that serve only those losses.
    roi_head.semantic_head.conv_logits.requires_grad_(False)
    if global_head is None:
        return [roi_head.semantic_head]
    global_head.fc.requires_grad_(False)
    return [roi_head.semantic_head, global_head]
