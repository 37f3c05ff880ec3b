# HRNet and Hybrid Task Cascade.
_base_ = "mmdetection_thin.py"


def stage(count):
    block, widths = "BASIC" if count > 1 else "BOTTLENECK", (4, 8, 12, 16)[:count]
    return dict(num_modules=1, num_branches=count, block=block, num_blocks=(1,) * count, num_channels=widths)


mask = dict(_base_.mask_branch.mask_head, type="HTCMaskHead", conv_out_channels=16)
pool = dict(_base_.extractor, roi_layer=dict(type="RoIAlign", output_size=10))
model = dict(
    type="HybridTaskCascade",
    backbone=dict(_delete_=True, type="HRNet", extra={f"stage{count}": stage(count) for count in (1, 2, 3, 4)}),
    neck=dict(type="HRFPN", in_channels=[4, 8, 12, 16]),
    roi_head=dict(
        type="HybridTaskCascadeRoIHead",
        num_stages=3,
        stage_loss_weights=[1, 0.5, 0.25],
        bbox_head=_base_.stages,
        mask_roi_extractor=pool,
        mask_head=[dict(mask, with_conv_res=False), mask, mask],
        semantic_roi_extractor=dict(pool, featmap_strides=[8]),
        semantic_head=dict(
            type="FusedSemanticHead", num_ins=5, fusion_level=1, num_convs=2, in_channels=16, conv_out_channels=16
        ),
    ),
)
