_base_ = "mmdetection_base.py"

model = dict(
    type="CascadeRCNN",
    roi_head=dict(
        type="CascadeRoIHead",
        num_stages=3,
        stage_loss_weights=[1, 0.5, 0.25],
        bbox_head={{_base_.stages}},
        mask_roi_extractor={{_base_.mask_branch.mask_roi_extractor}},
        mask_head={{_base_.mask_branch.mask_head}},
    ),
)
steps = [
    dict(type="Resize", keep_ratio=True),
    dict(type="RandomFlip"),
    dict(type="Normalize", mean=[120, 110, 100], std=[60, 50, 70], to_rgb=True),
    dict(type="Pad", size_divisor=32),
    dict(type="ImageToTensor", keys=["img"]),
    dict(type="Collect", keys=["img"]),
]
pipeline = [dict(type="LoadImageFromFile"), dict(type="MultiScaleFlipAug", img_scale=(400, 320), transforms=steps)]
data = dict(test=dict(pipeline=pipeline))
