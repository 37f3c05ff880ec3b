dataloader:
  test:
    mapper:
      _target_: detectron2.data.DatasetMapper
      augmentations:
      - {_target_: detectron2.data.transforms.ResizeShortestEdge, max_size: 320, short_edge_length: 320}
      image_format: ${model.input_format}
model:
  _target_: detectron2.modeling.GeneralizedRCNN
  backbone:
    _target_: detectron2.modeling.SimpleFeaturePyramid
    in_feature: last_feat
    net:
      _target_: detectron2.modeling.ViT
      depth: 3
      embed_dim: 32
      img_size: 320
      norm_layer: !!python/object/apply:functools.partial
        args: [&id001 !!python/name:torch.nn.modules.normalization.LayerNorm '']
        state: !!python/tuple
        - *id001
        - !!python/tuple []
        - {eps: 1.0e-06}
        - null
      num_heads: 2
      use_rel_pos: true
      window_block_indexes: [0, 2]
      window_size: 6
    out_channels: 16
    scale_factors: [4.0, 2.0, 1.0, 0.5]
    square_pad: 320
    top_block: {_target_: detectron2.modeling.backbone.fpn.LastLevelMaxPool}
  input_format: RGB
  pixel_mean: [120, 110, 100]
  pixel_std: [60, 50, 70]
  proposal_generator:
    _target_: detectron2.modeling.proposal_generator.RPN
    anchor_generator:
      _target_: detectron2.modeling.anchor_generator.DefaultAnchorGenerator
      aspect_ratios: [0.5, 1, 2]
      sizes:
      - [24]
      - [50]
      - [100]
      - [200]
      - [400]
      strides: [4, 8, 16, 32, 64]
    anchor_matcher:
      _target_: detectron2.modeling.matcher.Matcher
      allow_low_quality_matches: true
      labels: [0, -1, 1]
      thresholds: [0.3, 0.7]
    batch_size_per_image: 256
    box2box_transform:
      _target_: detectron2.modeling.box_regression.Box2BoxTransform
      weights: [1, 1, 1, 1]
    head:
      _target_: detectron2.modeling.proposal_generator.StandardRPNHead
      conv_dims: [-1, -1]
      in_channels: 16
      num_anchors: 3
    in_features: [p2, p3, p4, p5, p6]
    positive_fraction: 0.5
    post_nms_topk: [200, 120]
    pre_nms_topk: [100, 40]
  roi_heads:
    _target_: detectron2.modeling.StandardROIHeads
    batch_size_per_image: 64
    box_head:
      _target_: detectron2.modeling.roi_heads.FastRCNNConvFCHead
      conv_dims: [16]
      conv_norm: LN
      fc_dims: [48]
      input_shape: !!python/object:detectron2.layers.shape_spec.ShapeSpec {channels: 16, height: 5, stride: null, width: 5}
    box_in_features: [p2, p3, p4, p5]
    box_pooler:
      _target_: detectron2.modeling.poolers.ROIPooler
      output_size: 5
      pooler_type: ROIAlignV2
      sampling_ratio: 0
      scales: [0.25, 0.125, 0.0625, 0.03125]
    box_predictor:
      _target_: detectron2.modeling.FastRCNNOutputLayers
      box2box_transform:
        _target_: detectron2.modeling.box_regression.Box2BoxTransform
        weights: [10, 10, 5, 5]
      input_shape: !!python/object:detectron2.layers.shape_spec.ShapeSpec {channels: 48, height: null, stride: null, width: null}
      num_classes: ${..num_classes}
      test_score_thresh: 0.1
      test_topk_per_image: 20
    mask_head:
      _target_: detectron2.modeling.roi_heads.MaskRCNNConvUpsampleHead
      conv_dims: [16, 24]
      conv_norm: LN
      input_shape: !!python/object:detectron2.layers.shape_spec.ShapeSpec {channels: 16, height: 6, stride: null, width: 6}
      num_classes: ${..num_classes}
    mask_in_features: ${.box_in_features}
    mask_pooler:
      _target_: detectron2.modeling.poolers.ROIPooler
      output_size: 6
      pooler_type: ROIAlignV2
      sampling_ratio: 0
      scales: [0.25, 0.125, 0.0625, 0.03125]
    num_classes: 3
    positive_fraction: 0.25
    proposal_matcher:
      _target_: detectron2.modeling.matcher.Matcher
      labels: [0, 1]
      thresholds: [0.5]
