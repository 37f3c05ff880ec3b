from functools import partial

from detectron2.config import LazyCall as L
from detectron2.modeling import SimpleFeaturePyramid, ViT
from torch import nn

from .detectron2_lazy import dataloader, model

model.backbone = L(SimpleFeaturePyramid)(
    net=L(ViT)(
        img_size=320,
        embed_dim=32,
        depth=3,
        num_heads=2,
        window_size=6,
        window_block_indexes=[0, 2],
        use_rel_pos=True,
        norm_layer=partial(nn.LayerNorm, eps=1e-6),
    ),
    in_feature="last_feat",
    out_channels=16,
    scale_factors=(4.0, 2.0, 1.0, 0.5),
    top_block=model.backbone.top_block,
    square_pad=320,
)
model.roi_heads.box_head.conv_norm = model.roi_heads.mask_head.conv_norm = "LN"
dataloader.test.mapper.augmentations[0].max_size = 320
