_BASE_: ./detectron2_base.yaml
MODEL: {MASK_ON: True}
