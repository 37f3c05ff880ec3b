"""Between boxes and a regressor's deltas."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from ...ops import encode_boxes
from ...ops.presets import TORCHVISION, Preset


class BoxCoder(nn.Module):
    """Faster R-CNN's shifts and log scales, with the preset's weights, means and limits. Subclass it for others.

    Attributes:
        width: how many deltas the predictor gives for one box.
        box_width: how many numbers a box has, in proposals, targets and detections. With other than 4, also override
            `clip` and `has_size`, and give the head your own poolers, matcher and suppression.
    """

    def __init__(self, preset: Preset = TORCHVISION, *, width: int = 4, box_width: int = 4) -> None:
        super().__init__()
        (a, b, c, d), (e, f, g, h) = map(float, preset.coder_weights), map(float, preset.coder_means)
        self.weights, self.means = (a, b, c, d), (e, f, g, h)
        self.max_log_scale = float(preset.max_log_scale)
        self.clamp_both_signs = preset.clamp_both_signs
        self.width, self.box_width = width, box_width
        if type(self) is BoxCoder:
            self.is_stock = True  # see "Note: markers" in stage.py

    def encode(self, references: Tensor, boxes: Tensor) -> Tensor:
        """[K, width]: the deltas that lead from `references` to `boxes`, both [K, box_width]."""
        return encode_boxes(references, boxes, self.weights, self.means)

    def decode(self, references: Tensor, deltas: Tensor) -> Tensor:
        """[K, box_width]: the boxes that `deltas` [K, width] lead to from `references`."""
        offsets = deltas / _four(self.weights, deltas) + _four(self.means, deltas)
        size = references[:, 2:] - references[:, :2]
        centre = offsets[:, :2] * size + (references[:, :2] + 0.5 * size)
        log_scale = offsets[:, 2:].clamp(max=self.max_log_scale)
        if self.clamp_both_signs:
            log_scale = log_scale.clamp(min=-self.max_log_scale)
        half = 0.5 * log_scale.exp() * size
        return torch.cat([centre - half, centre + half], dim=1)

    def _replace(self, **changes: Any) -> "BoxCoder":
        """A changed copy, as of the named tuple that a coder once was."""
        changed = copy.deepcopy(self)
        vars(changed).update(changes)
        return changed

    def clip(self, boxes: Tensor, image_sizes: Tensor) -> Tensor:
        """Each of `boxes` within its row of `image_sizes` [K, 2], for a cascade's next stage."""
        height, width = image_sizes[:, :1].float(), image_sizes[:, 1:].float()
        return torch.minimum(boxes.clamp(min=0.0), torch.cat([width, height, width, height], dim=1))

    def has_size(self, boxes: Tensor) -> Tensor:
        """[K] bool: which of `boxes` can be trained on."""
        return (boxes[:, 2:4] > boxes[:, :2]).all(1)


def constants(values: list[float], like: Tensor) -> Tensor:
    """A vector filled on the device, since a copy from the host would sync, and break a CUDA graph."""
    return torch.cat([like.new_full([1], value) for value in values])


def _four(values: tuple[float, float, float, float], like: Tensor) -> Tensor:
    """`constants` without a loop, which ONNX would keep from a script."""
    one = like.new_ones([1])
    return torch.cat([one * values[0], one * values[1], one * values[2], one * values[3]])
