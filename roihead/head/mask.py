"""The mask branch: its default layers, its targets and its loss."""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..ops import mask_targets
from .box import at_least_fp32, at_most_last
from .probe import probe
from .sampling import Samples


def kaiming_init(module: nn.Module) -> None:
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d) and layer.bias is not None:
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
            nn.init.zeros_(layer.bias)


class MaskLayers(nn.Sequential):
    """3 by 3 convolutions, named as in torchvision: [N, C, H, W] to [N, width, H, W]."""

    def __init__(self, in_channels: int, width: int = 256, depth: int = 4) -> None:
        inputs = [in_channels] + [width] * (depth - 1)
        super().__init__(
            *(nn.Sequential(nn.Conv2d(size, width, 3, padding=1), nn.ReLU(inplace=True)) for size in inputs)
        )
        kaiming_init(self)


class MaskPredictor(nn.Sequential):
    """[N, C, H, W] to logits [N, num_classes, 2H, 2W]. With `num_classes` 1, one mask serves every class."""

    def __init__(self, in_channels: int, num_classes: int, width: int = 256) -> None:
        layers: OrderedDict[str, nn.Module] = OrderedDict(
            conv5_mask=nn.ConvTranspose2d(in_channels, width, 2, stride=2),
            relu=nn.ReLU(inplace=True),
            mask_fcn_logits=nn.Conv2d(width, num_classes, 1),
        )
        super().__init__(layers)
        kaiming_init(self)


def complete_mask(
    pool: nn.Module,
    head: nn.Module | None,
    predictor: nn.Module | None,
    channels: int,
    classes: int,
    background_last: bool,
) -> tuple[nn.Module, nn.Module]:
    """As `complete_box`. A last background needs no mask."""
    if head is None:
        head = MaskLayers(probe(pool, [], channels).size(1))
    if predictor is None:
        predictor = MaskPredictor(probe(pool, [head], channels).size(1), classes - background_last)
    if (masks := probe(pool, [head, predictor], channels).size(1)) not in (1, classes, classes - background_last):
        raise ValueError(f"mask_predictor gives {masks} masks, but must give 1, or {classes} for the classes")
    return head, predictor


def own_class(logits: Tensor, labels: Tensor) -> Tensor:
    """From [N, classes, M, M] to each row's [N, M, M] for its label, in at least fp32."""
    channel = at_most_last(labels.long(), logits.size(1))[:, None, None, None]
    return at_least_fp32(logits.gather(1, channel.expand(-1, 1, logits.size(2), logits.size(3)))[:, 0])


def crop_targets(
    targets: list[dict[str, Tensor]], samples: Samples, size: tuple[int, int], aligned: bool, binary: bool
) -> Tensor:
    """[S, M, M]: each sample's object's mask within its box. Images' masks differ in size, so each takes a call."""
    crops = samples.boxes.new_zeros(samples.boxes.size(0), size[0], size[1])
    images: list[int] = torch.where(samples.gt_index >= 0, samples.image_index, -1).tolist()
    for image, target in enumerate(targets):
        if image in images:
            start = images.index(image)
            end = start + images.count(image)
            masks = target["masks"] if target["masks"].dtype == torch.bool else target["masks"].to(torch.uint8)
            crops[start:end] = mask_targets(masks, samples.boxes[start:end], samples.gt_index[start:end], size, aligned)
    return (crops >= 0.5).float() if binary else crops


class MaskLoss(nn.Module):
    """The mean binary cross entropy of logits and targets [S, M, M]."""

    def forward(self, logits: Tensor, targets: Tensor, samples: Samples) -> Tensor:
        losses = functional.binary_cross_entropy_with_logits(logits, targets.to(logits.dtype), reduction="none")
        return (losses.mean([1, 2]) * samples.weights).mean()
