"""The part of `RoIHead` that runs its box stages: its own layers as the first, and then any cascade's."""

import functools
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ...ops import Detections, valid_rows
from ...ops.padding import Rows, real_slots, valid_rows_of_any_width
from ...ops.presets import Preset
from ..probe import probe
from ..sampling.samples import Samples, candidates, gather_samples, into_images, real_rows
from ..targets import GroundTruth
from .cascade import CascadeStage, scale_gradient, usual_stages
from .layers import BoxLayers, BoxLoss, at_least_fp32, usual_predictor
from .stage import Scored, Stage, Trained, add_losses
from .suppression import Limits, Suppression


class BoxStages(Stage):
    """`hasattr(self.cascade, "0")` asks whether there is a cascade, as TorchScript can settle while compiling."""

    if TYPE_CHECKING:  # modules or None, whose exact types TorchScript must infer from each instance
        box_roi_pool: Any
        box_head: Any
        relation: Any
        box_predictor: Any
        cascade: Any
        sampler: Any
        suppression: Any
        in_channels: int
        num_classes: int
        score_thresh: float
        nms_thresh: float
        detections_per_img: int
        nms_across_classes: bool
        min_size: float
        average_logits: bool

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "box_predictor" and isinstance(getattr(value, "cls_score", None), nn.Linear):
            # Swapping the predictor is how fine-tuning usually starts.
            self.num_classes = value.cls_score.out_features + 1 - getattr(value, "background_logits", 1)

    def _add_stages(
        self,
        pool: nn.Module,
        head: nn.Module | None,
        relation: nn.Module | None,
        predictor: nn.Module | None,
        cascade: bool | Sequence[CascadeStage],
        suppression: nn.Module | None,
        preset: Preset,
    ) -> None:
        """The layers that are not given are the usual ones, sized to fit."""
        classes, run = (
            self.num_classes,
            functools.partial(probe, pool, channels=self.in_channels, box_width=self.coder.box_width),
        )
        if head is None:
            head = BoxLayers(run([]).numel())
        if predictor is None:
            predictor = usual_predictor(run([head]).numel(), classes, bool(cascade), self.coder, self.classifier)
        if (columns := run([head, predictor])[0].size(1)) != classes:
            raise ValueError(f"box_predictor gives {columns} logits, but num_classes is {classes}")
        if isinstance(cascade, bool):
            cascade = usual_stages(self, run([]).numel(), classes, preset) if cascade else []
        labels = suppression.labels if isinstance(suppression, Suppression) else None
        if labels is not None and not all(0 <= label < classes and label != self._background() for label in labels):
            raise ValueError(
                f"class_thresholds has the labels {labels.tolist()}, but num_classes is {classes}, and "
                f"{self._background()} is the background"
            )
        self.box_roi_pool, self.box_head, self.relation, self.box_predictor = pool, head, relation, predictor
        self.cascade, self.suppression = nn.ModuleList(cascade), suppression

    def _background(self) -> int:
        return self.num_classes - 1 if self.background_last else 0

    def _valid_rows(self, boxes: Tensor, count: Tensor) -> Rows:
        return valid_rows(boxes, count) if self.coder.box_width == 4 else valid_rows_of_any_width(boxes, count)

    def _score(self, features: list[Tensor], proposals: Tensor, count: Tensor, image_sizes: Tensor) -> Scored:
        rows = self._valid_rows(proposals, count)
        boxes, position = rows.boxes, rows.position.long()
        x = self.box_head(self.box_roi_pool(features, boxes, rows.image_index))
        if self.relation is not None:
            related = self.relation(x.flatten(1)[position], proposals, count).flatten(0, 1)
            spare = torch.zeros_like(x[:1].flatten(1))  # there may be no slots at all
            x = torch.cat([related, spare])[rows.slot.long()]
        logits, deltas = self.box_predictor(x)
        if hasattr(self.cascade, "0"):
            sizes, background = image_sizes.index_select(0, rows.image_index), self._background()
            total = logits.float() if self.average_logits else self.classifier.scores(logits.float(), background)
            refined = self._refine(boxes, logits, deltas, sizes)
            for index, stage in enumerate(self.cascade):
                boxes, x = refined, self.box_roi_pool(features, refined, rows.image_index)
                logits, deltas = stage(x)
                if not torch.jit.is_scripting():
                    _check_classes(logits.size(1), total.size(1), index)
                vote = logits.float() if self.average_logits else stage.classifier.scores(logits.float(), background)
                total = total + vote
                if index + 1 < len(self.cascade):
                    refined = stage._refine(boxes, logits, deltas, sizes)
            mean = total / (1 + len(self.cascade))
            logits = mean if self.average_logits else mean.log()
            return Scored(boxes, boxes[position], position, x, logits, deltas, not self.average_logits)
        else:
            return Scored(boxes, proposals, position, x, logits, deltas, False)

    def _select(
        self, scored: Scored, count: Tensor, image_sizes: Tensor, thresholds: tuple[Tensor, Tensor] | None
    ) -> Detections:
        if thresholds is None:
            thresholds = _threshold(self.score_thresh, count), _threshold(self.nms_thresh, count)
        background, most = self._background(), self.detections_per_img
        limits = Limits(thresholds[0], thresholds[1], most, background, self.nms_across_classes, self.min_size)
        if self.suppression is not None:
            if hasattr(self.cascade, "0"):
                boxes, scores = self.cascade[-1]._decoded(scored, background)
            else:
                boxes, scores = self._decoded(scored, background)
            found: Detections = self.suppression(boxes, scores, count, image_sizes, limits)
        elif hasattr(self.cascade, "0"):
            found = self.cascade[-1]._hard_nms(scored, count, image_sizes, limits)
        else:
            found = self._hard_nms(scored, count, image_sizes, limits)
        return found

    def _details(self, scored: Scored, found: Detections) -> tuple[Tensor, Tensor]:
        """Each detection's score for every class, and the last box head's output for its RoI."""
        vectors = scored.vectors
        if hasattr(self.cascade, "0"):  # a stage's call does not give them, so these are its pooled features
            vectors = self.cascade[-1].box_head(vectors)
        spare = torch.zeros_like(found.source[:, :1]).long()  # there may be no slots at all
        row = torch.cat([scored.position, spare], dim=1).gather(1, found.source.long())
        real = real_slots(found.count, row.size(1)).unsqueeze(2)
        scores = self._scores(scored, self._background())
        return torch.where(real, scores[row], 0.0), torch.where(real, vectors.flatten(1).float()[row], 0.0)

    def _sample(
        self,
        features: list[Tensor],
        proposals: Tensor,
        proposal_count: Tensor,
        gt: GroundTruth,
        regions: Tensor | None,
        padded: bool,
    ) -> Samples:
        boxes = candidates(proposals, proposal_count, gt)
        if regions is not None:
            if hasattr(self.sampler, "outside"):
                boxes = self.sampler.outside(regions, boxes, gt)
            else:
                raise ValueError("ignore_boxes need a sampler that is a roihead.head.Sampler")
        if not hasattr(self.sampler, "is_stock"):
            image, row, match = self.sampler(boxes, gt)
        elif hasattr(self.sampler, "needs_losses"):
            image, row, match = self.sampler(boxes, gt, self._class_losses(features, boxes, gt, padded), padded)
        else:
            image, row, match = self.sampler(boxes, gt, None, padded)
        if not padded:  # an own sampler, or a hook, may give them in any order
            kept = real_rows(match, image)
            image, row, match = image[kept].long(), row[kept], match[kept].long()
        return gather_samples(boxes[image, row], image, match, gt)

    def _class_losses(self, features: list[Tensor], boxes: Tensor, gt: GroundTruth, padded: bool) -> Tensor:
        """[B, N]. It detaches, since under `no_grad` autocast would keep weights that have no gradient."""
        images, most, match = boxes.size(0), boxes.size(1), self.sampler.matcher(boxes, gt).flatten().long()
        rows = torch.arange(images * most, device=boxes.device)
        rows = rows if padded else rows[match >= -1]
        every = gather_samples(boxes.flatten(0, 1)[rows], rows // most, match[rows], gt)
        logits, _ = self._predict([level.detach() for level in features], every, images, most)
        labels, uncounted = torch.where(every.gt_index >= 0, every.gt_labels, self._background()), every.weights < 0
        losses = self.classifier.weighted_loss(at_least_fp32(logits.detach()), labels, uncounted, self._background())
        return losses.new_zeros(images * most).index_put([rows], losses[: rows.size(0)]).view(images, most)

    def _predict(self, features: list[Tensor], samples: Samples, images: int, most: int) -> tuple[Tensor, Tensor]:
        """The first stage's logits and deltas, for at most `most` samples of each image."""
        x = self.box_head(self._pool_samples(features, samples))
        if self.relation is not None:
            vectors, row = into_images(x.flatten(1), samples, images, most)
            real = into_images(samples.weights[:, None] > 0, samples, images, most)[0][:, :, 0]
            # The relation takes an image's real rows first.
            order = (~real).int().argsort(dim=1, stable=True)
            boxes = into_images(samples.boxes, samples, images, most)[0]
            related = self.relation(_rows_of(vectors, order), _rows_of(boxes, order), real.sum(1))
            x = _rows_of(related, order.argsort(dim=1))[samples.image_index, row]
        logits, deltas = self.box_predictor(x)
        return logits, deltas

    def _pool_samples(self, features: list[Tensor], samples: Samples) -> Tensor:
        pooled: Tensor = self.box_roi_pool(features, samples.boxes, samples.image_index)
        return scale_gradient(pooled, 1 / (1 + len(self.cascade))) if hasattr(self.cascade, "0") else pooled

    def _train_stages(
        self, features: list[Tensor], samples: Samples, image_sizes: Tensor, gt: GroundTruth, padded: bool
    ) -> tuple[dict[str, Tensor], Trained]:
        most = samples.boxes.size(0)
        if hasattr(self.sampler, "is_stock"):
            most = self.sampler.samples_per_image
        logits, deltas = self._predict(features, samples, gt.boxes.size(0), most)
        losses, every, first = self.box_loss(logits, deltas, samples), [samples], logits
        if not torch.jit.is_scripting():  # noqa: SIM102, since TorchScript must skip the whole block
            if not padded and not torch.compiler.is_compiling():
                self._check_activation(logits, losses)
        if hasattr(self.cascade, "0"):
            refined = self._refine(samples.boxes, logits, deltas, image_sizes[samples.image_index])
            for index, stage in enumerate(self.cascade):
                if hasattr(stage, "is_stock"):
                    samples = stage.rematch(refined, samples, gt, most, padded)
                else:
                    samples = stage.rematch(refined, samples, gt, most)
                every.append(samples)
                logits, deltas = stage(self._pool_samples(features, samples))
                _check_classes(logits.size(1), first.size(1), index)
                for name, loss in stage.box_loss(logits, deltas, samples).items():
                    add_losses(losses, {f"{name}_{index + 2}": loss * stage.loss_weight}, "a cascade stage")
                if index + 1 < len(self.cascade):
                    refined = stage._refine(samples.boxes, logits, deltas, image_sizes[samples.image_index])
        return losses, Trained(every, first, padded)

    def _most_foreground(self) -> int:
        """How many of an image's samples can be."""
        if hasattr(self.sampler, "is_stock"):
            return int(self.sampler.samples_per_image * self.sampler.positive_fraction)
        else:
            return 0

    def _own_scores(self, logits: Tensor, rows: Tensor, objects: Samples) -> Tensor:
        """The first stage's score for each of `objects`, which are these `rows` of its samples."""
        logits = logits.detach().float()[rows if rows.size(0) > 0 else objects.image_index]
        return self.classifier.scores(logits, self._background()).gather(1, objects.gt_labels[:, None])[:, 0]

    def _check_activation(self, logits: Tensor, losses: dict[str, Tensor]) -> None:
        """Once for a loss of the user's own. One that suits a softmax ignores a shift of all a row's logits."""
        is_own = type(self.box_loss) is not BoxLoss and hasattr(self.classifier, "is_stock")
        total = sum(loss.sum() for loss in losses.values()) if is_own and not vars(self).get("_is_checked") else None
        if isinstance(total, Tensor) and total.requires_grad and logits.requires_grad:
            self._is_checked = True
            [grad] = torch.autograd.grad(total, logits, retain_graph=True, materialize_grads=True)
            if grad.float().sum(1).abs().sum() > 0.1 * grad.float().abs().sum():
                warnings.warn(
                    "box_loss is no softmax loss, but inference applies a softmax. Give the head the `classifier` that "
                    "goes with it, such as roihead.head.SigmoidClassifier()",
                    stacklevel=2,
                )


def _threshold(value: float, like: Tensor) -> Tensor:
    return torch.full([1], value, dtype=torch.float32, device=like.device)


def _rows_of(values: Tensor, order: Tensor) -> Tensor:
    return values.gather(1, order.unsqueeze(2).expand_as(values))


def _check_classes(classes: int, first: int, index: int) -> None:
    if classes != first:
        raise ValueError(f"box_predictor gives {first} classes, but that of cascade[{index}] gives {classes}")
