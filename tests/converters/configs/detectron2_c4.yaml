# C4 with masks, on images that keep their size.
_BASE_: detectron2_base.yaml
INPUT: {MIN_SIZE_TEST: 0}
MODEL:
  MASK_ON: True
  BACKBONE: {NAME: build_resnet_backbone}
  RESNETS: {OUT_FEATURES: [res4]}
  ANCHOR_GENERATOR: {SIZES: [[50, 100, 200]]}
  RPN: {IN_FEATURES: [res4], PRE_NMS_TOPK_TEST: 200}
  ROI_HEADS: {NAME: Res5ROIHeads, IN_FEATURES: [res4]}
  ROI_BOX_HEAD: {POOLER_RESOLUTION: 10}
  ROI_MASK_HEAD: {NUM_CONV: 0}
