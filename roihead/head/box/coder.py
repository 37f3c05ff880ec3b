"""Converts between boxes and a regressor's deltas, and picks the NMS op that suits those boxes."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...ops import Detections, encode_boxes, multiclass_nms, select_detections
from ...ops.presets import TORCHVISION, Preset
from .suppression import Limits


class BoxPredictions(NamedTuple):
    """The last box stage's results for the N real proposals of a batch."""

    rois: Tensor  # [N, 4]: the boxes that the stage pooled
    padded_rois: Tensor  # [B, R, 4]: the same boxes, each in its proposal's slot
    position: Tensor  # [B, R] int64: each slot's row among the N, so `values[position]` pads [N, ...] to [B, R, ...]
    roi_features: Tensor  # [N, ...]: the box head's output or, in a cascade, the last stage's pooled features
    logits: Tensor  # [N, num_classes]
    deltas: Tensor  # [N, width * num_classes] or [N, width]
    are_log_scores: bool  # whether `logits` hold the logarithms of a cascade's mean scores


class BoxCoder(nn.Module):
    """Encodes boxes as Faster R-CNN's shifts and log scales, with the preset's weights, means and limits.

    Subclass it for other deltas.

    Attributes:
        width: how many deltas the predictor gives for one box.
        box_width: how many numbers a box has, in proposals, targets and detections. If a box does not have 4 numbers,
            also override `clip` and `has_size`, and give the head custom poolers, a matcher and a suppression.
        has_fused_nms: whether `nms_from_logits` decodes as this coder does. It is False for every subclass.
        is_oriented: whether the boxes are rotated.
    """

    __constants__ = ("has_fused_nms", "is_oriented")  # see "Note: conditions in TorchScript" in stage.py

    def __init__(self, preset: Preset = TORCHVISION, *, width: int = 4, box_width: int = 4) -> None:
        super().__init__()
        self.weights = _four_floats(preset.coder_weights)
        self.means = _four_floats(preset.coder_means)
        self.max_log_scale = float(preset.max_log_scale)
        self.clamp_both_signs = preset.clamp_both_signs
        self.width = width
        self.box_width = box_width
        self.has_fused_nms = type(self) is BoxCoder
        self.is_oriented = False

    def encode(self, references: Tensor, boxes: Tensor) -> Tensor:
        """Returns the deltas [K, width] that lead from `references` to `boxes`, both [K, box_width]."""
        return encode_boxes(references, boxes, self.weights, self.means)

    def decode(self, references: Tensor, deltas: Tensor) -> Tensor:
        """Returns the boxes [K, box_width] that `deltas` [K, width] lead to from `references`."""
        offsets = deltas / _vector_of_four(self.weights, deltas) + _vector_of_four(self.means, deltas)
        size = references[:, 2:] - references[:, :2]
        centre = offsets[:, :2] * size + (references[:, :2] + 0.5 * size)
        log_scale = offsets[:, 2:].clamp(max=self.max_log_scale)
        if self.clamp_both_signs:
            log_scale = log_scale.clamp(min=-self.max_log_scale)
        half_size = 0.5 * log_scale.exp() * size
        return torch.cat([centre - half_size, centre + half_size], dim=1)

    def clip(self, boxes: Tensor, image_sizes: Tensor) -> Tensor:
        """Clips each of `boxes` to its row of `image_sizes` [K, 2], for a cascade's next stage."""
        height = image_sizes[:, :1].float()
        width = image_sizes[:, 1:].float()
        return torch.minimum(boxes.clamp(min=0.0), torch.cat([width, height, width, height], dim=1))

    def has_size(self, boxes: Tensor) -> Tensor:
        """Returns [K] bool: which of `boxes` have a width and a height, and so can be trained on."""
        return (boxes[:, 2:4] > boxes[:, :2]).all(1)

    def decode_all_classes(self, predictions: BoxPredictions) -> Tensor:
        """Returns each proposal's unclipped box for each class, as [B, R, num_classes or 1, box_width]."""
        deltas = predictions.deltas.detach().float()
        references = predictions.rois.unsqueeze(1).expand(-1, deltas.size(1) // self.width, -1)
        boxes = self.decode(references.reshape(-1, self.box_width), deltas.reshape(-1, self.width))
        return boxes.reshape_as(references)[predictions.position]

    def nms_from_scores(
        self,
        predictions: BoxPredictions,
        scores: Tensor,
        count: Tensor,
        image_sizes: Tensor,
        limits: Limits,
        background_last: bool,
    ) -> Detections:
        """Decodes the boxes and runs hard NMS, given the classifier's `scores` [B, R, num_classes].

        `background_last` is for `OrientedCoder`'s override. This method reads `limits.background` instead.
        """
        return multiclass_nms(
            self.decode_all_classes(predictions),
            scores,
            count,
            image_sizes,
            limits.score_threshold,
            limits.iou_threshold,
            limits.max_detections,
            limits.background,
            limits.across_classes,
            min_size=limits.min_size,
        )

    def nms_from_logits(
        self, predictions: BoxPredictions, count: Tensor, image_sizes: Tensor, limits: Limits, background_last: bool
    ) -> Detections:
        """Runs the softmax, the decoding and hard NMS in one op."""
        return select_detections(
            predictions.padded_rois,
            count,
            image_sizes,
            predictions.logits[predictions.position],
            predictions.deltas[predictions.position],
            limits.score_threshold,
            limits.iou_threshold,
            limits.max_detections,
            limits.across_classes,
            background_last,
            self.weights,
            self.means,
            self.max_log_scale,
            self.clamp_both_signs,
            limits.min_size,
        )


def _four_floats(values: tuple[float, float, float, float]) -> tuple[float, float, float, float]:
    """Converts four numbers to floats, since TorchScript does not accept an integer in place of a float."""
    x, y, width, height = values
    return float(x), float(y), float(width), float(height)


def _vector_of_four(values: tuple[float, float, float, float], like: Tensor) -> Tensor:
    """Returns `values` as a tensor on the device of `like`.

    `constant_vector` does so with a loop, and an ONNX file made from a script would contain that loop.
    """
    one = like.new_ones([1])
    return torch.cat([one * values[0], one * values[1], one * values[2], one * values[3]])
