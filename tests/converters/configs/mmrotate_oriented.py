# Oriented R-CNN in MMRotate 0.3.
_base_ = "mmdetection_base.py"

layer = dict(_delete_=True, type="RoIAlignRotated", out_size=5, sample_num=2, clockwise=True)
midpoints = dict(type="MidpointOffsetCoder", angle_range="le90", target_stds=[1, 1, 1, 1, 0.5, 0.4])
coder = dict(
    type="DeltaXYWHAOBBoxCoder", angle_range="le90", edge_swap=True, proj_xy=True, target_stds=[0.1, 0.1, 0.2, 0.2, 0.3]
)
model = dict(
    type="OrientedRCNN",
    rpn_head=dict(type="OrientedRPNHead", version="le90", bbox_coder=midpoints),
    roi_head=dict(
        type="OrientedStandardRoIHead",
        bbox_roi_extractor=dict(type="RotatedSingleRoIExtractor", roi_layer=layer),
        bbox_head=dict(type="RotatedShared2FCBBoxHead", bbox_coder=coder, reg_class_agnostic=True),
    ),
    test_cfg=dict(rcnn=dict(nms=dict(_delete_=True, iou_thr=0.1))),
)
steps = [
    dict(type="RResize"),
    dict(type="Normalize", mean=[120, 110, 100], std=[60, 50, 70]),
    dict(type="Pad", size_divisor=32),
    dict(type="DefaultFormatBundle"),
    dict(type="Collect", keys=["img"]),
]
pipeline = [dict(type="LoadImageFromFile"), dict(type="MultiScaleFlipAug", img_scale=(400, 400), transforms=steps)]
data = dict(test=dict(pipeline=pipeline))
