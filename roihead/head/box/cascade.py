"""The later stages of a cascade. Each refines the boxes of the one before, and trains at a stricter overlap."""

import copy
import dataclasses
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ...ops.presets import TORCHVISION, Preset
from ..losses.classifier import Classifier
from ..sampling.matcher import Matcher
from ..sampling.samples import Samples, gather_samples, pad_by_image, real_rows
from ..targets import GroundTruth
from .coder import BoxCoder
from .layers import DEFAULT_BOX_FEATURES, BoxLayers, default_predictor
from .oriented import OrientedCoder
from .stage import Stage

# The IoU threshold and the coder weights of Cascade R-CNN's second and third stages.
_DEFAULT_STAGES = (
    (0.6, (20.0, 20.0, 10.0, 10.0)),
    (0.7, (30.0, 30.0, 15.0, 15.0)),
)


class CascadeStage(Stage):
    """A box stage after the first. It pools with the head's box pooler.

    Args:
        box_head, box_predictor, box_loss, classifier, regression_loss: as in `RoIHead`.
        iou: in training, a box with at least this overlap is foreground, and any other is background.
        coder_weights: the weights of this stage's deltas. Later stages make smaller corrections, so they use larger
            weights.
        loss_weight: scales this stage's losses.
        mask_layers: map the head's pooled mask features to logits, as the mask head and mask predictor do together.
            These layers train on this stage's foreground. A detection's mask is the mean of all stages' probabilities.
        coder, matcher: a custom coder replaces `coder_weights`, and a custom matcher replaces `iou`.
        preset: as in `RoIHead`, except that `coder_weights` replaces the preset's weights.
    """

    if TYPE_CHECKING:  # modules or None, whose exact types TorchScript must infer from each instance
        mask_layers: Any
        matcher: Any

    def __init__(
        self,
        box_head: nn.Module,
        box_predictor: nn.Module,
        iou: float,
        coder_weights: tuple[float, float, float, float],
        *,
        loss_weight: float = 1.0,
        box_loss: nn.Module | None = None,
        mask_layers: nn.Module | None = None,
        preset: Preset = TORCHVISION,
        coder: BoxCoder | None = None,
        matcher: nn.Module | None = None,
        classifier: Classifier | None = None,
        regression_loss: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.box_head = box_head
        self.box_predictor = box_predictor
        self.mask_layers = mask_layers
        preset = dataclasses.replace(preset, coder_weights=coder_weights)
        self._init_stage(preset, coder, classifier, regression_loss, box_loss)
        self.matcher = matcher or Matcher(iou, iou)
        self.loss_weight = float(loss_weight)

    def forward(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        logits, deltas = self.box_predictor(self.box_head(pooled))
        return logits, deltas

    def rematch(
        self, boxes: Tensor, before: Samples, gt: GroundTruth, samples_per_image: int, padded: bool = False
    ) -> Samples:
        """Matches the refined boxes to the objects, and returns them as this stage's samples.

        Args:
            boxes: [S, 4], refined from the previous stage's samples, which are `before`.
            padded: whether a box that has lost its size stays as padding. Otherwise it is dropped.
            samples_per_image: the greatest number of samples that any image has in `before`.
        """
        image_index = before.image_index
        padded_boxes, row = pad_by_image(boxes, before, gt.boxes.size(0), samples_per_image)
        is_usable = self.coder.has_size(boxes) & (before.weights > 0)
        match = self.matcher(padded_boxes, gt)[image_index, row].long()
        match = torch.where(is_usable, match, -2)  # -2 marks padding
        if padded:
            return gather_samples(boxes, image_index, match, gt)
        keep = real_rows(match, image_index)
        return gather_samples(boxes[keep], image_index[keep], match[keep], gt)


def scale_gradient(values: Tensor, scale: float) -> Tensor:
    """Returns `values` unchanged, but multiplies their gradient by `scale`.

    The difference below is zero in the forward pass, and is the only term that has a gradient.
    """
    return values.detach() + (values - values.detach()) * scale


def default_stages(first: Stage, in_features: int, num_classes: int, preset: Preset) -> list[CascadeStage]:
    """Makes the later stages of Cascade R-CNN (Cai and Vasconcelos, 2018), with copies of the first stage's parts."""
    if first.coder.box_width != 4 and not first.coder.is_oriented:
        raise ValueError(f"boxes of {first.coder.box_width} numbers need custom matchers. Give the cascade's stages")
    regression_loss = getattr(first.box_loss, "regression_loss", None)  # a custom box loss may have none
    stages = []
    for iou, coder_weights in _DEFAULT_STAGES:
        stage = CascadeStage(
            BoxLayers(in_features),
            default_predictor(DEFAULT_BOX_FEATURES, num_classes, first.coder, first.classifier, class_agnostic=True),
            iou,
            coder_weights,
            preset=preset,
            coder=later_coder(first.coder, dataclasses.replace(preset, coder_weights=coder_weights)),
            classifier=copy.deepcopy(first.classifier),
            regression_loss=copy.deepcopy(regression_loss),
        )
        stages.append(stage)
    return stages


def later_coder(first_coder: BoxCoder, preset: Preset) -> BoxCoder:
    """Makes a built-in coder with the preset's weights. A custom coder is copied, since it may have no weights."""
    if isinstance(first_coder, OrientedCoder):
        return OrientedCoder(preset)
    if type(first_coder) is BoxCoder:
        return BoxCoder(preset)
    return copy.deepcopy(first_coder)
