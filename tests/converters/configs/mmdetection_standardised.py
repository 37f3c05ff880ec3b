# Weight standardisation, generalised attention and GRoIE.
_base_ = "mmdetection_thin.py"

style = dict(conv_cfg=dict(type="ConvWS"), norm_cfg=dict(type="GN", num_groups=2))
attention = dict(type="GeneralizedAttention", num_heads=2)
plugins = [
    dict(cfg=dict(attention, attention_type="0010"), stages=(False, True, False, False), position="after_conv2"),
    dict(cfg=dict(attention, attention_type="1111"), stages=(False, False, False, True), position="after_conv2"),
]
every_level = dict(
    type="GenericRoIExtractor",
    pre_cfg=dict(type="ConvModule", in_channels=16, out_channels=16, kernel_size=3, padding=1),
    post_cfg=dict(attention, in_channels=16, num_heads=3, attention_type="0100"),
)
model = dict(
    backbone=dict(style, plugins=plugins),
    neck=style,
    roi_head=dict(bbox_roi_extractor=every_level, mask_head=style),
)
