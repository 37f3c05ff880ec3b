# Res2Net, Libra's neck and Double-Head.
_base_ = "mmdetection_thin.py"

model = dict(
    backbone=dict(type="Res2Net", base_width=3),
    neck=[_base_.model.neck, dict(type="BFP", in_channels=16, num_levels=5, refine_type="non_local")],
    roi_head=dict(
        type="DoubleHeadRoIHead",
        reg_roi_scale_factor=1.3,
        bbox_head=dict(type="DoubleConvFCBBoxHead", num_convs=1, num_fcs=2, conv_out_channels=32),
    ),
)
