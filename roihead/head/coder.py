"""Between boxes and a regressor's deltas, in plain torch. The detections op decodes in the same way."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..ops.presets import Preset


class Coder(NamedTuple):
    """The fields of `Preset` of the same meaning. A module must annotate one, or TorchScript sees a plain tuple."""

    weights: tuple[float, float, float, float]
    means: tuple[float, float, float, float]
    max_log_scale: float
    clamp_both_signs: bool


def coder_of(preset: Preset) -> Coder:
    (a, b, c, d), (e, f, g, h) = map(float, preset.coder_weights), map(float, preset.coder_means)
    return Coder((a, b, c, d), (e, f, g, h), float(preset.max_log_scale), preset.clamp_both_signs)


def _row(values: tuple[float, float, float, float], like: Tensor) -> Tensor:
    return constants([values[0], values[1], values[2], values[3]], like)


def constants(values: list[float], like: Tensor) -> Tensor:
    """A vector filled on the device, since a copy from the host would sync, and break a CUDA graph."""
    return torch.cat([like.new_full([1], value) for value in values])


def encode(coder: Coder, references: Tensor, boxes: Tensor) -> Tensor:
    """[K, 4]: the deltas that lead from `references` to `boxes`."""
    reference_size, size = references[:, 2:] - references[:, :2], boxes[:, 2:] - boxes[:, :2]
    shift = (boxes[:, :2] + 0.5 * size) - (references[:, :2] + 0.5 * reference_size)
    offsets = torch.cat([shift / reference_size, torch.log(size / reference_size)], dim=1)
    return (offsets - _row(coder.means, offsets)) * _row(coder.weights, offsets)


def decode(coder: Coder, references: Tensor, deltas: Tensor, image_sizes: Tensor) -> Tensor:
    """[K, 4]: the boxes that `deltas` lead to, each clipped to its row of `image_sizes` [K, 2]."""
    offsets = deltas / _row(coder.weights, deltas) + _row(coder.means, deltas)
    size = references[:, 2:] - references[:, :2]
    centre = offsets[:, :2] * size + (references[:, :2] + 0.5 * size)
    log_scale = offsets[:, 2:].clamp(max=coder.max_log_scale)
    if coder.clamp_both_signs:
        log_scale = log_scale.clamp(min=-coder.max_log_scale)
    half = 0.5 * log_scale.exp() * size
    height, width = image_sizes[:, :1].float(), image_sizes[:, 1:].float()
    boxes = torch.cat([centre - half, centre + half], dim=1)
    return torch.minimum(boxes.clamp(min=0.0), torch.cat([width, height, width, height], dim=1))
