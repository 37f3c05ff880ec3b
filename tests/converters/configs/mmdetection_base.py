# A thin ResNet-50 with a box branch. It is common to versions 2 and 3, which prepare images differently.
extractor = dict(type="SingleRoIExtractor", out_channels=16, featmap_strides=[4, 8, 16, 32])
box_head = dict(type="Shared2FCBBoxHead", in_channels=16, roi_feat_size=5, fc_out_channels=48, num_classes=3)
mask_branch = dict(
    mask_roi_extractor=dict(extractor, roi_layer=dict(type="RoIAlign", output_size=6)),
    mask_head=dict(type="FCNMaskHead", num_convs=2, in_channels=16, conv_out_channels=24, num_classes=3),
)
stages = [
    dict(box_head, reg_class_agnostic=agnostic, bbox_coder=dict(type="DeltaXYWHBBoxCoder", target_stds=[s, s, t, t]))
    for s, t, agnostic in [(0.1, 0.2, False), (0.05, 0.1, True), (0.033, 0.067, False)]
]
model = dict(
    type="FasterRCNN",
    backbone=dict(type="ResNet", depth=50, base_channels=4, stem_channels=8, frozen_stages=1),
    neck=dict(type="FPN", in_channels=[16, 32, 64, 128], out_channels=16, num_outs=5),
    rpn_head=dict(
        type="RPNHead",
        in_channels=16,
        feat_channels=24,
        anchor_generator=dict(type="AnchorGenerator", scales=[6], ratios=[0.5, 1, 2], strides=[4, 8, 16, 32, 64]),
    ),
    roi_head=dict(
        type="StandardRoIHead",
        bbox_roi_extractor=dict(extractor, roi_layer=dict(type="RoIAlign", output_size=5)),
        bbox_head=box_head,
    ),
    train_cfg=None,
    test_cfg=dict(
        rpn=dict(nms_pre=40, max_per_img=120, min_bbox_size=0, nms=dict(type="nms", iou_threshold=0.7)),
        rcnn=dict(score_thr=0.1, max_per_img=20, mask_thr_binary=0.5, nms=dict(type="nms", iou_threshold=0.5)),
    ),
)
