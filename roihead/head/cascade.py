"""The later stages of a cascade. Each refines the boxes of the one before, and trains at a stricter overlap."""

import dataclasses
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from ..ops import match_boxes
from ..ops.presets import TORCHVISION, Preset
from .box import BoxLayers, BoxLoss, BoxPredictor, at_most_last
from .coder import Coder, coder_of
from .sampling import Samples, gather_samples, into_images
from .targets import GroundTruth


class CascadeStage(nn.Module):
    """A box stage after the first. It pools with the head's own box pooler.

    Args:
        box_head, box_predictor: as in `RoIHead`.
        iou: in training, a box with at least this overlap is foreground, and any other is background.
        coder_weights: of this stage's deltas. Later stages make smaller corrections, so theirs are larger.
        loss_weight: scales this stage's losses.
        box_loss: as in `RoIHead`.
        mask_layers: from the head's pooled mask features to logits, like its mask head and predictor together.
            They train on this stage's foreground, and a detection's mask is the mean of all stages' probabilities.
    """

    coder: Coder

    if TYPE_CHECKING:  # a module or None, whose exact type TorchScript must infer from each instance
        mask_layers: Any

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
    ) -> None:
        super().__init__()
        preset = dataclasses.replace(preset, coder_weights=coder_weights)
        self.box_head = box_head
        self.box_predictor = box_predictor
        self.mask_layers = mask_layers
        self.coder = coder_of(preset)
        self.box_loss = BoxLoss(preset) if box_loss is None else box_loss
        self.iou = float(iou)
        self.loss_weight = float(loss_weight)

    def forward(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        logits, deltas = self.box_predictor(self.box_head(pooled))
        return logits, deltas

    def rematch(self, boxes: Tensor, before: Samples, gt: GroundTruth, samples_per_image: int) -> Samples:
        """The samples for the refined `boxes` [S, 4] of `before`, without those that have lost their size."""
        usable = (boxes[:, 2:] > boxes[:, :2]).all(1) & (before.weights > 0)
        image = before.image_index
        padded, row = into_images(boxes, before, gt.boxes.size(0), samples_per_image)
        match = match_boxes(padded, gt.boxes, gt.count, self.iou, self.iou)[image, row].long()
        kept = usable.nonzero()[:, 0]
        return gather_samples(boxes[kept], image[kept], match[kept], gt)


def best_class_deltas(logits: Tensor, deltas: Tensor, background_last: bool) -> Tensor:
    """[K, 4], without gradient: each row's deltas for its most likely class but the background."""
    deltas = deltas.detach().float().unflatten(1, [-1, 4])
    best = logits[:, :-1].argmax(1) if background_last else logits[:, 1:].argmax(1) + 1
    return deltas.gather(1, at_most_last(best, deltas.size(1))[:, None, None].expand(-1, 1, 4))[:, 0]


def scale_gradient(x: Tensor, scale: float) -> Tensor:
    """`x` itself, but only `scale` of its gradient flows back, so that more stages do not mean larger steps."""
    return x.detach() + (x - x.detach()) * scale


def usual_stages(in_features: int, num_classes: int, preset: Preset) -> list[CascadeStage]:
    """The second and third stages of Cascade R-CNN (Cai and Vasconcelos, 2018)."""
    return [
        CascadeStage(
            BoxLayers(in_features), BoxPredictor(1024, num_classes, class_agnostic=True), iou, weights, preset=preset
        )
        for iou, weights in ((0.6, (20.0, 20.0, 10.0, 10.0)), (0.7, (30.0, 30.0, 15.0, 15.0)))
    ]
