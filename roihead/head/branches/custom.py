"""The part of `RoIHead` that runs the user's branches: each a `Branch`, or the short form with one tensor."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from ...ops import Detections
from ...ops.padding import Rows, into_slots
from ..box.stage import add_losses
from ..sampling.samples import Samples, matched, matched_masks
from ..targets import GroundTruth
from .branch import Branch, RoIs

_TAKEN_NAMES = {*Detections._fields, "masks", "keypoints", "keypoints_scores", "images", "image_sizes"}


class CustomBranches(nn.Module):
    if TYPE_CHECKING:
        branches: Any
        aligned_masks: bool

    def _add_branches(self, branches: Mapping[str, nn.Module], built_in_targets: dict[str, str]) -> dict[str, str]:
        """Returns the kind of each of their outputs."""
        self.branches = nn.ModuleDict(branches)
        outputs: dict[str, str] = {}
        targets = {"boxes": "boxes", "labels": "values", **built_in_targets}
        for name, branch in branches.items():
            own = dict(branch.output_kinds) if isinstance(branch, Branch) else {name: "values"}
            if isinstance(branch, Branch):
                own.pop("scores", None)
                for key, kind in branch.target_kinds:
                    if key in ("count", "image_sizes", "ignore_boxes") or targets.setdefault(key, kind) != kind:
                        raise ValueError(f"the target {key!r} of the branch {name!r} already has another meaning")
            is_the_mask_branch = own.get("masks") == "masks" and "masks" not in built_in_targets
            if taken := own.keys() & {*_TAKEN_NAMES - ({"masks"} if is_the_mask_branch else set()), *outputs}:
                raise ValueError(
                    f"the output of a branch cannot be named {taken.pop()!r}, which is already an input or an output"
                )
            outputs |= own
        long_forms = [branch for branch in branches.values() if isinstance(branch, Branch)]
        self._shares_outputs = bool(long_forms)
        self._rescores = any("scores" in dict(branch.output_kinds) for branch in long_forms)
        return outputs

    def _own_targets(self) -> dict[str, str]:
        kinds: dict[str, str] = {}
        for name, branch in self.branches.items():
            if hasattr(branch, "is_long_form"):
                for key, kind in branch.target_kinds:
                    if key not in ["boxes", "labels"]:
                        kinds[key] = kind
            elif hasattr(branch, "loss"):
                kinds[name] = "values"
        return kinds

    def _own_outputs(
        self,
        features: list[Tensor],
        rois: RoIs,
        earlier: dict[str, Tensor],
        values: list[Tensor],
        rows: Rows,
        count: Tensor,
    ) -> Tensor:
        """Appends their padded outputs to `values`, and returns the scores."""
        for name, branch in self.branches.items():
            if hasattr(branch, "is_long_form"):
                outputs = branch(features, rois, earlier)
                for key, _ in branch.output_kinds:
                    earlier[key] = outputs[key]
                    if key == "scores":
                        rois = RoIs(rois.boxes, rois.image_index, rois.labels, outputs[key].detach().float())
                    else:
                        values.append(into_slots(outputs[key], rows, count))
            else:
                value = branch(features, rois.boxes, rois.image_index, rois.labels)
                values.append(into_slots(value, rows, count))
                if self._shares_outputs:
                    earlier[name] = value
        return rois.scores

    def _own_losses(
        self,
        features: list[Tensor],
        rois: RoIs,
        earlier: dict[str, Tensor],
        samples: Samples,
        gt: GroundTruth,
        targets: list[dict[str, Tensor]],
        losses: dict[str, Tensor],
    ) -> None:
        """Adds theirs to `losses`."""
        for name, branch in self.branches.items():
            if hasattr(branch, "is_long_form"):
                outputs = earlier.copy()
                wanted: dict[str, Tensor] = {}
                outputs.update(branch(features, rois, earlier))
                for key, _ in branch.output_kinds:
                    earlier[key] = outputs[key]
                    if key == "scores":
                        rois = RoIs(rois.boxes, rois.image_index, rois.labels, outputs[key].detach().float())
                for key, kind in branch.target_kinds:
                    if kind == "masks":
                        wanted.update(_masks_and_areas(targets, key, samples, branch.mask_size, self.aligned_masks))
                    else:
                        wanted[key] = matched(targets, key, samples, gt)
                add_losses(losses, branch.losses(outputs, wanted, samples), f"the branch '{name}'")
            elif hasattr(branch, "loss"):
                earlier[name] = branch(features, rois.boxes, rois.image_index, rois.labels)
                loss = branch.loss(earlier[name], matched(targets, name, samples, gt), samples)
                add_losses(losses, {"loss_" + name: loss}, f"the branch '{name}'")
            elif self._shares_outputs:
                earlier[name] = branch(features, rois.boxes, rois.image_index, rois.labels)


def _masks_and_areas(
    targets: list[dict[str, Tensor]], key: str, samples: Samples, side: int, aligned: bool
) -> dict[str, Tensor]:
    if samples.boxes.size(1) != 4:
        raise ValueError(f"the masks of '{key}' need upright boxes")
    size = samples.gt_boxes[:, 2:] - samples.gt_boxes[:, :2]
    share = matched_masks(targets, key, samples, samples.gt_boxes, (side, side), True).mean([1, 2])
    return {
        key: matched_masks(targets, key, samples, samples.boxes, (side, side), aligned),
        key + "_area": share * size[:, 0] * size[:, 1],
    }
