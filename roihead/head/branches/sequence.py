"""The part of `RoIHead` that runs its branches in turn: masks, keypoints, and then the user's."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...ops import Detections
from ...ops.padding import Rows, into_slots, real_slots
from ..box.stage import Trained, add_losses
from ..sampling.samples import Samples
from ..targets import GroundTruth
from .branch import RoIs
from .custom import CustomBranches
from .keypoint import KeypointBranch
from .mask import MaskBranch


class Branches(MaskBranch, KeypointBranch, CustomBranches):
    if TYPE_CHECKING:
        _branch_places: tuple[int, ...]  # their outputs' indices, as a tuple that TorchScript unrolls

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
        self, features: list[Tensor], found: Detections, rows: Rows, classes: int, outputs: list[Tensor]
    ) -> Tensor:
        """Appends their padded outputs to `outputs`. Returns each row's score, which a branch may have changed."""
        labels, scores = found.labels.flatten().index_select(0, rows.slot), found.scores.flatten()
        rois = RoIs(rows.boxes, rows.image_index, labels.long(), scores.index_select(0, rows.slot))
        earlier: dict[str, Tensor] = {}
        if self.mask_head is not None:
            masks = self._masks(features, rois, classes)
            outputs.append(into_slots(masks, rows, found.count))
            if self._shares_outputs:
                earlier["masks"] = masks
        if self.keypoint_head is not None:
            keypoints = self._keypoints(self._heatmaps(features, rois), rois)
            outputs.append(into_slots(keypoints, rows, found.count))
            if self._shares_outputs:
                earlier["keypoints"] = keypoints
        return self._own_outputs(features, rois, earlier, outputs, rows, found.count)

    def _reranked(self, outputs: list[Tensor], scores: Tensor, count: Tensor) -> list[Tensor]:
        """By their new `scores` [B, D], of which NaN counts as the lowest."""
        ranks = torch.where(
            real_slots(count, scores.size(1)), torch.where(scores > -3e38, scores, -3e38), -float("inf")
        )
        order = ranks.sort(dim=1, descending=True)[1]
        rows = order + torch.arange(order.size(0), device=order.device).unsqueeze(1) * order.size(1)
        boxes, labels, source = outputs[0].flatten(0, 1)[rows], outputs[2].gather(1, order), outputs[3].gather(1, order)
        ranked = [boxes, scores.gather(1, order), labels, source, count]
        for place in self._branch_places:
            ranked.append(outputs[place].flatten(0, 1)[rows])
        return ranked

    def _train_branches(
        self,
        features: list[Tensor],
        samples: Samples,
        scores: Tensor,
        losses: dict[str, Tensor],
        trained: Trained,
        gt: GroundTruth,
        targets: list[dict[str, Tensor]],
    ) -> None:
        """Adds their losses on the foreground `samples` to those of the stages."""
        rois = RoIs(samples.boxes, samples.image_index, samples.gt_labels, scores)
        earlier: dict[str, Tensor] = {}
        if self.mask_head is not None and self.mask_loss is not None:
            loss, logits = self._train_masks(features, samples, targets, trained.logits.size(1))
            add_losses(losses, {"loss_mask": loss}, "the mask branch")
            self._train_stage_masks(features, losses, trained, gt, targets)
            if self._shares_outputs:
                earlier["masks"] = logits.sigmoid()
        if self.keypoint_head is not None and self.keypoint_loss is not None:
            heatmaps = self._heatmaps(features, rois)
            loss = self._keypoint_loss(heatmaps, samples, gt, targets)
            add_losses(losses, {"loss_keypoint": loss}, "the keypoint branch")
            if self._shares_outputs:
                earlier["keypoints"] = self._keypoints(heatmaps, rois)
        self._own_losses(features, rois, earlier, samples, gt, targets, losses)
