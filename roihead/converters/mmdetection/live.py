"""A live R-CNN of MMDetection 3. Its backbone, neck and layers are kept, and every setting is read from it."""

import copy
from typing import Any

from torch import Tensor, nn

from ...detector import Detector, RegionProposals, Transform
from ...head import CascadeStage, RoIHead
from ...ops import PyramidRoIAlign
from ...ops.presets import Preset
from ..live import assume_usual_sizes, require_all_weights, require_stock, take_mode
from ..settings import Settings
from .pipeline import read_transform
from .stages import coder_preset, head_options, mask_threshold, proposal_options, pyramid_pooler
from .training import stage_overlap

_USUAL_PIPELINE = {"test_pipeline": [{"type": "Resize", "scale": (1333, 800), "keep_ratio": True}]}


class _Backbone(nn.Module):
    def __init__(self, body: nn.Module, neck: nn.Module) -> None:
        super().__init__()
        self.body, self.neck = body, neck

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return {str(level): maps for level, maps in enumerate(self.neck(self.body(images)))}


def from_model(source: Any, config: Any) -> Detector:
    from mmdet.models import TwoStageDetector

    require_stock(source, "the model", TwoStageDetector, ["predict", "extract_feat"])
    model = copy.deepcopy(source)
    backbone = _Backbone(model.backbone, model.neck if model.with_neck else nn.Identity())
    train = Settings(model.train_cfg, ("train_cfg",)).of_training()
    transform = _transform(model.data_preprocessor, config)
    detector = Detector(
        transform, backbone, _rpn(getattr(model, "rpn_head", None), train), _head(model.roi_head, train)
    )
    require_all_weights(model, detector)
    return take_mode(detector, model.training, [model])


def _transform(preprocessor: Any, config: Any) -> Transform:
    from mmdet.models import DetDataPreprocessor

    require_stock(preprocessor, "data_preprocessor", DetDataPreprocessor)
    if config is None:
        assume_usual_sizes()
    values = {name: getattr(preprocessor, name) for name in ("pad_value", "pad_size_divisor")}
    values |= {"type": "DetDataPreprocessor", "bgr_to_rgb": preprocessor._channel_conversion}
    values |= {name: buffer.flatten().tolist() for name, buffer in preprocessor.named_buffers(recurse=False)}
    given = _USUAL_PIPELINE if config is None else dict(config.items())
    return read_transform(Settings(given), Settings(values, ("data_preprocessor",)))


def _coder(head: Any, path: str) -> Preset:
    from mmdet.models.task_modules import DeltaXYWHBBoxCoder

    require_stock(coder := head.bbox_coder, f"{path}.bbox_coder", DeltaXYWHBBoxCoder)
    settings = Settings(vars(coder), (path, "bbox_coder"))
    settings.only("clip_border", True)
    settings.only("add_ctr_clamp", False)
    return coder_preset(coder.means, coder.stds, getattr(head.loss_bbox, "beta", 0))


def _rpn(rpn: Any, train: Settings) -> RegionProposals:
    from mmdet.models import RPNHead
    from mmdet.models.task_modules import AnchorGenerator

    methods = ["predict", "predict_by_feat", "_predict_by_feat_single", "_bbox_post_process"]
    require_stock(rpn, "rpn_head", RPNHead, methods)
    anchors = rpn.prior_generator
    require_stock(anchors, "rpn_head.prior_generator", AnchorGenerator, ["grid_priors", "single_level_grid_priors"])
    Settings(vars(rpn), ("rpn_head",)).only("use_sigmoid_cls", True)
    if any(across != down for across, down in anchors.strides):
        raise ValueError("cannot convert rpn_head.prior_generator.strides: each must be the same across and down")
    test, strides = Settings(rpn.test_cfg, ("test_cfg", "rpn")), [stride for stride, _ in anchors.strides]
    options = proposal_options(strides, _coder(rpn, "rpn_head"), train, test)
    test.check_all_read()
    return RegionProposals(rpn, anchors.base_anchors, levels=range(len(strides)), **options)


