# A feature pyramid grid, and precomputed proposals.
_base_ = "mmdetection_thin.py"

link = dict(type="conv", kernel_size=1, order=("act", "conv", "norm"), inplace=False)
normed = dict(link, norm_cfg=dict(type="BN"))
model = dict(
    type="FastRCNN",
    data_preprocessor=dict(pad_size_divisor=64),
    neck=dict(
        type="FPG",
        inter_channels=8,
        stack_times=3,
        paths=["bu"] * 3,
        skip_inds=[(0, 1), (0,), (), (), ()],
        same_up_trans=dict(normed, kernel_size=3, stride=2, padding=1),
        across_lateral_trans=normed,
        across_skip_trans=normed,
        across_down_trans=dict(normed, type="interpolation_conv", kernel_size=3, mode="nearest"),
        output_trans=dict(link, type="last_conv", kernel_size=3),
    ),
)
del _base_.model["rpn_head"]
