# ResNeSt and PointRend.
_base_ = "mmdetection_thin.py"

model = dict(
    type="PointRend",
    backbone=dict(type="ResNeSt"),
    roi_head=dict(
        type="PointRendRoIHead",
        mask_roi_extractor=dict(type="GenericRoIExtractor", featmap_strides=[4], roi_layer=dict(type="SimpleRoIAlign")),
        mask_head=dict(type="CoarseMaskHead", num_convs=0, roi_feat_size=6, conv_out_channels=16, fc_out_channels=32),
        point_head=dict(type="MaskPointHead", in_channels=16, fc_channels=24, num_classes=3),
    ),
    test_cfg=dict(rcnn=dict(subdivision_steps=4, subdivision_num_points=144, scale_factor=2)),
)
