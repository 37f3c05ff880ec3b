"""The head: it runs its box stages, and then its branches."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..ops import Detections, PyramidRoIAlign
from ..ops.padding import into_slots
from ..ops.presets import TORCHVISION, Preset
from ..ops.single_map import FirstMap, MapPooler
from .box.activation import check_activations
from .box.cascade import CascadeStage
from .box.coder import BoxCoder
from .box.oriented import OrientedCoder, by_long_side
from .box.stage import BoxLossFunction
from .box.stages import BoxStages
from .box.suppression import Suppression
from .branches.branch import BranchLossFunction
from .branches.sequence import Branches
from .losses.classifier import Classifier
from .losses.regression import IoULoss
from .padded import check_padded, stack_targets, uses_batch_statistics
from .poolers import EnlargedPooler
from .resizing import ClassChange
from .sampling.samplers import Sampler
from .sampling.samples import foreground_rows, foreground_samples
from .strides import check_strides
from .targets import GroundTruth, all_boxes, check_shapes, check_values, ignored_regions, is_padded, pad_targets
from .torchvision_names import ROI_HEADS, check_pooler, refuse_torchvision_name

_BOX_POOL_SIZE = 7
_BRANCH_POOL_SIZE = 14


class RoIHead(BoxStages, Branches):
    """The second stage of a detector: from features and proposals to detections or, given targets, to losses.

    Each branch is a pooler, a head, a predictor and a loss. A part that you leave out gets its default, sized to fit
    the other parts. A pooler is called with (features, boxes [K, 4], image_index [K]). You may also give a pooler from
    roihead.ops that reads a single map, such as `RoIPool`. That pooler gets the first feature map.

    Args:
        in_channels: the number of channels of each feature map.
        num_classes: the number of classes, counting the background.
        strides: the stride of each feature map, finest first.
        masks: whether there is a mask branch. Giving any `mask_` argument also adds the branch.
        num_keypoints: if not 0, there is a keypoint branch. Giving `keypoint_predictor` also adds the branch.
        cascade: True adds the default second and third box stages. Or give the stages after the first.
        branches: custom branches by name, which run in this order after masks and keypoints. docs/changing.md describes
            them.
        relation: a `roihead.ops.Relation`, between the first stage's box head and its predictor.
        box_pool, mask_pool, keypoint_pool: the poolers. By default RoIAlign, to 7 by 7 for boxes and 14 by 14
            otherwise.
        box_head, mask_head, keypoint_head: the layers between each pooler and its predictor.
        box_predictor: gives logits [K, num_classes], and deltas [K, 4 * num_classes] or [K, 4].
        box_loss: from (logits, deltas, samples) to a dict of losses.
        mask_predictor: gives logits [K, num_classes, M, M], or [K, 1, M, M].
        mask_loss: from (logits of the true class [S, M, M], targets [S, M, M], samples) to a loss.
        keypoint_predictor: gives heatmaps [K, num_keypoints, H, W].
        keypoint_loss: from (heatmaps, true keypoints [S, num_keypoints, 3], samples) to a loss.
        keypoint_visibility: whether the keypoint branch also learns and gives which keypoints can be seen.
        sampler: picks the RoIs to train on.
        score_thresh: a detection's score must be greater than this.
        nms_thresh: NMS drops a detection whose IoU with a better one of its class is greater than this.
        detections_per_img: D, the number of rows that each image's detections are padded to.
        nms_across_classes: whether detections of different classes suppress each other too.
        preset: the conventions of the library whose results to reproduce.
        coder: converts between boxes and deltas.
        classifier: the classification loss, and the activation that goes with it.
        regression_loss: the loss of a box, such as `IoULoss`.
        suppression: replaces hard NMS.
        oriented: whether every box is centre x, centre y, width, height, and degrees counter-clockwise.

    Attributes:
        output_names: the keys of the detections, in the order of `detect_tensors`.
        output_kinds: the name of each output's kind, for those that are not "values".
        mask_threshold: the minimum probability of a pixel within a mask, which an export tells its clients.
    """

    # See "Note: conditions in TorchScript" in box/stage.py.
    __constants__ = ("_has_cascade", "_has_branches", "_shares_outputs", "_rescores")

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
        box_loss: BoxLossFunction | None = None,
        mask_pool: nn.Module | None = None,
        mask_head: nn.Module | None = None,
        mask_predictor: nn.Module | None = None,
        mask_loss: BranchLossFunction | None = None,
        keypoint_pool: nn.Module | None = None,
        keypoint_head: nn.Module | None = None,
        keypoint_predictor: nn.Module | None = None,
        keypoint_loss: BranchLossFunction | None = None,
        keypoint_visibility: bool = False,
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
        if sampler is not None and not isinstance(sampler, Sampler):
            raise TypeError(f"sampler must be a roihead.head.Sampler or a subclass, not {type(sampler).__name__}")
        has_masks = masks or any(part is not None for part in (mask_pool, mask_head, mask_predictor, mask_loss))
        has_keypoints = num_keypoints != 0 or keypoint_predictor is not None
        if not has_keypoints and any(part is not None for part in (keypoint_pool, keypoint_head, keypoint_loss)):
            raise ValueError("a keypoint branch needs num_keypoints or keypoint_predictor")

        self.oriented = oriented or isinstance(coder, OrientedCoder)
        if self.oriented:
            if coder is None:
                coder = OrientedCoder(preset)
            refuse_upright_parts(has_masks, has_keypoints, relation, coder, suppression, regression_loss)
            # Unaligned RoIAlign is off by half a pixel, and that offset would rotate with each box.
            preset = dataclasses.replace(preset, aligned=True)
        self.in_channels = in_channels
        self.num_classes = num_classes
        self.strides = [float(stride) for stride in strides]
        self.sampler = sampler or Sampler()
        self.score_thresh = float(score_thresh)
        self.nms_thresh = float(nms_thresh)
        self.detections_per_img = detections_per_img
        self.nms_across_classes = nms_across_classes

        # The layers are direct children under torchvision's names, so that the state dicts agree even once scripted.
        self._init_stage(preset, coder, classifier, regression_loss, box_loss)
        box_pool = self._make_pooler(box_pool, _BOX_POOL_SIZE, preset)
        self._init_box_layers(box_pool, box_head, relation, box_predictor, cascade, suppression, preset)
        mask_pool = self._make_pooler(mask_pool, _BRANCH_POOL_SIZE, preset) if has_masks else None
        self._init_masks(mask_pool, mask_head, mask_predictor, mask_loss, preset)
        keypoint_pool = self._make_pooler(keypoint_pool, _BRANCH_POOL_SIZE, preset) if has_keypoints else None
        self._init_keypoints(keypoint_pool, keypoint_head, keypoint_predictor, keypoint_loss, num_keypoints, preset)
        if keypoint_visibility:
            self._init_keypoint_visibility()
        self._init_branches(branches or {}, box_kind="oriented" if self.oriented else "boxes")

        self._has_batch_norm = False  # set by `__prepare_scriptable__`
        # The export asks whether a subclass overrides these methods. A scripted head no longer has its Python class, so
        # the answer is stored.
        self.overrides_call = type(self).forward is not RoIHead.forward or type(self).detect is not RoIHead.detect

    def _make_pooler(self, pooler: nn.Module | None, default_size: int, preset: Preset) -> nn.Module:
        if pooler is None:
            return PyramidRoIAlign(default_size, self.strides, preset=preset, oriented=self.oriented)
        if isinstance(pooler, MapPooler):
            return FirstMap(pooler)
        return pooler

    def __setattr__(self, name: str, value: Any) -> None:
        if type(self) is RoIHead:  # a subclass may give any name a meaning
            refuse_torchvision_name("roi_heads.", name, ROI_HEADS)
        super().__setattr__(name, value)

    def check_parts(self) -> None:
        """Raises if a part has been changed in a way that the head would not follow. Every eager call checks this."""
        self._check_branches_unchanged()
        if self._has_cascade != (len(self.cascade) > 0):
            raise ValueError("the head does not follow this change to `cascade`. Assign it a new nn.ModuleList")
        for name in ("box_roi_pool", "mask_roi_pool", "keypoint_roi_pool"):
            check_pooler(name, getattr(self, name))
        # Trying a loss needs the head's device, which a data loader's worker must not touch.
        if not torch.compiler.is_compiling() and torch.utils.data.get_worker_info() is None:
            check_activations(self)

    def __prepare_scriptable__(self) -> "RoIHead":
        """Works out what a script cannot look up as it runs. `torch.jit.script` calls this."""
        self.check_parts()
        self._has_batch_norm = uses_batch_statistics(self, in_any_mode=True)
        self._check_masks_for_script()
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
                bool or uint8 and `keypoints` [N, num_keypoints, 3] as x, y and COCO's flag: 0 for not labelled, 1
                for hidden and 2 for visible. With `has_masks` [N], an object that has False there adds no mask loss.
                `ignore_boxes` [M, 4] are regions, such as crowds, from which no background is drawn.
                Or the result of `pad`, which a script takes in a list of one.

        Returns:
            The scalar losses by name. Or the fields of `roihead.ops.Detections` by name, with `masks` [B, D, M, M] as
            probabilities within each box, `keypoints` [B, D, num_keypoints, 3] as x, y and score, `keypoints_visible`
            [B, D, num_keypoints] as probabilities, and the outputs of custom branches.
        """
        if targets is None:
            return self.detect(features, proposals, proposal_count, image_sizes)
        if not torch.jit.is_scripting():
            if isinstance(targets, dict):
                targets = [targets]
            # Checking unpadded targets reads their values, which torch.compile cannot trace. So the check runs eagerly.
            if torch.compiler.is_compiling() and not is_padded(targets):
                gt = torch.compiler.disable(self.ground_truth)(features, image_sizes, targets)
                return self.losses(features, proposals, proposal_count, image_sizes, gt, targets)
        gt = self.ground_truth(features, image_sizes, targets)
        return self.losses(features, proposals, proposal_count, image_sizes, gt, targets)

    def detect(
        self, features: list[Tensor], proposals: Tensor, proposal_count: Tensor, image_sizes: Tensor
    ) -> dict[str, Tensor]:
        """Returns the results of `detect_tensors` by name."""
        outputs = self.detect_tensors(features, proposals, proposal_count, image_sizes)
        if self._has_branches:
            return {name: outputs[index] for index, name in enumerate(self.output_names)}
        else:  # written out, since the ONNX exporter cannot follow a dict comprehension in a script
            return {
                "boxes": outputs[0],
                "scores": outputs[1],
                "labels": outputs[2],
                "source": outputs[3],
                "count": outputs[4],
            }

    # With `@torch.jit.export`, the call in `detect` could not use this method's default arguments. TorchScript compiles
    # the method without that decorator, because `forward` reaches it.
    def detect_tensors(
        self,
        features: list[Tensor],
        proposals: Tensor,
        proposal_count: Tensor,
        image_sizes: Tensor,
        thresholds: tuple[Tensor, Tensor] | None = None,
        details: bool = False,
    ) -> list[Tensor]:
        """Returns the detections as a list in the order of `output_names`, which ONNX can follow in a script.

        Only the export passes `thresholds` and `details`, and only for the export options that need them. An override
        may leave both arguments out if you do not use those options.

        Args:
            thresholds: a score and an IoU threshold, [1] each, in place of `score_thresh` and `nms_thresh`.
            details: appends each detection's probability for every class [B, D, num_classes], and the last box
                head's output for its RoI [B, D, F].
        """
        return self.default_detect_tensors(features, proposals, proposal_count, image_sizes, thresholds, details)

    def default_detect_tensors(
        self,
        features: list[Tensor],
        proposals: Tensor,
        proposal_count: Tensor,
        image_sizes: Tensor,
        thresholds: tuple[Tensor, Tensor] | None = None,
        details: bool = False,
    ) -> list[Tensor]:
        """Does the work of `detect_tensors`. An override calls this, since TorchScript has no `super()`."""
        if not torch.jit.is_scripting():
            self.check_parts()
        predictions = self._predict_boxes(features, proposals, proposal_count, image_sizes)
        detections = self._select_detections(predictions, proposal_count, image_sizes, thresholds)
        count = detections.count
        outputs = [detections.boxes, detections.scores, detections.labels, detections.source, count]
        if self._has_branches:
            rows = self._valid_rows(detections.boxes, count)
            # This call also appends each branch's outputs to `outputs`.
            scores = self._run_branches(features, detections, rows, predictions.logits.size(1), outputs)
            if self._rescores:
                outputs = self._sort_by_scores(outputs, into_slots(scores, rows, count), count)
                detections = Detections(outputs[0], outputs[1], outputs[2], outputs[3], count)
        if details:
            class_scores, roi_features = self._detection_details(predictions, detections)
            outputs.append(class_scores)
            outputs.append(roi_features)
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
        """Returns the losses by name. `gt` comes from `ground_truth`, and the other arguments are as in `forward`."""
        return self.default_losses(features, proposals, proposal_count, image_sizes, gt, targets)

    def default_losses(
        self,
        features: list[Tensor],
        proposals: Tensor,
        proposal_count: Tensor,
        image_sizes: Tensor,
        gt: GroundTruth,
        targets: list[dict[str, Tensor]],
    ) -> dict[str, Tensor]:
        """Does the work of `losses`. An override calls this, since TorchScript has no `super()`."""
        padded = is_padded(targets) and self._can_train_on_padding()
        regions = ignored_regions(targets, proposals.device)
        samples = self._sample(features, proposals, proposal_count, gt, regions, padded)
        losses, stage_results = self._train_stages(features, samples, image_sizes, gt, padded)
        if self._has_branches:
            max_per_image = self.sampler.max_foreground() if padded else None
            rows = foreground_rows(samples, proposals.size(0), max_per_image)
            foreground = foreground_samples(samples, rows, gt)
            if self._shares_outputs:
                scores = self._true_class_scores(stage_results.logits, rows, foreground)
            else:
                scores = foreground.weights  # a stand-in that no branch reads
            modes = self._pause_statistics(foreground, padded)
            self._train_branches(features, foreground, scores, losses, stage_results, gt, targets)
            self._resume_statistics(modes)
        return losses

    def ground_truth(
        self, features: list[Tensor], image_sizes: Tensor, targets: list[dict[str, Tensor]]
    ) -> GroundTruth:
        """Checks the targets and the strides, and returns the padded boxes and labels."""
        self.check_targets(targets, image_sizes.size(0))
        for pool in (self.box_roi_pool, self.mask_roi_pool, self.keypoint_roi_pool):
            if pool is not None:  # noqa: SIM102, since TorchScript must skip the whole block
                if hasattr(pool, "levels") and hasattr(pool, "scales"):  # a custom pooler may have neither
                    sizes_to_check = None if is_padded(targets) else image_sizes  # a padded step must not sync
                    check_strides(features, pool.scales, list(pool.levels), sizes_to_check)
        gt = pad_targets(targets, features[0].device, self.coder.box_width)
        if self.oriented:  # the objects' boxes are pooled too, so each must have one canonical form
            return GroundTruth(by_long_side(gt.boxes), gt.labels, gt.count)
        return gt

    def check_targets(self, targets: list[dict[str, Tensor]], images: int) -> None:
        """Checks the targets of a batch of `images` images. An error names the image and the object at fault.

        For padded targets only the shapes are checked, since reading values would cost a sync.
        """
        if not torch.jit.is_scripting():
            self.check_parts()
        box_width = self.coder.box_width
        if is_padded(targets):
            check_padded(targets[0], self.target_kinds(), images, box_width)
            return
        check_shapes(targets, images, box_width)
        self._check_branch_targets(targets)
        boxes = all_boxes(targets, box_width)
        first_label = 0 if self.background_last else 1
        last_label = self.num_classes - 2 if self.background_last else self.num_classes - 1
        check_values(targets, boxes, self.coder.has_size(boxes), first_label, last_label)

    def pad(
        self,
        targets: list[dict[str, Tensor]],
        max_objects: int = 100,
        size: tuple[int, int] | None = None,
        max_ignored: int = 0,
    ) -> dict[str, Tensor]:
        """Checks the targets, and pads them to fixed shapes, on which a training step needs no sync.

        Args:
            max_objects, max_ignored: the number of slots that each image gets for objects, and for `ignore_boxes`. An
                image that needs more slots raises an error.
            size: the height and width to pad masks to. By default the greatest height and width of any mask.

        Returns:
            `count` [B], and each key that the head needs as [B, max_objects, ...].
        """
        self.check_targets(targets, len(targets))
        row_shapes = {"boxes": [self.coder.box_width], "labels": [], **self._keypoint_row_shapes()}
        return stack_targets(targets, self.target_kinds(), row_shapes, max_objects, max_ignored, size)

    def set_classes(self, num_classes: int, kept: Mapping[int, int] | None = None) -> None:
        """Changes the classes of every layer that depends on them. A class that is not kept gets random weights.

        Args:
            num_classes: the new number of classes, counting the background.
            kept: maps the new label of each class that keeps its weights to its old label. With None, all classes are
                kept if their number stays the same, and otherwise none is.
        """
        first_label = 0 if self.background_last else 1
        old_labels = range(first_label, first_label + self.num_classes - 1)
        new_labels = range(first_label, first_label + num_classes - 1)
        if num_classes == self.num_classes and (kept is None or kept == {label: label for label in old_labels}):
            return
        change = ClassChange(self.num_classes, num_classes, self.background_last, kept or {})
        for new_label, old_label in change.kept.items():
            if new_label not in new_labels or old_label not in old_labels:
                raise ValueError(
                    f"kept maps {new_label} to {old_label}, but the new labels are {first_label} to {new_labels[-1]} "
                    f"and the old ones {first_label} to {old_labels[-1]}"
                )
        for stage in (self, *self.cascade):
            stage._change_stage_classes(change)
        self._change_branch_classes(change)
        self.num_classes = num_classes

    def make_oriented(self) -> None:
        """Turns an upright head into an oriented one, in place.

        The layers that predict deltas get new random weights, and all other weights are kept. The regression loss
        becomes `SmoothL1Loss`, and rotated hard NMS replaces any `suppression`.
        """
        pool = self.box_roi_pool.pool if isinstance(self.box_roi_pool, EnlargedPooler) else self.box_roi_pool
        if len(self.output_names) > len(Detections._fields) or type(pool) is not PyramidRoIAlign:
            raise ValueError("only a model that finds boxes alone, by RoIAlign, can be made oriented")
        for stage in (self, *self.cascade):
            stage._make_stage_oriented()
        self.oriented = True
        pool.oriented = True
        pool.aligned = True
        self.output_kinds["boxes"] = "oriented"
        self.suppression = None

    def _can_train_on_padding(self) -> bool:
        """Returns whether the layers may run on rows of padding. If not, syncs are needed to select the real rows.

        Padding would enter a BatchNorm's statistics, and a custom sampler may not lay out its padding as expected.
        """
        if not self.sampler.has_fixed_layout:
            return False
        if torch.jit.is_scripting():
            return not (self._has_batch_norm and self.training)
        else:
            return not uses_batch_statistics(self)


def refuse_upright_parts(
    has_masks: bool = False,
    has_keypoints: bool = False,
    relation: nn.Module | None = None,
    coder: BoxCoder | None = None,
    suppression: nn.Module | None = None,
    regression_loss: nn.Module | None = None,
) -> None:
    """Raises an error if an oriented head has a part that works only on upright boxes."""
    upright_parts = {
        "masks": has_masks,
        "keypoints": has_keypoints,
        "relation": relation is not None,
        "custom coder": coder is not None and type(coder) is not OrientedCoder,
        "Suppression": isinstance(suppression, Suppression),
        "IoULoss (use RotatedIoULoss)": isinstance(regression_loss, IoULoss),
    }
    for name, is_present in upright_parts.items():
        if is_present:
            raise ValueError(f"an oriented head takes no {name}, which would need upright boxes")
