"""Small models and their inputs, made from a seed."""

import torch
from torch import nn

from roihead import RoIHead
from roihead.head import BoxLayers, BoxPredictor, CascadeStage, KeypointLayers, MaskLayers, MaskPredictor, Samples
from roihead.ops import PyramidRoIAlign

from .op_inputs.tensors import random_boxes


def small_head(**options):
    """Returns a head whose predictor has weights large enough for varied scores and boxes."""
    head = RoIHead(8, 4, (4, 8), **{"box_head": BoxLayers(8 * 49, 32), "detections_per_img": 20} | options)
    for layer in head.box_predictor.children():
        nn.init.normal_(layer.weight, std=1.0)
    return head.eval()


def head_inputs(counts=(30, 12), rows=30, size=(128, 160), device="cpu"):
    features = [torch.randn(len(counts), 8, size[0] // stride, size[1] // stride, device=device) for stride in (4, 8)]
    proposals = random_boxes(len(counts) * rows, *size, smallest=12).view(len(counts), rows, 4)
    sizes = torch.tensor([size] * len(counts), dtype=torch.int32)
    return features, proposals.to(device), torch.tensor(counts, dtype=torch.int32, device=device), sizes.to(device)


def random_targets(counts=(3, 2), size=(128, 160), classes=4, keypoints=3):
    def target(count):
        boxes = random_boxes(count, *size, smallest=20)
        points = (
            boxes[:, None, :2] + (torch.rand(count, keypoints, 2) * 1.2 - 0.1) * (boxes[:, 2:] - boxes[:, :2])[:, None]
        )
        return {
            "boxes": boxes,
            "labels": torch.randint(1, classes, [count]),
            "masks": (torch.rand(count, *size) < torch.linspace(0, 1, size[1])).to(torch.uint8),
            "keypoints": torch.cat([points, torch.randint(3, (count, keypoints, 1))], dim=2),
            "size": torch.rand(count, 2),
        }

    return [target(count) for count in counts]


def tiny_parts(num_classes=4):
    """Returns arguments for a torchvision R-CNN that runs in milliseconds, with no setting at its default."""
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


def tiny_detector(kind=None, **options):
    from torchvision.models.detection import FasterRCNN

    torch.manual_seed(0)
    model = (kind or FasterRCNN)(**tiny_parts() | options)
    nn.init.normal_(model.rpn.head.cls_logits.weight, std=30.0)
    return model.eval()


def take_every_box(model):
    """Makes a torchvision model's samplers large enough that nothing is left to chance."""
    for stage in (model.rpn, model.roi_heads):
        stage.fg_bg_sampler.batch_size_per_image = 10**7
    return model


def random_images(*sizes):
    return [torch.rand(3, *size) for size in sizes]


def to_device(targets, device):
    return [{name: value.to(device) for name, value in target.items()} for target in targets]


class SizeBranch(nn.Module):
    """A custom branch in the short form, which regresses two numbers for each object."""

    def __init__(self):
        super().__init__()
        self.pool = PyramidRoIAlign(2, (4, 8))
        self.linear = nn.Linear(32, 2)

    def forward(self, features: list[torch.Tensor], boxes, image_index, labels):
        return self.linear(self.pool(features, boxes, image_index).flatten(1))

    def loss(self, outputs, targets, samples: Samples):
        return ((outputs - targets).square().sum(1) * samples.weights).mean()


def step(head, inputs, targets, seed=0):
    """Returns the losses, and the gradients of the features and the parameters."""
    torch.manual_seed(seed)
    features = [level.detach().requires_grad_() for level in inputs[0]]
    losses = head(features, *inputs[1:], targets)
    return losses, torch.autograd.grad(sum(losses.values()), [*features, *head.parameters()], materialize_grads=False)


class TinyBody(nn.Module):
    """Maps at the strides 2, 4 and 8, as a list. Its subclasses have other containers."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv2d(width, 6, 3, 2, 1) for width in (3, 6, 6))

    def maps(self, x):
        a = self.layers[0](x).relu()
        b = self.layers[1](a).relu()
        return [a, b, self.layers[2](b)]

    def forward(self, x):
        return self.maps(x)


class TupleBody(TinyBody):
    def forward(self, x):
        _, b, c = self.maps(x)
        return c, b


class DictBody(TinyBody):
    def forward(self, x):
        _, b, c = self.maps(x)
        return {"fine": b, "coarse": c}


class OneMapBody(TinyBody):
    def forward(self, x):
        return self.maps(x)[2]


def built_detector(body=TinyBody, **options):
    """Returns a Mask R-CNN from `build_detector` that runs in milliseconds."""
    from roihead import build_detector

    torch.manual_seed(0)
    parts = {
        "box_head": BoxLayers(8 * 49, 16),
        "mask_head": MaskLayers(8, 8, 1),
        "mask_predictor": MaskPredictor(8, 4, 8),
    }
    sizes = {"min_size": 64, "max_size": 100, "proposals": (40, 30), "detections_per_img": 10}
    model = build_detector(body(), 4, width=8, **parts | sizes | options)
    for layer in (model.rpn.head.cls_logits, model.roi_heads.box_predictor.cls_score):
        nn.init.normal_(layer.weight, std=5.0)
    return model


def full_head(**options):
    """Returns a small head with every kind of branch."""
    stages = [
        CascadeStage(BoxLayers(8 * 49, 16), BoxPredictor(16, 4, class_agnostic=agnostic), iou, (20.0, 20.0, 10.0, 10.0))
        for iou, agnostic in ((0.6, False), (0.7, True))
    ]
    parts = {
        "cascade": stages,
        "mask_pool": PyramidRoIAlign(4, (4, 8)),
        "mask_head": MaskLayers(8, 8, 1),
        "mask_predictor": MaskPredictor(8, 4, 8),
        "num_keypoints": 3,
        "keypoint_pool": PyramidRoIAlign(3, (4, 8)),
        "keypoint_head": KeypointLayers(8, 8, 1),
        "branches": {"size": SizeBranch()},
    }
    return small_head(**parts | options)


def _instance_parts(name):
    from torchvision.ops import MultiScaleRoIAlign

    return {f"{name}_roi_pool": MultiScaleRoIAlign(["fine", "coarse"], 5, 2, canonical_scale=40, canonical_level=3)}


def tiny_mask_detector(**options):
    from torchvision.models.detection.mask_rcnn import MaskRCNN, MaskRCNNHeads, MaskRCNNPredictor

    torch.manual_seed(0)
    parts = {"mask_head": MaskRCNNHeads(8, [8], 1, nn.BatchNorm2d), "mask_predictor": MaskRCNNPredictor(8, 8, 4)}
    return tiny_detector(MaskRCNN, **_instance_parts("mask") | parts | options)


def tiny_keypoint_detector(**options):
    from torchvision.models.detection.keypoint_rcnn import KeypointRCNN, KeypointRCNNHeads, KeypointRCNNPredictor

    torch.manual_seed(0)
    parts = {"keypoint_head": KeypointRCNNHeads(8, [8]), "keypoint_predictor": KeypointRCNNPredictor(8, 3)}
    return tiny_detector(KeypointRCNN, **_instance_parts("keypoint") | parts | options)
