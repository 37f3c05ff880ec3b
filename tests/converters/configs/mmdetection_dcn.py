# Deformable convolution v2 and pooling, GCNet's blocks, PAFPN, soft-NMS and another mask threshold.
_base_ = "mmdetection_thin.py"

context = dict(cfg=dict(type="ContextBlock", ratio=0.25), stages=(False, True, False, False), position="after_conv3")
pool = dict(type="ModulatedDeformRoIPoolPack", output_channels=16, deform_fc_channels=24)
model = dict(
    backbone=dict(
        dcn=dict(type="DCNv2", deform_groups=2), stage_with_dcn=(False, True, False, False), plugins=[context]
    ),
    neck=dict(type="PAFPN"),
    roi_head=dict(bbox_roi_extractor=dict(roi_layer=pool)),
    test_cfg=dict(rcnn=dict(mask_thr_binary=0.3, nms=dict(type="soft_nms"))),
)
