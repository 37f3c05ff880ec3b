_BASE_: detectron2_base.yaml
MODEL:
  PROPOSAL_GENERATOR: {NAME: RRPN}
  ANCHOR_GENERATOR:
    NAME: RotatedAnchorGenerator
    ANGLES: [[-60, 0, 45]]
  RPN:
    BBOX_REG_WEIGHTS: (1, 1, 1, 1, 2)
  ROI_HEADS: {NAME: RROIHeads}
  ROI_BOX_HEAD:
    POOLER_TYPE: ROIAlignRotated
    BBOX_REG_WEIGHTS: (10, 10, 5, 5, 8)
