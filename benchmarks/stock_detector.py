"""A detector shaped like torchvision's Faster R-CNN v2, on a ResNet-18, and the recipe that fine-tunes it on BCCD."""

import runpy
from pathlib import Path

import torch
from torch import nn
from torchvision.models import resnet18
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNConvFCHead
from torchvision.models.detection.rpn import RPNHead
from torchvision.ops import FrozenBatchNorm2d
from tqdm import trange

import roihead

from .paths import ROOT

STEPS = 310
_CHANNELS = 256
_BATCH = 2
_SHARE_THAT_LEARNS_STATISTICS = 0.75  # a batch is small, so the last steps use BatchNorm as inference does


def stock_detector() -> FasterRCNN:
    """Returns the untrained model. It has v2's pyramid, RPN and box head, and 1,000 proposals."""
    layers = {f"layer{level + 1}": str(level) for level in range(4)}
    body = resnet18(norm_layer=FrozenBatchNorm2d)
    return FasterRCNN(
        BackboneWithFPN(body, layers, [64, 128, 256, 512], _CHANNELS, norm_layer=nn.BatchNorm2d),
        num_classes=4,
        min_size=240,
        max_size=320,
        rpn_head=RPNHead(_CHANNELS, num_anchors=3, conv_depth=2),
        box_head=FastRCNNConvFCHead((_CHANNELS, 7, 7), [_CHANNELS] * 4, [1024], norm_layer=nn.BatchNorm2d),
        # The rest only makes training cheaper.
        rpn_pre_nms_top_n_train=500,
        rpn_post_nms_top_n_train=300,
        box_batch_size_per_image=64,
    )


def fine_tune(data: Path, checkpoint: Path, steps: int = STEPS) -> None:
    """Trains the model from an ImageNet backbone, and writes a checkpoint that `stock_detector()` can load.

    It is a plain loop, since `roihead train` validates ten times, and at 1,000 proposals that takes longer than this.
    """
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    torch.manual_seed(0)
    source = stock_detector()
    imagenet = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    source.backbone.body.load_state_dict({key: imagenet[key] for key in source.backbone.body.state_dict()})
    model = roihead.convert(source).to(memory_format=torch.channels_last).train()
    examples = runpy.run_path(str(ROOT / "examples" / "coco_folder.py"))["CocoFolder"](data, "train")
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-4, total_steps=steps, pct_start=max(0.1, 2 / steps))
    for step in trange(steps, mininterval=10):
        if step == int(_SHARE_THAT_LEARNS_STATISTICS * steps):
            for layer in model.modules():
                if isinstance(layer, nn.BatchNorm2d):
                    layer.eval()
        batch = [examples.shuffled_example(step * _BATCH + place, ()) for place in range(_BATCH)]
        with torch.autocast("cpu", torch.bfloat16, enabled=torch.cpu._is_avx512_bf16_supported()):
            losses = model([image for image, _ in batch], [target for _, target in batch])
        optimiser.zero_grad()
        torch.stack(list(losses.values())).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 5.0, error_if_nonfinite=True)
        optimiser.step()
        schedule.step()
    draft = checkpoint.with_suffix(".draft")
    torch.save({"model": model.state_dict(), "class_names": examples.class_names, "frozen_norm_eps": 1e-5}, draft)
    draft.replace(checkpoint)
