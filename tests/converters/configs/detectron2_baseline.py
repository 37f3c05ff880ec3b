# As the new baselines, on a RegNetY.
from detectron2.config import LazyCall as L
from detectron2.layers import NaiveSyncBatchNorm
from detectron2.modeling.backbone.regnet import RegNet, ResBottleneckBlock, SimpleStem

from .detectron2_lazy import dataloader, model

model.backbone.bottom_up = L(RegNet)(
    stem_class=SimpleStem,
    stem_width=8,
    block_class=ResBottleneckBlock,
    depth=6,
    w_a=36,
    w_0=16,
    w_m=2.4,
    group_width=8,
    se_ratio=0.25,
    norm="SyncBN",
    out_features=["s1", "s2", "s3", "s4"],
)
model.backbone.norm = "SyncBN"
model.roi_heads.box_head.conv_norm = model.roi_heads.mask_head.conv_norm = lambda c: NaiveSyncBatchNorm(
    c, stats_mode="N"
)
