"""The part of `RoIHead` that runs its box stages: the head's layers as the first stage, and then any cascade's."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ...ops import Detections, valid_rows
from ...ops.padding import Rows, real_slots, valid_rows_of_any_width
from ...ops.presets import Preset
from ...structures.label_names import background_label
from ..probe import probe
from ..sampling.samples import Samples, gather_samples, pad_by_image, real_rows
from ..stand_ins import StandIns
from ..targets import GroundTruth
from ..tensors import at_least_fp32
from .cascade import CascadeStage, default_stages, scale_gradient
from .coder import BoxPredictions
from .layers import BoxLayers, default_predictor
from .stage import Stage, StageResults, add_losses
from .suppression import Limits, Suppression


class BoxStages(Stage, StandIns):
    """Goes from proposals to detections, or to the box losses. It is a mixin of `RoIHead`."""

    if TYPE_CHECKING:  # modules or None, whose exact types TorchScript must infer from each instance
        box_roi_pool: Any
        box_head: Any
        relation: Any
        cascade: Any
        sampler: Any
        suppression: Any
        in_channels: int
        num_classes: int
        score_thresh: float
        nms_thresh: float
        detections_per_img: int
        nms_across_classes: bool

    def __setattr__(self, name: str, value: Any) -> None:
        """Sets an attribute, and updates `_has_cascade` or `num_classes` if it depends on that attribute."""
        super().__setattr__(name, value)
        if name == "cascade":
            self._has_cascade = len(value) > 0
        elif name == "box_predictor" and isinstance(getattr(value, "cls_score", None), nn.Linear):
            # Fine-tuning usually starts by swapping the predictor, so `num_classes` follows the new predictor. A
            # converted predictor may have 0 or 2 logits for the background: see `ClassAndBox`.
            foreground_classes = value.cls_score.out_features - getattr(value, "background_logits", 1)
            self.num_classes = foreground_classes + 1

    def _init_box_layers(
        self,
        pool: nn.Module,
        head: nn.Module | None,
        relation: nn.Module | None,
        predictor: nn.Module | None,
        cascade: bool | Sequence[CascadeStage],
        suppression: nn.Module | None,
        preset: Preset,
    ) -> None:
        """Adds the layers of all stages. A part that is None gets its default, sized to fit the other parts."""
        num_classes = self.num_classes

        def output_of(*layers: nn.Module) -> Any:
            return probe(pool, layers, self.in_channels, self.coder.box_width)

        if head is None:
            head = BoxLayers(output_of().numel())
        if predictor is None:
            in_features = output_of(head).numel()
            predictor = default_predictor(
                in_features, num_classes, self.coder, self.classifier, class_agnostic=bool(cascade)
            )
        logits = output_of(head, predictor)[0]
        if logits.size(1) != num_classes:
            raise ValueError(f"box_predictor gives {logits.size(1)} logits, but num_classes is {num_classes}")
        if isinstance(cascade, bool):
            cascade = default_stages(self, output_of().numel(), num_classes, preset) if cascade else []
        if isinstance(suppression, Suppression):
            suppression.check_labels(num_classes, self._background())

        self.box_roi_pool = pool
        self.box_head = head
        self.relation = relation
        self.box_predictor = predictor
        self.cascade = nn.ModuleList(cascade)
        self.suppression = suppression
        self.min_size = float(preset.min_size)
        self.average_logits = preset.average_logits

    def _background(self) -> int:
        """Returns the background's label, which is also its column in the logits."""
        return background_label(self.num_classes, self.background_last)

    def _valid_rows(self, boxes: Tensor, count: Tensor) -> Rows:
        """Packs the real boxes of a padded [B, R, box_width] into one list of rows, for the poolers."""
        return valid_rows(boxes, count) if self.coder.box_width == 4 else valid_rows_of_any_width(boxes, count)

    # Inference

    def _predict_boxes(
        self, features: list[Tensor], proposals: Tensor, count: Tensor, image_sizes: Tensor
    ) -> BoxPredictions:
        """Runs every stage on the real proposals."""
        rows = self._valid_rows(proposals, count)
        position = rows.position.long()
        roi_features = self.box_head(self.box_roi_pool(features, rows.boxes, rows.image_index))
        if self.relation is not None:
            # The relation works on padded [B, R, F] features. Indexing by `position` puts the packed rows into their
            # slots, and indexing by `slot` packs them again.
            related = self.relation(roi_features.flatten(1)[position], proposals, count).flatten(0, 1)
            spare_row = torch.zeros_like(roi_features[:1].flatten(1))  # keeps the index valid when R is 0
            roi_features = torch.cat([related, spare_row])[rows.slot.long()]
        logits, deltas = self.box_predictor(roi_features)
        predictions = BoxPredictions(
            rows.boxes, proposals, position, roi_features, logits, deltas, are_log_scores=False
        )
        if self._has_cascade:
            predictions = self._predict_cascade(features, predictions, rows.image_index, image_sizes)
        return predictions

    def _predict_cascade(
        self, features: list[Tensor], first: BoxPredictions, image_index: Tensor, image_sizes: Tensor
    ) -> BoxPredictions:
        """Runs the later stages. Returns the last stage's boxes, with the mean of all stages' logits or scores."""
        sizes = image_sizes.index_select(0, image_index)
        background = self._background()
        rois = first.rois
        pooled = first.roi_features
        deltas = first.deltas
        total = first.logits.float()
        if not self.average_logits:
            total = self.classifier.scores(total, background)
        refined = self._refine(rois, first.logits, deltas, sizes)
        for index, stage in enumerate(self.cascade):
            rois = refined
            pooled = self.box_roi_pool(features, rois, image_index)
            logits, deltas = stage(pooled)
            if not torch.jit.is_scripting():  # the ONNX exporter cannot follow this check in a script
                _check_stage_classes(logits.size(1), total.size(1), index)
            if self.average_logits:
                total = total + logits.float()
            else:
                total = total + stage.classifier.scores(logits.float(), background)
            if index + 1 < len(self.cascade):
                refined = stage._refine(rois, logits, deltas, sizes)
        mean = total / (1 + len(self.cascade))
        mean_logits = mean if self.average_logits else mean.log()
        position = first.position
        return BoxPredictions(
            rois, rois[position], position, pooled, mean_logits, deltas, are_log_scores=not self.average_logits
        )

    def _select_detections(
        self, predictions: BoxPredictions, count: Tensor, image_sizes: Tensor, thresholds: tuple[Tensor, Tensor] | None
    ) -> Detections:
        """Runs the suppression or else hard NMS, with the last stage's coder and classifier."""
        if thresholds is None:
            thresholds = _as_tensor(self.score_thresh, count), _as_tensor(self.nms_thresh, count)
        score_threshold, iou_threshold = thresholds
        background = self._background()
        limits = Limits(
            score_threshold, iou_threshold, self.detections_per_img, background, self.nms_across_classes, self.min_size
        )
        # TorchScript cannot hold a module in a variable, so each call is written out for both cases.
        if self.suppression is not None:
            if self._has_cascade:
                boxes, scores = self.cascade[-1]._boxes_and_scores(predictions, background)
            else:
                boxes, scores = self._boxes_and_scores(predictions, background)
            detections: Detections = self.suppression(boxes, scores, count, image_sizes, limits)
        elif self._has_cascade:
            detections = self.cascade[-1]._hard_nms(predictions, count, image_sizes, limits)
        else:
            detections = self._hard_nms(predictions, count, image_sizes, limits)
        return detections

    def _detection_details(self, predictions: BoxPredictions, detections: Detections) -> tuple[Tensor, Tensor]:
        """Returns each detection's score for every class, and the last box head's output for its RoI."""
        roi_features = predictions.roi_features
        if self._has_cascade:  # a stage's call does not return its box head's output, so the box head runs again
            roi_features = self.cascade[-1].box_head(roi_features)
        spare_slot = torch.zeros_like(detections.source[:, :1]).long()  # keeps the index valid when R is 0
        # `source` is the slot of each detection's proposal, and `position` maps that slot to its packed row.
        row = torch.cat([predictions.position, spare_slot], dim=1).gather(1, detections.source.long())
        is_real = real_slots(detections.count, row.size(1)).unsqueeze(2)
        scores = self._class_scores(predictions, self._background())
        return torch.where(is_real, scores[row], 0.0), torch.where(is_real, roi_features.flatten(1).float()[row], 0.0)

    # Training

    def _sample(
        self,
        features: list[Tensor],
        proposals: Tensor,
        proposal_count: Tensor,
        gt: GroundTruth,
        regions: Tensor | None,
        padded: bool,
    ) -> Samples:
        """Draws the first stage's samples from the proposals and the objects' boxes.

        No background is drawn from `regions` [B, M, 4]. With `padded`, the samples keep their rows of padding.
        """
        boxes = self.sampler.candidates(proposals, proposal_count, gt)
        if regions is not None:
            boxes = self.sampler.outside(regions, boxes, gt)
        class_losses: Tensor | None = None
        if self.sampler.needs_losses:
            class_losses = self._candidate_losses(features, boxes, gt, padded)
        image_index, row, match = self.sampler(boxes, gt, class_losses, padded)
        if not padded:  # a custom sampler, or a hook, may return the samples in any order
            keep = real_rows(match, image_index)
            image_index = image_index[keep].long()
            row = row[keep]
            match = match[keep].long()
        return gather_samples(boxes[image_index, row], image_index, match, gt)

    def _candidate_losses(self, features: list[Tensor], boxes: Tensor, gt: GroundTruth, padded: bool) -> Tensor:
        """Returns the first stage's classification loss [B, N] for each of `boxes` [B, N, 4], with no gradient."""
        num_images = boxes.size(0)
        per_image = boxes.size(1)
        match = self.sampler.matcher(boxes, gt).flatten().long()
        rows = torch.arange(num_images * per_image, device=boxes.device)
        if not padded:
            rows = rows[match >= -1]  # drops the boxes that the matcher leaves out, which it marks with -2
        samples = gather_samples(boxes.flatten(0, 1)[rows], rows // per_image, match[rows], gt)
        # This pass detaches its inputs and outputs in place of using `no_grad`. Under `no_grad`, autocast would cache
        # copies of the weights that have no gradient, and the training pass would then reuse those copies.
        modes = self._pause_statistics(samples, padded)
        logits, _ = self._run_first_stage([level.detach() for level in features], samples, num_images, per_image)
        self._resume_statistics(modes)
        labels = torch.where(samples.gt_index >= 0, samples.gt_labels, self._background())
        # No sample is marked as real, so that this pass does not change the statistics that a classifier keeps.
        is_real = torch.zeros_like(labels, dtype=torch.bool)
        losses = self.classifier.weighted_loss(at_least_fp32(logits.detach()), labels, is_real, self._background())
        # The slice drops the one row of padding that `gather_samples` adds when `rows` is empty.
        all_losses = losses.new_zeros(num_images * per_image).index_put([rows], losses[: rows.size(0)])
        return all_losses.view(num_images, per_image)

    def _run_first_stage(
        self, features: list[Tensor], samples: Samples, num_images: int, max_per_image: int
    ) -> tuple[Tensor, Tensor]:
        """Returns the first stage's logits and deltas for the samples."""
        roi_features = self.box_head(self._pool_samples(features, samples))
        if self.relation is not None:
            padded_features, row = pad_by_image(roi_features.flatten(1), samples, num_images, max_per_image)
            padded_boxes, _ = pad_by_image(samples.boxes, samples, num_images, max_per_image)
            is_real, _ = pad_by_image(samples.weights[:, None] > 0, samples, num_images, max_per_image)
            is_real = is_real[:, :, 0]
            # The relation needs each image's real rows before its padding. `order.argsort` undoes this sort.
            order = (~is_real).int().argsort(dim=1, stable=True)
            related = self.relation(_reorder(padded_features, order), _reorder(padded_boxes, order), is_real.sum(1))
            roi_features = _reorder(related, order.argsort(dim=1))[samples.image_index, row]
        logits, deltas = self.box_predictor(roi_features)
        return logits, deltas

    def _pool_samples(self, features: list[Tensor], samples: Samples) -> Tensor:
        """Pools the samples. In a cascade, the gradient that reaches the features is averaged over the stages."""
        pooled: Tensor = self.box_roi_pool(features, samples.boxes, samples.image_index)
        if self._has_cascade:
            pooled = scale_gradient(pooled, 1 / (1 + len(self.cascade)))
        return pooled

    def _train_stages(
        self, features: list[Tensor], samples: Samples, image_sizes: Tensor, gt: GroundTruth, padded: bool
    ) -> tuple[dict[str, Tensor], StageResults]:
        """Returns the losses of all stages, and what the branches need from them."""
        max_per_image = self.sampler.samples_per_image if self.sampler.has_fixed_layout else samples.boxes.size(0)
        modes = self._pause_statistics(samples, padded)
        first_logits, first_deltas = self._run_first_stage(features, samples, gt.boxes.size(0), max_per_image)
        self._resume_statistics(modes)
        losses = self.box_loss(first_logits, first_deltas, samples)

        samples_by_stage = [samples]
        if self._has_cascade:
            refined = self._refine(samples.boxes, first_logits, first_deltas, image_sizes[samples.image_index])
            for index, stage in enumerate(self.cascade):
                samples = stage.rematch(refined, samples, gt, max_per_image, padded)
                samples_by_stage.append(samples)
                modes = self._pause_statistics(samples, padded)
                logits, deltas = stage(self._pool_samples(features, samples))
                self._resume_statistics(modes)
                _check_stage_classes(logits.size(1), first_logits.size(1), index)
                stage_number = index + 2  # the head itself is stage 1
                for name, loss in stage.box_loss(logits, deltas, samples).items():
                    add_losses(losses, {f"{name}_{stage_number}": loss * stage.loss_weight}, "a cascade stage")
                if index + 1 < len(self.cascade):
                    refined = stage._refine(samples.boxes, logits, deltas, image_sizes[samples.image_index])
        return losses, StageResults(samples_by_stage, first_logits, padded)

    def _true_class_scores(self, logits: Tensor, rows: Tensor, foreground: Samples) -> Tensor:
        """Returns the first stage's score for the true class of each `foreground` sample, at these `rows`."""
        if rows.size(0) == 0:  # then `foreground` is one row of padding, for which any score will do
            rows = rows.new_zeros(1)
        scores = self.classifier.scores(logits.detach().float()[rows], self._background())
        return scores.gather(1, foreground.gt_labels[:, None])[:, 0]


def _as_tensor(threshold: float, like: Tensor) -> Tensor:
    return torch.full([1], threshold, dtype=torch.float32, device=like.device)


def _reorder(values: Tensor, order: Tensor) -> Tensor:
    """Reorders each image's rows in `values` [B, R, n] by that image's indices in `order` [B, R]."""
    return values.gather(1, order.unsqueeze(2).expand_as(values))


def _check_stage_classes(stage_classes: int, first_classes: int, index: int) -> None:
    if stage_classes != first_classes:
        raise ValueError(
            f"box_predictor gives {first_classes} classes, but that of cascade[{index}] gives {stage_classes}"
        )
