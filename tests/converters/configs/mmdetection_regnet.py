# RegNet with deformable convolution v1, deformable pooling without weights for the bins, and Mask Scoring.
_base_ = "mmdetection_thin.py"

pool = dict(type="DeformRoIPoolPack", output_channels=16, deform_fc_channels=24)
model = dict(
    type="MaskScoringRCNN",
    backbone=dict(
        _delete_=True,
        type="RegNet",
        arch=dict(w0=16, wa=36, wm=2.4, group_w=8, depth=6, bot_mul=1.0),
        dcn=dict(type="DCN"),
        stage_with_dcn=(False, False, True, False),
    ),
    neck=dict(in_channels=[16, 40, 96, 224]),
    roi_head=dict(
        type="MaskScoringRoIHead",
        bbox_roi_extractor=dict(roi_layer=pool),
        mask_roi_extractor=dict(roi_layer=dict(output_size=14)),
        mask_iou_head=dict(type="MaskIoUHead", in_channels=16, conv_out_channels=8, fc_out_channels=24, num_classes=3),
    ),
)