def _stages(part: Any) -> list[Any]:
    return list(part) if isinstance(part, nn.ModuleList) else [part]


def _pooler(head: Any, name: str) -> PyramidRoIAlign:
    from mmcv.ops import RoIAlign
    from mmdet.models import SingleRoIExtractor

    described = []
    for extractor in _stages(getattr(head, name)):
        require_stock(extractor, f"roi_head.{name}", SingleRoIExtractor)
        require_stock(layer := extractor.roi_layers[0], f"roi_head.{name}.roi_layers", RoIAlign)
        values = {key: getattr(extractor, key) for key in ("featmap_strides", "finest_scale")}
        keys = "output_size", "sampling_ratio", "pool_mode", "aligned"
        described.append(values | {"roi_layer": {key: getattr(layer, key) for key in keys}})
    if any(stage != described[0] for stage in described):
        raise ValueError(f"cannot convert roi_head.{name}: roihead supports only one extractor for all stages")
    return pyramid_pooler(Settings(described[0], ("roi_head", name)))


def _check_head(head: Any) -> None:
    from mmdet.models import BBoxHead, CascadeRoIHead, FCNMaskHead, StandardRoIHead

    methods = ["predict", "predict_bbox", "predict_mask", "_bbox_forward", "_mask_forward", "_refine_roi"]
    require_stock(head, "roi_head", CascadeRoIHead if isinstance(head, CascadeRoIHead) else StandardRoIHead, methods)
    if head.with_shared_head:
        raise ValueError("cannot convert roi_head.shared_head: roihead supports only heads without one")
    for box in _stages(head.bbox_head):
        methods = ["predict_by_feat", "_predict_by_feat_single", "regress_by_class"]
        require_stock(box, "roi_head.bbox_head", BBoxHead, methods)
        if box.custom_cls_channels or not (box.with_cls and box.with_reg):
            raise ValueError("cannot convert roi_head.bbox_head: roihead needs box deltas, and logits for a softmax")
    for mask in _stages(head.mask_head) if head.with_mask else []:
        require_stock(mask, "roi_head.mask_head", FCNMaskHead, ["predict_by_feat", "_predict_by_feat_single"])


def _head(head: Any, train: Settings) -> RoIHead:
    _check_head(head)
    boxes, pool = _stages(head.bbox_head), _pooler(head, "bbox_roi_extractor")
    masks = _stages(head.mask_head) if head.with_mask else [None] * len(boxes)
    presets = [_coder(box, "roi_head.bbox_head") for box in boxes]
    stages = [
        CascadeStage(
            box_head=nn.Identity(),
            box_predictor=boxes[stage],
            iou=stage_overlap(train, stage),
            coder_weights=presets[stage].coder_weights,
            loss_weight=head.stage_loss_weights[stage],
            mask_layers=masks[stage],
            preset=presets[stage],
        )
        for stage in range(1, len(boxes))
    ]
    test = Settings(head.test_cfg, ("test_cfg", "rcnn"))
    options, threshold = head_options(train, test), mask_threshold(test)
    test.check_all_read()
    if head.with_mask:
        mask_pool = _pooler(head, "mask_roi_extractor")
        options |= {"mask_pool": mask_pool, "mask_head": nn.Identity(), "mask_predictor": masks[0]}
    widest = max([pool, options.get("mask_pool", pool)], key=lambda pooler: len(pooler.scales))
    built = RoIHead(
        in_channels=boxes[0].in_channels,
        num_classes=boxes[0].num_classes + 1,
        strides=[1 / scale for scale in widest.scales],
        box_pool=pool,
        box_head=nn.Identity(),
        box_predictor=boxes[0],
        cascade=stages,
        **options,
        preset=presets[0],
    )
    built.mask_threshold = threshold
    return built
