"""The part of `RoIHead` that runs its branches in turn: masks, keypoints, and then the user's."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...ops import Detections
from ...ops.padding import Rows, into_slots, real_slots
from ...structures.kinds import KINDS, VALUES, Masks
from ..box.stage import StageResults
from ..resizing import ClassChange
from ..sampling.samples import Samples
from ..targets import GroundTruth, check_per_object, check_row_shapes
from .branch import Branch, RoIs
from .custom import CustomBranches
from .keypoint import KeypointBranch
from .mask import MaskBranch

_BUILT_IN_PARTS = (
    "mask_roi_pool",
    "mask_head",
    "mask_predictor",
    "keypoint_roi_pool",
    "keypoint_head",
    "keypoint_predictor",
    "keypoint_visibility",
)


def _layers_of(parts: Iterable[Any]) -> set[nn.Module]:
    return {layer for part in parts if part is not None for layer in part.modules()}


class Branches(MaskBranch, KeypointBranch, CustomBranches):
    """Calls each branch in order, and knows the names and kinds of their targets and outputs."""

    def _init_branches(self, custom_branches: Mapping[str, nn.Module], box_kind: str) -> None:
        """Adds the custom branches after the built-in ones, and lists the outputs of all."""
        built_in = self._mask_kinds() | self._keypoint_kinds()
        if self.keypoint_visibility is not None:
            built_in["keypoints_visible"] = "values"
        branch_outputs = built_in | self._init_custom_branches(custom_branches, built_in)
        self.output_names = [*Detections._fields, *branch_outputs]
        self.output_kinds = {"boxes": box_kind}
        for name, kind in branch_outputs.items():
            if KINDS[kind] is not VALUES:
                self.output_kinds[name] = kind
        self._has_branches = len(branch_outputs) > 0 or len(custom_branches) > 0
        # A tuple, since TorchScript unrolls loops over those.
        self._branch_output_indices = tuple(range(len(Detections._fields), len(self.output_names)))
        # A script cannot read KINDS, so the head keeps what it needs from that table.
        self._width_limits = {name: (kind.min_width, kind.max_width) for name, kind in KINDS.items()}
        self._mask_kind_names = [name for name, kind in KINDS.items() if isinstance(kind, Masks)]
        self._branch_parts = tuple(self._describe_branches())

    def add_branches(self, branches: Mapping[str, nn.Module]) -> None:
        """Adds custom branches by name, which run after those that the head has."""
        for name in branches:
            if name in self.branches:
                raise ValueError(f"the head already has a branch named {name!r}")
        self._check_branches_unchanged()
        self._init_branches({**self.branches, **branches}, self.output_kinds["boxes"])
        self.branches.training = self.training

    def add_keypoint_visibility(self) -> None:
        """Makes the keypoint branch also predict `keypoints_visible`, with a new layer on the CPU, unless it does."""
        if self.keypoint_visibility is None:
            self._check_branches_unchanged()
            self._init_keypoint_visibility()
            self._init_branches(dict(self.branches), self.output_kinds["boxes"])
            self.branches.training = self.training

    def freeze_branch(self, name: str) -> None:
        """Stops training the branch "masks" or "keypoints", and the custom branches that have no other target.

        Their norms go into eval mode, so call this after `train()`.
        """
        parts = [getattr(self, part) for part in _BUILT_IN_PARTS if part.startswith(name.removesuffix("s"))]
        if name == "masks":
            parts += [stage.mask_layers for stage in self.cascade]
        for branch in self.branches.values():
            if isinstance(branch, Branch) and set(dict(branch.target_kinds)) - {"boxes", "labels"} == {name}:
                parts.append(branch)
        # SCNet's mask pooler holds the last box stage's layers, which go on training.
        box_parts = [self.box_roi_pool, self.box_head, *(stage.box_head for stage in self.cascade)]
        for layer in _layers_of(parts) - _layers_of(box_parts):
            for parameter in layer.parameters(recurse=False):
                parameter.requires_grad_(False)
            if hasattr(layer, "running_mean"):
                layer.eval()
        if not self._shares_outputs:  # no other branch reads it, so training need not run it
            setattr(self, "mask_loss" if name == "masks" else "keypoint_loss", None)

    def _describe_branches(self) -> list[str]:
        """Lists what the names and the kinds of the head's outputs were derived from."""
        parts = [name for name in _BUILT_IN_PARTS if getattr(self, name) is not None]
        for name, branch in self.branches.items():
            parts.append(f"branches.{name}")
            if isinstance(branch, Branch):
                parts += [f"the output {key} ({kind}) of branches.{name}" for key, kind in branch.output_kinds]
        return parts

    def _check_branches_unchanged(self) -> None:
        parts = tuple(self._describe_branches())
        if parts != self._branch_parts:
            changed = [
                part for part in (*parts, *self._branch_parts) if (part in parts) != (part in self._branch_parts)
            ]
            raise ValueError(
                f"the head's outputs cannot follow a change to {changed[0] if changed else 'the order of branches'}. "
                "Add branches of your own with roihead.convert(model, branches=...) or RoIHead(branches=...), and add "
                "or remove masks and keypoints before roihead.convert"
            )

    def target_kinds(self) -> dict[str, str]:
        """Returns the keys that the branches need in a target, each with its kind as in `roihead.head.Branch`."""
        kinds = self._mask_kinds()
        kinds.update(self._keypoint_kinds())
        kinds.update(self._custom_target_kinds())
        return kinds

    def _check_branch_targets(self, targets: list[dict[str, Tensor]]) -> None:
        self._check_keypoint_targets(targets)
        for key, kind in self.target_kinds().items():
            if kind in self._mask_kind_names:
                check_per_object(targets, key, row_shape=[-1, -1])  # any height and width: images differ in size
            else:
                check_per_object(targets, key)
                check_row_shapes(targets, key, kind, self._width_limits[kind])

    def _change_branch_classes(self, change: ClassChange) -> None:
        self._change_mask_classes(change)
        self._change_custom_classes(change)

    def _run_branches(
        self, features: list[Tensor], detections: Detections, rows: Rows, num_classes: int, outputs: list[Tensor]
    ) -> Tensor:
        """Appends the branches' padded outputs to `outputs`. Returns each row's score, which a branch may replace."""
        labels = detections.labels.flatten().index_select(0, rows.slot)
        scores = detections.scores.flatten().index_select(0, rows.slot)
        rois = RoIs(rows.boxes, rows.image_index, labels.long(), scores)
        earlier: dict[str, Tensor] = {}
        if self.mask_head is not None:
            masks = self._predict_masks(features, rois, num_classes)
            outputs.append(into_slots(masks, rows, detections.count))
            if self._shares_outputs:
                earlier["masks"] = masks
        if self.keypoint_head is not None:
            keypoint_features, heatmaps = self._predict_heatmaps(features, rois)
            keypoints = self._decode_heatmaps(heatmaps, rois)
            outputs.append(into_slots(keypoints, rows, detections.count))
            if self._shares_outputs:
                earlier["keypoints"] = keypoints
            if self.keypoint_visibility is not None:
                visible = self.keypoint_visibility(keypoint_features, heatmaps).sigmoid()
                outputs.append(into_slots(visible, rows, detections.count))
                if self._shares_outputs:
                    earlier["keypoints_visible"] = visible
        return self._predict_custom(features, rois, earlier, outputs, rows, detections.count)

    def _sort_by_scores(self, outputs: list[Tensor], scores: Tensor, count: Tensor) -> list[Tensor]:
        """Sorts each image's `outputs` by new `scores` [B, D]. A score of NaN comes last, but before the padding."""
        lowest_score = -3e38  # about the lowest finite float32
        # NaN fails the comparison, and so gets the lowest finite key. Padding then gets a key that is lower still.
        sort_keys = torch.where(scores > lowest_score, scores, lowest_score)
        sort_keys = torch.where(real_slots(count, scores.size(1)), sort_keys, -float("inf"))
        order = sort_keys.sort(dim=1, descending=True)[1]
        # The same order as indices into [B * D], to select rows of any shape.
        flat_order = order + torch.arange(order.size(0), device=order.device).unsqueeze(1) * order.size(1)
        # The first five outputs are the fields of `Detections`: boxes, scores, labels, source and count.
        boxes = outputs[0].flatten(0, 1)[flat_order]
        labels = outputs[2].gather(1, order)
        source = outputs[3].gather(1, order)
        sorted_outputs = [boxes, scores.gather(1, order), labels, source, count]
        for index in self._branch_output_indices:
            sorted_outputs.append(outputs[index].flatten(0, 1)[flat_order])
        return sorted_outputs

    def _train_branches(
        self,
        features: list[Tensor],
        samples: Samples,
        scores: Tensor,
        losses: dict[str, Tensor],
        stage_results: StageResults,
        gt: GroundTruth,
        targets: list[dict[str, Tensor]],
    ) -> None:
        """Adds the branches' losses on the foreground `samples` to `losses`."""
        rois = RoIs(samples.boxes, samples.image_index, samples.gt_labels, scores)
        earlier: dict[str, Tensor] = {}
        if self.mask_head is not None and self.mask_loss is not None:
            self._train_masks(features, samples, stage_results, gt, targets, losses, earlier)
        if self.keypoint_head is not None and self.keypoint_loss is not None:
            self._train_keypoints(features, rois, samples, gt, targets, losses, earlier)
        self._train_custom(features, rois, samples, gt, targets, losses, earlier)
