"""What every box stage has: a head's first one, and a cascade's later ones."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, nn

from ...ops import Detections, multiclass_nms, select_detections, select_oriented_detections
from ...ops.presets import Preset
from ..losses.classifier import Classifier
from ..sampling.samples import Samples
from .coder import BoxCoder
from .layers import BoxLoss, deltas_of
from .suppression import Limits

LossOfBoxes = Callable[[Tensor, Tensor, Samples], dict[str, Tensor]]

# Note: markers
# TorchScript compiles both sides of an `if`, unless it tests `hasattr`, `is None` or a constant. So where parts differ
# in what they can be asked, an attribute marks them. `is_stock` marks a part whose behaviour no subclass has changed.


class Scored(NamedTuple):
    """What the last stage makes of N real proposals."""

    boxes: Tensor  # [N, 4]: those that it pooled
    slots: Tensor  # [B, R, 4]: the same in their slots
    position: Tensor  # [B, R] int64: each slot's row among the N
    vectors: Tensor  # [N, ...]
    logits: Tensor  # [N, num_classes]
    deltas: Tensor  # [N, 4 * n]
    is_vote: bool  # whether `logits` are in fact the logarithms of a cascade's mean scores


class Trained(NamedTuple):
    """What the stages make of a training step. Change nothing within it, since TorchScript would not notice."""

    samples: list[Samples]  # each stage's
    logits: Tensor  # the first stage's
    padded: bool  # whether the step keeps fixed shapes


class Stage(nn.Module):
    """A coder, a classifier and the loss that trains both. Replacing one of them keeps the others in step."""

    if TYPE_CHECKING:  # modules, whose exact types TorchScript must infer from each instance
        coder: BoxCoder
        classifier: Classifier
        box_loss: Any
        background_last: bool

    def _set_rules(
        self,
        preset: Preset,
        coder: BoxCoder | None,
        classifier: Classifier | None,
        regression_loss: nn.Module | None,
        box_loss: LossOfBoxes | None,
    ) -> None:
        if box_loss is not None and regression_loss is not None:
            raise ValueError("box_loss would replace regression_loss. Give one of them")
        self.background_last = preset.background_last
        self.coder, self.classifier = coder or BoxCoder(preset), Classifier()
        self.box_loss = box_loss or BoxLoss(preset, coder=self.coder, regression_loss=regression_loss)
        if classifier is not None:
            self.classifier = classifier

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "box_loss" and isinstance(value, nn.Module):
            for part in value.modules():
                if isinstance(part, BoxLoss) and _conventions(part) != _conventions(self):
                    raise ValueError(
                        f"the BoxLoss has {_conventions(part)}, but its stage has {_conventions(self)}. Give both the "
                        "same preset and coder"
                    )
                if isinstance(part, Classifier):
                    super().__setattr__("classifier", part)
        elif name in ("coder", "classifier") and isinstance(loss := getattr(self, "box_loss", None), nn.Module):
            for part in [part for part in loss.modules() if isinstance(part, BoxLoss)]:
                setattr(part, name, value)
        super().__setattr__(name, value)

    def _refine(self, boxes: Tensor, logits: Tensor, deltas: Tensor, image_sizes: Tensor) -> Tensor:
        """[K, 4], without gradient: each box as moved for its most likely class but the background."""
        best = logits[:, :-1].argmax(1) if self.background_last else logits[:, 1:].argmax(1) + 1
        own = deltas_of(deltas.detach().float(), best, self.coder.width)
        return self.coder.clip(self.coder.decode(boxes, own), image_sizes)

    def _scores(self, scored: Scored, background: int) -> Tensor:
        """[N, num_classes]."""
        logits = scored.logits.detach().float()
        return logits.exp() if scored.is_vote else self.classifier.scores(logits, background)

    def _decoded(self, scored: Scored, background: int) -> tuple[Tensor, Tensor]:
        """The boxes and the scores that a suppression takes."""
        deltas, width = scored.deltas.detach().float(), self.coder.width
        references = scored.boxes.unsqueeze(1).expand(-1, deltas.size(1) // width, -1)
        boxes = self.coder.decode(references.reshape(-1, self.coder.box_width), deltas.reshape(-1, width))
        boxes = boxes.reshape_as(references)
        return boxes[scored.position], self._scores(scored, background)[scored.position]

    def _hard_nms(self, scored: Scored, count: Tensor, image_sizes: Tensor, limits: Limits) -> Detections:
        if hasattr(self.coder, "is_oriented"):
            return select_oriented_detections(
                scored.slots,
                count,
                image_sizes,
                self._scores(scored, limits.background)[scored.position],
                scored.deltas[scored.position],
                limits.score_threshold,
                limits.iou_threshold,
                self.coder.weights,  # type: ignore[arg-type]
                limits.max_detections,
                limits.across_classes,
                self.background_last,
                self.coder.max_log_scale,
                limits.min_size,
                self.coder.as_detectron2,  # type: ignore[arg-type]
            )
        elif hasattr(self.coder, "is_stock") and hasattr(self.classifier, "is_stock"):  # then one op does it all
            return select_detections(
                scored.slots,
                count,
                image_sizes,
                scored.logits[scored.position],
                scored.deltas[scored.position],
                limits.score_threshold,
                limits.iou_threshold,
                limits.max_detections,
                limits.across_classes,
                self.background_last,
                self.coder.weights,
                self.coder.means,
                self.coder.max_log_scale,
                self.coder.clamp_both_signs,
                limits.min_size,
            )
        else:
            boxes, scores = self._decoded(scored, limits.background)
            return multiclass_nms(
                boxes,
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


def _conventions(owner: Stage | BoxLoss) -> str:
    coder, place = owner.coder, "last" if owner.background_last else "first"
    return f"a {type(coder).__name__} with weights {coder.weights} and means {coder.means}, and the background {place}"


def add_losses(losses: dict[str, Tensor], more: dict[str, Tensor], owner: str) -> None:
    for name, loss in more.items():
        if name in losses:
            raise ValueError(f"{owner} gives a '{name}', and so does another part of the model. Rename yours")
        losses[name] = loss
