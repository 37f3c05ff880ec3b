_base_ = "mmdetection_base.py"

model = dict(
    type="MaskRCNN",
    data_preprocessor=dict(type="DetDataPreprocessor", mean=[104, 116, 124], std=[1, 1, 1], pad_size_divisor=32),
    backbone=dict(style="caffe", norm_cfg=dict(type="BN", requires_grad=False)),
    roi_head=_base_.mask_branch,
)
pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="Resize", scale=(400, 320), keep_ratio=True),
    dict(type="PackDetInputs"),
]
test_dataloader = dict(dataset=dict(pipeline=pipeline, metainfo=dict(classes=("red", "white", "platelet"))))
