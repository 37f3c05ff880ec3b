"""The head: it runs its box stages, and then its branches."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..ops import Detections, PyramidRoIAlign
from ..ops._regions import FirstMap, MapPooler
from ..ops.padding import into_slots
from ..ops.presets import TORCHVISION, Preset
from .box.cascade import CascadeStage
from .box.coder import BoxCoder
from .box.oriented import OrientedCoder, by_long_side
from .box.stage import LossOfBoxes
from .box.stages import BoxStages
from .box.suppression import Suppression
from .branches.mask import LossOfRows
from .branches.sequence import Branches
from .losses.classifier import Classifier
from .losses.regression import IoULoss
from .padded import check_padded, stack_targets, uses_batch_statistics
from .probe import probe
from .sampling.samplers import Sampler
from .sampling.samples import foreground, foreground_rows
from .strides import check_strides
from .targets import (
    GroundTruth,
    all_boxes,
    check_kind,
    check_per_object,
    check_shapes,
    check_values,
    ignored_regions,
    is_padded,
    pad_targets,
)


class RoIHead(BoxStages, Branches):
    """The second stage of a detector: from features and proposals to detections or, given targets, to losses.

    Each branch is a pooler, a head, a predictor and a loss. Any that you leave out is the usual one, sized to fit the
    rest. A pooler is called with (features, boxes [K, 4], image_index [K]). One of roihead.ops' poolers of a
    single map, such as `RoIPool`, also serves, and gets the first.

    Args:
        in_channels: of each feature map.
        num_classes: with the background.
        strides: of the feature maps, finest first.
        masks: whether there is a mask branch. Giving any of its parts also makes one.
        num_keypoints: if not 0, there is a keypoint branch. Giving its predictor also makes one.
        cascade: True adds the usual second and third box stages. Or give the stages after the first.
        branches: your own, which run in this order after masks and keypoints. docs/changing.md describes them.
        relation: a `roihead.ops.Relation`, between the first stage's box head and its predictor.
        box_predictor: gives logits [K, num_classes], and deltas [K, 4 * num_classes] or [K, 4].
        box_loss: from (logits, deltas, samples) to a dict of losses.
        mask_predictor: gives logits [K, num_classes, M, M], or [K, 1, M, M].
        mask_loss: from (logits of the true class [S, M, M], targets [S, M, M], samples) to a loss.
        keypoint_predictor: gives heatmaps [K, num_keypoints, H, W].
        keypoint_loss: from (heatmaps, true keypoints [S, num_keypoints, 3], samples) to a loss.
        sampler: picks the RoIs to train on.
        score_thresh: a detection's score is greater.
        nms_thresh: a detection overlaps no better one of its class by more.
        detections_per_img: D.
        nms_across_classes: whether detections of different classes suppress each other too.
        preset: the conventions of the library whose results to reproduce.
        coder: between boxes and deltas.
        classifier: its loss, and the activation that goes with it.
        regression_loss: the loss of a box, such as `IoULoss`.
        suppression: in place of hard NMS.
        oriented: whether every box is centre x, centre y, width, height, and degrees counter-clockwise.

    Attributes:
        mask_threshold: the least probability of a pixel within a mask, which an export tells its clients.
    """

    # TorchScript compiles no code for what these rule out.
    __constants__ = ("_has_instance_branches", "_shares_outputs", "_rescores")

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        strides: Sequence[float] = (4, 8, 16, 32),
        *,
        masks: bool = False,
        num_keypoints: int = 0,
        cascade: bool | Sequence[CascadeStage] = False,
        branches: Mapping[str, nn.Module] | None = None,
        relation: nn.Module | None = None,
        box_pool: nn.Module | None = None,
        box_head: nn.Module | None = None,
        box_predictor: nn.Module | None = None,
        box_loss: LossOfBoxes | None = None,
        mask_pool: nn.Module | None = None,
        mask_head: nn.Module | None = None,
        mask_predictor: nn.Module | None = None,
        mask_loss: LossOfRows | None = None,
        keypoint_pool: nn.Module | None = None,
        keypoint_head: nn.Module | None = None,
        keypoint_predictor: nn.Module | None = None,
        keypoint_loss: LossOfRows | None = None,
        sampler: Sampler | None = None,
        score_thresh: float = 0.05,
        nms_thresh: float = 0.5,
        detections_per_img: int = 100,
        nms_across_classes: bool = False,
        preset: Preset = TORCHVISION,
        coder: BoxCoder | None = None,
        classifier: Classifier | None = None,
        regression_loss: nn.Module | None = None,
        suppression: nn.Module | None = None,
        oriented: bool = False,
    ) -> None:
        super().__init__()
        if num_classes < 2:
            raise ValueError(f"num_classes includes the background, so it must be at least 2, not {num_classes}")
        self.oriented = oriented or isinstance(coder, OrientedCoder)
        if self.oriented:
            coder = OrientedCoder(preset) if coder is None else coder
            for name, is_upright in {
                "masks": masks or any(part is not None for part in (mask_pool, mask_head, mask_predictor, mask_loss)),
                "keypoints": num_keypoints or keypoint_predictor is not None,
                "relation": relation is not None,
                "coder of your own": type(coder) is not OrientedCoder,
                "Suppression": isinstance(suppression, Suppression),
                "IoULoss (use RotatedIoULoss)": isinstance(regression_loss, IoULoss),
            }.items():
                if is_upright:
                    raise ValueError(f"an oriented head takes no {name}, which would need upright boxes")
            preset = dataclasses.replace(preset, aligned=True)  # or the half pixel would turn with each box
        self.in_channels = in_channels
        self.num_classes = num_classes
        self.strides = [float(stride) for stride in strides]
        self.sampler = sampler or Sampler()
        self.score_thresh = float(score_thresh)
        self.nms_thresh = float(nms_thresh)
        self.detections_per_img = detections_per_img
        self.nms_across_classes = nms_across_classes
        self.min_size = float(preset.min_size)
        self.aligned_masks, self.mask_threshold = preset.aligned, 0.5
        self.binary_mask_targets = preset.binary_mask_targets
        self.softmax_keypoint_scores = preset.softmax_keypoint_scores
        self.average_logits = preset.average_logits

        def pooler(given: nn.Module | None, size: int) -> nn.Module:
            if given is None:
                return PyramidRoIAlign(size, strides, preset=preset, oriented=self.oriented)
            return FirstMap(given) if isinstance(given, MapPooler) else given

        # The layers are direct children under torchvision's names, so that the state dicts agree even once scripted.
        self._set_rules(preset, coder, classifier, regression_loss, box_loss)
        self._add_stages(pooler(box_pool, 7), box_head, relation, box_predictor, cascade, suppression, preset)

        self.mask_roi_pool = self.mask_head = self.mask_predictor = self.mask_loss = None
        if masks or any(part is not None for part in (mask_pool, mask_head, mask_predictor, mask_loss)):
            self._add_masks(pooler(mask_pool, 14), mask_head, mask_predictor, mask_loss)
        elif any(stage.mask_layers is not None for stage in self.cascade):
            raise ValueError("a cascade stage has mask_layers, so the head needs a mask branch")

        self.num_keypoints = 0
        self.keypoint_roi_pool = self.keypoint_head = self.keypoint_predictor = self.keypoint_loss = None
        if num_keypoints or keypoint_predictor is not None:
            pool = pooler(keypoint_pool, 14)
            self._add_keypoints(pool, keypoint_head, keypoint_predictor, keypoint_loss, num_keypoints)
        elif any(part is not None for part in (keypoint_pool, keypoint_head, keypoint_loss)):
            raise ValueError("a keypoint branch needs num_keypoints or keypoint_predictor")

        outputs = self._built_in_kinds() | self._add_branches(branches or {}, self._built_in_kinds())
        self.output_names = [*Detections._fields, *outputs]
        self.output_kinds = {"boxes": "oriented" if self.oriented else "boxes"} | {
            name: kind for name, kind in outputs.items() if kind != "values"
        }
        self._branch_places = tuple(range(len(Detections._fields), len(self.output_names)))
        self._has_instance_branches = bool(outputs or branches)
        self._has_batch_norm = False  # for a script
        # For the export of a scripted head, whose class is gone.
        self.overrides_call = type(self).forward is not RoIHead.forward or type(self).detect is not RoIHead.detect

    def __prepare_scriptable__(self) -> "RoIHead":
        """Settles what a script cannot look up as it runs."""
        self._has_batch_norm = uses_batch_statistics(self, in_any_mode=True)
        if self.mask_head is not None:
            logits = probe(self.mask_roi_pool, [self.mask_head, self.mask_predictor], self.in_channels)
            self._check_mask_count(logits, self.num_classes)
        return self

    def forward(
        self,
        features: list[Tensor],
        proposals: Tensor,
        proposal_count: Tensor,
        image_sizes: Tensor,
        targets: list[dict[str, Tensor]] | None = None,
    ) -> dict[str, Tensor]:
        """Detects or, given targets, computes the losses. Either works in training and in eval mode.

        Args:
            features: [B, C, H, W] for each stride. Any further maps are ignored.
            proposals: [B, R, 4], padded.
            proposal_count: [B] integers: how many of an image's proposals are real.
            image_sizes: [B, 2] integers: each image's height and width before padding.
            targets: for each image, `boxes` [N, 4] and `labels` [N] and, for those branches, `masks` [N, H, W] of
                bool or uint8 and `keypoints` [N, num_keypoints, 3] as x, y and whether each is labelled.
                `ignore_boxes` [M, 4] are regions, such as crowds, from which no background is drawn.
                Or what `pad` makes of them, which a script takes in a list of one.

        Returns:
            The scalar losses by name. Or the fields of `roihead.ops.Detections` by name, with `masks` [B, D, M, M] as
            probabilities within each box, `keypoints` [B, D, num_keypoints, 3] as x, y and score, and your branches'.
        """
        if targets is None:
            return self.detect(features, proposals, proposal_count, image_sizes)
        if not torch.jit.is_scripting():
            targets = [targets] if isinstance(targets, dict) else targets
            if torch.compiler.is_compiling() and not is_padded(targets):  # whose checks read values
                gt = torch.compiler.disable(self._ground_truth)(features, image_sizes, targets)
                return self.losses(features, proposals, proposal_count, image_sizes, gt, targets)
        gt = self._ground_truth(features, image_sizes, targets)
        return self.losses(features, proposals, proposal_count, image_sizes, gt, targets)

    def detect(
        self, features: list[Tensor], proposals: Tensor, proposal_count: Tensor, image_sizes: Tensor
    ) -> dict[str, Tensor]:
        values = self.detect_tensors(features, proposals, proposal_count, image_sizes)
        if self._has_instance_branches:
            return {name: values[index] for index, name in enumerate(self.output_names)}
        else:  # a literal, which ONNX can follow when it is scripted
            return {
                "boxes": values[0],
                "scores": values[1],
                "labels": values[2],
                "source": values[3],
                "count": values[4],
            }

    # Not torch.jit.export, which would hide the defaults from `detect`. A scripted head has it all the same.
    def detect_tensors(
        self,
        features: list[Tensor],
        proposals: Tensor,
        proposal_count: Tensor,
        image_sizes: Tensor,
        thresholds: tuple[Tensor, Tensor] | None = None,
        details: bool = False,
    ) -> list[Tensor]:
        """The detections in the order of `output_names`, since ONNX cannot follow a dict that TorchScript adds to.

        Only the export passes the last two arguments, so an override that serves none of its options may lack them.

        Args:
            thresholds: a score and an IoU threshold, [1] each, in place of the head's own.
            details: appends each detection's probability for every class [B, D, num_classes], and the last box
                head's output for its RoI [B, D, F].
        """
        return self._detect_tensors(features, proposals, proposal_count, image_sizes, thresholds, details)

    def _detect_tensors(
        self,
        features: list[Tensor],
        proposals: Tensor,
        proposal_count: Tensor,
        image_sizes: Tensor,
        thresholds: tuple[Tensor, Tensor] | None,
        details: bool,
    ) -> list[Tensor]:
        """Apart, since an override cannot call `super()` in TorchScript."""
        scored = self._score(features, proposals, proposal_count, image_sizes)
        found = self._select(scored, proposal_count, image_sizes, thresholds)
        outputs = [found.boxes, found.scores, found.labels, found.source, found.count]
        if self._has_instance_branches:
            rows = self._valid_rows(found.boxes, found.count)
            scores = self._run_branches(features, found, rows, scored.logits.size(1), outputs)
            if self._rescores:
                outputs = self._reranked(outputs, into_slots(scores, rows, found.count), found.count)
                found = Detections(outputs[0], outputs[1], outputs[2], outputs[3], found.count)
        if details:
            class_scores, vectors = self._details(scored, found)
            outputs.append(class_scores)
            outputs.append(vectors)
        return outputs

    def losses(
        self,
        features: list[Tensor],
        proposals: Tensor,
        proposal_count: Tensor,
        image_sizes: Tensor,
        gt: GroundTruth,
        targets: list[dict[str, Tensor]],
    ) -> dict[str, Tensor]:
        padded, images = is_padded(targets) and self._can_pad(), proposals.size(0)
        regions = ignored_regions(targets, proposals.device)
        samples = self._sample(features, proposals, proposal_count, gt, regions, padded)
        losses, trained = self._train_stages(features, samples, image_sizes, gt, padded)
        if self._has_instance_branches:
            rows = foreground_rows(samples, images, self._most_foreground() if padded else None)
            objects = foreground(samples, rows, gt)
            scores = self._own_scores(trained.logits, rows, objects) if self._shares_outputs else objects.weights
            self._train_branches(features, objects, scores, losses, trained, gt, targets)
        return losses

    def check_targets(self, targets: list[dict[str, Tensor]], images: int) -> None:
        """Raises an error that names the image and the object. Of padded targets it checks only the shapes."""
        width = self.coder.box_width
        if is_padded(targets):
            check_padded(targets[0], self.target_kinds(), images, width)
            return
        check_shapes(targets, images, width)
        if self.keypoint_head is not None:
            check_per_object(targets, "keypoints", [self.num_keypoints, 3])
        for key, kind in self.target_kinds().items():
            check_kind(targets, key, kind)
        boxes, first_label = all_boxes(targets, width), 0 if self.background_last else 1
        check_values(targets, boxes, self.coder.has_size(boxes), first_label, first_label + self.num_classes - 2)

    def pad(
        self,
        targets: list[dict[str, Tensor]],
        max_objects: int = 100,
        size: tuple[int, int] | None = None,
        max_ignored: int = 0,
    ) -> dict[str, Tensor]:
        """Checks the targets, and pads them to fixed shapes, on which a training step needs no sync.

        Args:
            max_objects, max_ignored: the slots of an image, for objects and for `ignore_boxes`. More is an error.
            size: the height and width of the masks. By default the greatest.

        Returns:
            `count` [B], and each key that the head needs as [B, max_objects, ...].
        """
        self.check_targets(targets, len(targets))
        shapes: dict[str, Any] = {"boxes": [self.coder.box_width], "labels": []}
        shapes |= {"keypoints": [self.num_keypoints, 3]} if self.num_keypoints else {}
        return stack_targets(targets, self.target_kinds(), shapes, max_objects, max_ignored, size)

    def _ground_truth(
        self, features: list[Tensor], image_sizes: Tensor, targets: list[dict[str, Tensor]]
    ) -> GroundTruth:
        self.check_targets(targets, image_sizes.size(0))
        for pool in (self.box_roi_pool, self.mask_roi_pool, self.keypoint_roi_pool):
            if pool is not None:  # noqa: SIM102, since TorchScript must skip the whole block
                if hasattr(pool, "levels") and hasattr(pool, "scales"):
                    check_strides(features, pool.scales, list(pool.levels), None if is_padded(targets) else image_sizes)
        gt = pad_targets(targets, features[0].device, self.coder.box_width)
        # The objects are pooled too, so their form must not matter.
        return GroundTruth(by_long_side(gt.boxes), gt.labels, gt.count) if self.oriented else gt

    def _can_pad(self) -> bool:
        """Whether its layers may see padding. If not, they get only the real rows, at the cost of syncs."""
        if not hasattr(self.sampler, "is_stock"):
            return False
        elif torch.jit.is_scripting():
            return not (self._has_batch_norm and self.training)
        else:
            return not uses_batch_statistics(self)
