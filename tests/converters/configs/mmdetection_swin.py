# Swin, and a normalised sigmoid classifier as for V3Det.
_base_ = "mmdetection_thin.py"

model = dict(
    backbone=dict(_delete_=True, type="SwinTransformer", embed_dims=16, depths=[2, 1, 1, 2], num_heads=[1, 2, 2, 4]),
    roi_head=dict(
        bbox_head=dict(
            cls_predictor_cfg=dict(type="NormedLinear", tempearture=10),
            loss_cls=dict(type="CrossEntropyCustomLoss", use_sigmoid=True, num_classes=3),
        )
    ),
)
