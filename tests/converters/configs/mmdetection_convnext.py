# ConvNeXt, and a cascade with Seesaw's classifiers and normalised masks as for LVIS.
_base_ = "mmdetection_thin.py"

seesaw = dict(cls_predictor_cfg=dict(type="NormedLinear"), loss_cls=dict(type="SeesawLoss", num_classes=3))
model = dict(
    type="CascadeRCNN",
    backbone=dict(
        _delete_=True,
        type="mmpretrain.ConvNeXt",
        arch=dict(depths=[1, 2, 1, 1], channels=[16, 32, 64, 128]),
        out_indices=[0, 1, 2, 3],
        gap_before_final_norm=False,
    ),
    roi_head=dict(
        type="CascadeRoIHead",
        num_stages=3,
        stage_loss_weights=[1, 0.5, 0.25],
        bbox_head=[dict(stage, **seesaw) for stage in _base_.stages],
        mask_head=dict(predictor_cfg=dict(type="NormedConv2d", tempearture=5)),
    ),
    test_cfg=dict(rcnn=dict(score_thr=0.0001)),
)
