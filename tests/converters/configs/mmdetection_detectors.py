# DetectoRS and SCNet.
_base_ = "mmdetection_thin.py"

net = dict(_base_.model.backbone, type="DetectoRS_ResNet", conv_cfg=dict(type="ConvAWS"))
switch = dict(sac=dict(type="SAC", use_deform=True), stage_with_sac=(False, False, False, True))
narrow = dict(num_convs=2, in_channels=16, conv_out_channels=16, conv_to_res=True)
pool = dict(_base_.extractor, roi_layer=dict(type="RoIAlign", output_size=10))
model = dict(
    type="SCNet",
    backbone=dict(net, output_img=True, **switch),
    neck=dict(type="RFP", rfp_steps=2, aspp_out_channels=4, rfp_backbone=dict(net, rfp_inplanes=16)),
    roi_head=dict(
        type="SCNetRoIHead",
        num_stages=3,
        stage_loss_weights=[1, 0.5, 0.25],
        bbox_head=[dict(stage, type="SCNetBBoxHead", num_shared_fcs=2) for stage in _base_.stages],
        mask_roi_extractor=pool,
        mask_head=dict(narrow, type="SCNetMaskHead"),
        semantic_roi_extractor=dict(pool, featmap_strides=[8]),
        semantic_head=dict(narrow, type="SCNetSemanticHead", num_ins=5, fusion_level=1),
        glbctx_head=dict(narrow, type="GlobalContextHead", num_classes=3),
        feat_relay_head=dict(type="FeatureRelayHead", in_channels=48, out_conv_channels=16, roi_feat_size=5),
    ),
)
