# DC5 with deformable convolutions and a sigmoid classifier.
_BASE_: detectron2_base.yaml
MODEL:
  BACKBONE: {NAME: build_resnet_backbone}
  RESNETS: {OUT_FEATURES: [res5], RES5_DILATION: 2, DEFORM_ON_PER_STAGE: [False, True, False, True]}
  ANCHOR_GENERATOR: {SIZES: [[50, 100, 200]]}
  RPN: {IN_FEATURES: [res5], PRE_NMS_TOPK_TEST: 200}
  ROI_HEADS: {IN_FEATURES: [res5]}
  ROI_BOX_HEAD: {USE_SIGMOID_CE: True, BBOX_REG_LOSS_TYPE: giou, BBOX_REG_LOSS_WEIGHT: 10.0}
