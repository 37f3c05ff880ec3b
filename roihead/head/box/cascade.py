"""The later stages of a cascade. Each refines the boxes of the one before, and trains at a stricter overlap."""

import copy
import dataclasses
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ...ops.presets import TORCHVISION, Preset
from ..losses.classifier import Classifier
from ..sampling.matcher import Matcher, of_the_matcher
from ..sampling.samples import Samples, gather_samples, into_images, real_rows
from ..targets import GroundTruth
from .coder import BoxCoder
from .layers import BoxLayers, usual_predictor
from .oriented import OrientedCoder
from .stage import Stage


class CascadeStage(Stage):
    """A box stage after the first. It pools with the head's own box pooler.

    Args:
        box_head, box_predictor, box_loss, classifier, regression_loss: as in `RoIHead`.
        iou: in training, a box with at least this overlap is foreground, and any other is background.
        coder_weights: of this stage's deltas. Later stages make smaller corrections, so theirs are larger.
        loss_weight: scales this stage's losses.
        mask_layers: from the head's pooled mask features to logits, like its mask head and predictor together.
            They train on this stage's foreground, and a detection's mask is the mean of all stages' probabilities.
        coder, matcher: your own, in place of `coder_weights` and of `iou`.
    """

    iou = of_the_matcher("foreground_iou", "background_iou")
    __jit_unused_properties__ = ("iou",)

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
        self._set_rules(preset, coder, classifier, regression_loss, box_loss)
        self.matcher = matcher or Matcher(iou, iou)
        self.loss_weight = float(loss_weight)
        if type(self).rematch is CascadeStage.rematch:
            self.is_stock = True  # see "Note: markers" in stage.py

    def forward(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        logits, deltas = self.box_predictor(self.box_head(pooled))
        return logits, deltas

    def rematch(
        self, boxes: Tensor, before: Samples, gt: GroundTruth, samples_per_image: int, padded: bool = False
    ) -> Samples:
        """The samples for the refined `boxes` [S, 4] of `before`, without those that have lost their size.

        With `padded`, which an override does not get, those stay as padding.
        """
        image = before.image_index
        slots, row = into_images(boxes, before, gt.boxes.size(0), samples_per_image)
        usable = self.coder.has_size(boxes) & (before.weights > 0)
        match = torch.where(usable, self.matcher(slots, gt)[image, row].long(), -2)
        if padded:
            return gather_samples(boxes, image, match, gt)
        kept = real_rows(match, image)
        return gather_samples(boxes[kept], image[kept], match[kept], gt)


def scale_gradient(x: Tensor, scale: float) -> Tensor:
    """`x` itself, but only `scale` of its gradient flows back, so that more stages do not mean larger steps."""
    return x.detach() + (x - x.detach()) * scale


def usual_stages(first: Stage, in_features: int, num_classes: int, preset: Preset) -> list[CascadeStage]:
    """The second and third stages of Cascade R-CNN (Cai and Vasconcelos, 2018), with copies of the first's parts."""
    coder, classifier = first.coder, first.classifier
    is_oriented = isinstance(coder, OrientedCoder)
    if coder.box_width != 4 and not is_oriented:
        raise ValueError(f"boxes of {coder.box_width} numbers need their own matchers. Give the cascade's stages")
    own = {"classifier": classifier, "regression_loss": getattr(first.box_loss, "regression_loss", None)}
    own |= {} if type(coder) is BoxCoder or is_oriented else {"coder": coder}
    return [
        CascadeStage(
            BoxLayers(in_features),
            usual_predictor(1024, num_classes, True, coder, classifier),
            iou,
            weights,
            preset=preset,
            **({"coder": OrientedCoder(dataclasses.replace(preset, coder_weights=weights))} if is_oriented else {}),  # type: ignore[arg-type]
            **copy.deepcopy(own),  # type: ignore[arg-type]
        )
        for iou, weights in ((0.6, (20.0, 20.0, 10.0, 10.0)), (0.7, (30.0, 30.0, 15.0, 15.0)))
    ]
