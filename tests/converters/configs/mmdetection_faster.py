_base_ = "mmdetection_base.py"

norm = dict(type="GN", num_groups=2)
model = dict(
    data_preprocessor=dict(type="DetDataPreprocessor", mean=[120, 110, 100], std=[60, 50, 70], bgr_to_rgb=True),
    backbone=dict(depth=18, base_channels=16, norm_cfg=norm),
    neck=dict(start_level=1, num_outs=3, norm_cfg=norm),
    rpn_head=dict(
        num_convs=2,
        anchor_generator=dict(scales=[4, 7], ratios=[0.4, 1.5], strides=[8, 16, 32], center_offset=0.5),
    ),
    roi_head=dict(
        bbox_roi_extractor=dict(featmap_strides=[8, 16], finest_scale=40, roi_layer=dict(sampling_ratio=2)),
        bbox_head=dict(
            type="Shared4Conv1FCBBoxHead",
            conv_out_channels=8,
            norm_cfg=dict(type="BN"),
            bbox_coder=dict(
                type="DeltaXYWHBBoxCoder", target_means=[0.1, 0, 0, -0.1], target_stds=[0.1, 0.2, 0.2, 0.3]
            ),
        ),
    ),
    test_cfg=dict(rpn=dict(min_bbox_size=12), rcnn=dict(nms=dict(class_agnostic=True))),
)
pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="Resize", scale=(333, 250), keep_ratio=True),
    dict(type="PackDetInputs"),
]
test_dataloader = dict(dataset=dict(pipeline=pipeline))
