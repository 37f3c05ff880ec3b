"""The part of `RoIHead` that runs its branches in turn: masks, keypoints, and then the user's."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..ops import Detections
from ..ops.padding import Rows, into_slots, real_slots
from .branch import RoIs
from .keypoint import KeypointBranch
from .mask import MaskBranch
from .own_branches import OwnBranches
from .samples import Samples
from .stage import Trained, add_losses
from .targets import GroundTruth


class Branches(MaskBranch, KeypointBranch, OwnBranches):
    if TYPE_CHECKING:
        _branch_places: tuple[int, ...]  # a range over their outputs that TorchScript unrolls

    def _built_in_kinds(self) -> dict[str, str]:
        """Each has one target and one output, of the same name."""
        kinds: dict[str, str] = {}
        if self.mask_head is not None:
            kinds["masks"] = "masks"
        if self.keypoint_head is not None:
            kinds["keypoints"] = "points"
        return kinds

    def target_kinds(self) -> dict[str, str]:
        """The keys that the branches need in a target, each with its kind as in `roihead.head.Branch`."""
        kinds = self._built_in_kinds()
        kinds.update(self._own_targets())
        return kinds

    def _run_branches(
        self, features: list[Tensor], found: Detections, rows: Rows, classes: int
    ) -> tuple[Detections, list[Tensor]]:
        """The detections, which a branch may have rescored, and the branches' padded outputs."""
        labels, scores = found.labels.flatten().index_select(0, rows.slot), found.scores.flatten()
        rois = RoIs(rows.boxes, rows.image_index, labels.long(), scores.index_select(0, rows.slot))
        values: list[Tensor] = []
        earlier: dict[str, Tensor] = {}
        if self.mask_head is not None:
            masks = self._masks(features, rois, classes)
            values.append(masks)
            if self._shares_outputs:
                earlier["masks"] = masks
        if self.keypoint_head is not None:
            keypoints = self._keypoints(self._heatmaps(features, rois), rois)
            values.append(keypoints)
            if self._shares_outputs:
                earlier["keypoints"] = keypoints
        scores = self._own_outputs(features, rois, earlier, values)
        if self._rescores:
            found, rows = _reranked(found, rows, scores)
        outputs: list[Tensor] = []
        for place in self._branch_places:
            outputs.append(into_slots(values[place], rows, found.count))
        return found, outputs

    def _train_branches(
        self,
        features: list[Tensor],
        samples: Samples,
        scores: Tensor,
        trained: Trained,
        gt: GroundTruth,
        targets: list[dict[str, Tensor]],
    ) -> None:
        """Adds their losses on the foreground `samples` to those of the stages."""
        rois = RoIs(samples.boxes, samples.image_index, samples.gt_labels, scores)
        earlier: dict[str, Tensor] = {}
        if self.mask_head is not None:
            loss, logits = self._train_masks(features, samples, targets, trained.logits.size(1))
            add_losses(trained.losses, {"loss_mask": loss}, "the mask branch")
            self._train_stage_masks(features, trained, gt, targets)
            if self._shares_outputs:
                earlier["masks"] = logits.sigmoid()
        if self.keypoint_head is not None:
            heatmaps = self._heatmaps(features, rois)
            loss = self._keypoint_loss(heatmaps, samples, gt, targets)
            add_losses(trained.losses, {"loss_keypoint": loss}, "the keypoint branch")
            if self._shares_outputs:
                earlier["keypoints"] = self._keypoints(heatmaps, rois)
        self._own_losses(features, rois, earlier, samples, gt, targets, trained.losses)


def _reranked(found: Detections, rows: Rows, scores: Tensor) -> tuple[Detections, Rows]:
    """By the rows' new `scores` [N], of which NaN counts as the lowest."""
    real = real_slots(found.count, found.scores.size(1))
    scores = into_slots(scores, rows, found.count)
    ranks = torch.where(real, torch.where(scores > -3e38, scores, -3e38), -float("inf"))
    order = ranks.sort(dim=1, descending=True)[1]
    boxes = found.boxes.gather(1, order.unsqueeze(2).expand_as(found.boxes))
    labels, source = found.labels.gather(1, order), found.source.gather(1, order)
    return (
        Detections(boxes, scores.gather(1, order), labels, source, found.count),
        Rows(rows.boxes, rows.image_index, rows.slot, rows.position.gather(1, order)),
    )
