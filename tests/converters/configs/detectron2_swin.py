# As ViTDet's cascades on Swin.
from detectron2.config import LazyCall as L
from detectron2.modeling import SwinTransformer
from detectron2.modeling.roi_heads import CascadeROIHeads

from .detectron2_lazy import dataloader, model

model.backbone.bottom_up = L(SwinTransformer)(embed_dim=8, depths=[2, 1, 1, 1], num_heads=[1, 2, 2, 4], window_size=4)
model.backbone.update(in_features=("p0", "p1", "p2", "p3"), norm="LN")
heads = model.roi_heads
heads.box_predictor.update(cls_agnostic_bbox_reg=True, num_classes=3)
for key in ("box_head", "box_predictor", "proposal_matcher"):
    heads[f"{key}s"] = [heads.pop(key)] * 2
heads._target_ = CascadeROIHeads
heads.box_predictors[1].box2box_transform.weights = (20, 20, 10, 10)
