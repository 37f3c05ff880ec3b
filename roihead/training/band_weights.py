"""Starts a model's first layer from the mix of bands that shows the objects best."""

import dataclasses
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from .._numbers import ceil_div
from ..detector import Detector
from ..head.box.oriented import enclosing_boxes
from .band_statistics import MEASURED_IMAGES
from .batches import Batches

# The ridge penalty makes nearly equal bands share their weight, and keeps their small differences from deciding the
# weights.
_RIDGE = 0.1


@torch.no_grad()
def weigh_bands(model: Detector, batches: Batches) -> None:
    """Rescales the input channels of the backbone's first convolution, in place, by the best mix of the bands.

    This applies only to a convolution with equal weights for every band, which sees only the bands' mean. Training
    would find the mix too, but slowly where most bands are noise.
    """
    layer = next((module for module in model.backbone.modules() if isinstance(module, nn.Conv2d)), None)
    if layer is None or layer.in_channels == 1:
        return
    takes_the_mean = (layer.weight == layer.weight[:, :1]).all()
    if takes_the_mean:
        mix = best_band_mix(_first_images(batches), torch.tensor(model.transform.image_std))
        if mix.isfinite().all():
            # The mean gives each band a weight of 1 / len(mix), which this replaces with the band's weight in the mix.
            layer.weight *= (len(mix) * mix).to(layer.weight)[:, None, None]


def _first_images(batches: Batches) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields the run's first training images with their upright boxes. Every process gets the same images."""
    batches = dataclasses.replace(batches, rank=0, world_size=1)  # a copy, so that no open file reaches the workers
    for step in range(ceil_div(MEASURED_IMAGES, batches.batch_size)):
        images, targets, _ = batches[step]
        for image, target in zip(images, targets, strict=True):
            yield image, enclosing_boxes(target["boxes"]) if batches.targets.oriented else target["boxes"]


def best_band_mix(images_and_boxes: Iterable[tuple[Tensor, Tensor]], std: Tensor) -> Tensor:
    """Returns the weights of the normalised bands whose sum best tells the pixels inside boxes from the others.

    The weights solve the ridge regression (covariance + ridge * I) @ mix = contrast. `covariance` is between the bands,
    and `contrast` is each band's covariance with being inside a box. The weights are then scaled so that the mixed
    image has a standard deviation of 1, and so that their sum is positive, which keeps bright areas bright.
    """
    covariances = []
    contrasts = []
    for image, boxes in images_and_boxes:
        is_inside = torch.zeros(image.shape[1:], dtype=torch.float64)
        for x1, y1, x2, y2 in boxes.clamp(min=0).round().int().tolist():
            is_inside[y1:y2, x1:x2] = 1
        values = image.flatten(1).double() / std[:, None]  # [bands, pixels]
        values -= values.mean(1, keepdim=True)
        covariances.append(values @ values.T / values.size(1))
        contrasts.append(values @ is_inside.flatten() / values.size(1))
    covariance = torch.stack(covariances).mean(0)
    contrast = torch.stack(contrasts).mean(0)
    mix: Tensor = torch.linalg.solve(covariance + _RIDGE * torch.eye(len(std)), contrast)
    return mix * mix.sum().sign() / (mix @ covariance @ mix).sqrt()
