# TridentNet, which is a C4 model. MMDetection's shared layers have one width.
_base_ = "mmdetection_thin.py"

model = dict(
    type="TridentFasterRCNN",
    backbone=dict(
        type="TridentResNet",
        base_channels=64,
        num_stages=3,
        strides=(1, 2, 2),
        dilations=(1, 1, 1),
        out_indices=(2,),
        num_branch=3,
        test_branch_idx=1,
        trident_dilations=(1, 2, 3),
    ),
    neck=None,
    rpn_head=dict(in_channels=1024, anchor_generator=dict(scales=[2, 4], strides=[16])),
    roi_head=dict(
        type="TridentRoIHead",
        num_branch=3,
        test_branch_idx=1,
        shared_head=dict(type="ResLayer", depth=50),
        bbox_roi_extractor=dict(out_channels=1024, featmap_strides=[16], roi_layer=dict(output_size=4)),
        bbox_head=dict(
            _delete_=True, type="BBoxHead", with_avg_pool=True, roi_feat_size=2, in_channels=2048, num_classes=3
        ),
        mask_head=None,
    ),
    test_cfg=dict(rpn=dict(nms_pre=100, max_per_img=40)),
)
test_dataloader = dict(
    dataset=dict(pipeline=[_base_.pipeline[0], dict(_base_.pipeline[1], scale=(200, 160)), _base_.pipeline[2]])
)
