_base_ = ["./mmdetection_mask.py"]

model = dict(
    type="CascadeRCNN",
    data_preprocessor=dict(mean=[120, 110, 100], std=[60, 50, 70], bgr_to_rgb=True),
    backbone=dict(type="ResNeXt", style="pytorch", groups=4, base_width=2),
    roi_head=dict(type="CascadeRoIHead", num_stages=3, stage_loss_weights=[1, 0.5, 0.25], bbox_head=_base_.stages),
)
