"""Small models and their inputs, made from a seed."""

import torch
from torch import nn

from roihead import RoIHead
from roihead.head import BoxLayers

from .cases import random_boxes


def small_head(**options):
    """Its predictor's weights are large enough for varied scores and boxes."""
    head = RoIHead(8, 4, (4, 8), **{"box_head": BoxLayers(8 * 49, 32), "detections_per_img": 20} | options)
    for layer in head.box_predictor.children():
        nn.init.normal_(layer.weight, std=1.0)
    return head.eval()


def head_inputs(counts=(30, 12), rows=30, size=(128, 160), device="cpu"):
    features = [torch.randn(len(counts), 8, size[0] // stride, size[1] // stride, device=device) for stride in (4, 8)]
    proposals = random_boxes(len(counts) * rows, *size, smallest=12).view(len(counts), rows, 4)
    sizes = torch.tensor([size] * len(counts), dtype=torch.int32)
    return features, proposals.to(device), torch.tensor(counts, dtype=torch.int32, device=device), sizes.to(device)


def random_targets(counts=(3, 2), size=(128, 160), classes=4):
    return [{"boxes": random_boxes(n, *size, smallest=20), "labels": torch.randint(1, classes, [n])} for n in counts]


def tiny_parts(num_classes=4):
    """Arguments for a torchvision R-CNN that runs in milliseconds, with no setting at its default."""
    from torchvision.models.detection.anchor_utils import AnchorGenerator
    from torchvision.models.detection.backbone_utils import BackboneWithFPN
    from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
    from torchvision.ops import MultiScaleRoIAlign

    body = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3, 2, 1))
    predictor = FastRCNNPredictor(32, num_classes)
    nn.init.normal_(predictor.cls_score.weight, std=3.0)
    return {
        "backbone": BackboneWithFPN(body, {"2": "fine", "3": "coarse"}, [8, 8], 8),
        "min_size": 96,
        "max_size": 150,
        "image_mean": [0.4, 0.5, 0.6],
        "image_std": [0.3, 0.2, 0.1],
        "rpn_anchor_generator": AnchorGenerator(((14,), (30,), (60,)), ((0.6, 1.0),) * 3),
        "rpn_pre_nms_top_n_train": 70,
        "rpn_post_nms_top_n_train": 60,
        "rpn_pre_nms_top_n_test": 50,
        "rpn_post_nms_top_n_test": 40,
        "rpn_nms_thresh": 0.6,
        "rpn_fg_iou_thresh": 0.6,
        "rpn_bg_iou_thresh": 0.25,
        "box_roi_pool": MultiScaleRoIAlign(["fine", "coarse"], (3, 4), 3, canonical_scale=40, canonical_level=3),
        "box_head": TwoMLPHead(8 * 12, 32),
        "box_predictor": predictor,
        "box_score_thresh": 0.1,
        "box_nms_thresh": 0.4,
        "box_detections_per_img": 25,
        "box_fg_iou_thresh": 0.45,
        "box_bg_iou_thresh": 0.35,
        "bbox_reg_weights": (8.0, 9.0, 4.0, 3.0),
    }


def tiny_detector(**options):
    from torchvision.models.detection import FasterRCNN

    torch.manual_seed(0)
    model = FasterRCNN(**tiny_parts() | options)
    nn.init.normal_(model.rpn.head.cls_logits.weight, std=30.0)
    return model.eval()


def take_every_box(model):
    """Makes a torchvision model's samplers large enough that nothing is left to chance."""
    for stage in (model.rpn, model.roi_heads):
        stage.fg_bg_sampler.batch_size_per_image = 10**7
    return model


def random_images(*sizes):
    return [torch.rand(3, *size) for size in sizes]
