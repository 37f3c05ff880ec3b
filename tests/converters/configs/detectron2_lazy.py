# A thin Mask R-CNN without its backbone, as detectron2's Python configs are written.
import detectron2.data.transforms as T
from detectron2 import modeling as M
from detectron2.config import LazyCall as L
from detectron2.data import DatasetMapper
from detectron2.layers import ShapeSpec
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.modeling.backbone.fpn import LastLevelMaxPool
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.proposal_generator import RPN, StandardRPNHead
from detectron2.modeling.roi_heads import FastRCNNConvFCHead, MaskRCNNConvUpsampleHead
from omegaconf import OmegaConf

pooler = dict(scales=[1 / 4, 1 / 8, 1 / 16, 1 / 32], sampling_ratio=0, pooler_type="ROIAlignV2")
model = L(M.GeneralizedRCNN)(
    backbone=L(M.FPN)(in_features="${.bottom_up.out_features}", out_channels=16, top_block=L(LastLevelMaxPool)()),
    proposal_generator=L(RPN)(
        in_features=["p2", "p3", "p4", "p5", "p6"],
        head=L(StandardRPNHead)(in_channels=16, num_anchors=3, conv_dims=[-1, -1]),
        anchor_generator=L(DefaultAnchorGenerator)(
            sizes=[[24], [50], [100], [200], [400]], aspect_ratios=[0.5, 1, 2], strides=[4, 8, 16, 32, 64]
        ),
        anchor_matcher=L(Matcher)(thresholds=[0.3, 0.7], labels=[0, -1, 1], allow_low_quality_matches=True),
        box2box_transform=L(Box2BoxTransform)(weights=[1, 1, 1, 1]),
        batch_size_per_image=256,
        positive_fraction=0.5,
        pre_nms_topk=(100, 40),
        post_nms_topk=(200, 120),
    ),
    roi_heads=L(M.StandardROIHeads)(
        num_classes=3,
        batch_size_per_image=64,
        positive_fraction=0.25,
        proposal_matcher=L(Matcher)(thresholds=[0.5], labels=[0, 1]),
        box_in_features=["p2", "p3", "p4", "p5"],
        box_pooler=L(ROIPooler)(output_size=5, **pooler),
        box_head=L(FastRCNNConvFCHead)(
            input_shape=ShapeSpec(channels=16, height=5, width=5), conv_dims=[16], fc_dims=[48]
        ),
        box_predictor=L(M.FastRCNNOutputLayers)(
            input_shape=ShapeSpec(channels=48),
            box2box_transform=L(Box2BoxTransform)(weights=(10, 10, 5, 5)),
            num_classes="${..num_classes}",
            test_score_thresh=0.1,
            test_topk_per_image=20,
        ),
        mask_in_features="${.box_in_features}",
        mask_pooler=L(ROIPooler)(output_size=6, **pooler),
        mask_head=L(MaskRCNNConvUpsampleHead)(
            input_shape=ShapeSpec(channels=16, height=6, width=6), num_classes="${..num_classes}", conv_dims=[16, 24]
        ),
    ),
    pixel_mean=[120, 110, 100],
    pixel_std=[60, 50, 70],
    input_format="RGB",
)
resize = L(T.ResizeShortestEdge)(short_edge_length=320, max_size=400)
dataloader = OmegaConf.create()
dataloader.test = dict(mapper=L(DatasetMapper)(augmentations=[resize], image_format="${model.input_format}"))
