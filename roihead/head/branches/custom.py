"""The part of `RoIHead` that runs the user's branches.

A branch has one of two forms:
    The long form is a `Branch`, which declares any number of outputs and targets.
    The short form is any other module. It is called with (features, boxes, image_index, labels), and returns one
        tensor, which becomes an output with the branch's name. If the module has a method `loss(output, target,
        samples)`, it trains on the target of the same name.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ...ops import Detections
from ...ops.padding import Rows, into_slots
from ...structures.kinds import Masks, kind_named
from ..box.stage import add_losses
from ..resizing import ClassChange
from ..sampling.samples import Samples, crop_target_masks, gather_targets, samples_with_masks
from ..targets import GroundTruth, describe_width, has_width
from .branch import Branch, RoIs

_RESERVED_OUTPUTS = frozenset(
    [*Detections._fields, "masks", "keypoints", "keypoints_scores", "keypoints_visible", "images", "image_sizes"]
)
_RESERVED_TARGETS = frozenset(["count", "image_sizes", "ignore_boxes", "has_masks"])


class CustomBranches(nn.Module):
    """Predicts and trains the modules in `branches`. It is a mixin of `RoIHead`.

    A script has no `isinstance` for modules, so it knows a `Branch` by the attribute `is_long_form`.
    """

    if TYPE_CHECKING:
        branches: Any
        aligned_masks: bool
        _mask_kind_names: list[str]

    def _init_custom_branches(self, branches: Mapping[str, nn.Module], built_in: dict[str, str]) -> dict[str, str]:
        """Adds the branches, and returns the kind of each of their outputs.

        Args:
            built_in: maps "masks" and "keypoints" to their kinds, if the head has those branches. Each of the two names
                is both a target and an output.
        """
        self.branches = nn.ModuleDict(branches)
        target_kinds = {"boxes": "boxes", "labels": "values", **built_in}
        output_kinds: dict[str, str] = {}
        for name, branch in branches.items():
            if isinstance(branch, Branch):
                for key, kind in branch.target_kinds:
                    if key in _RESERVED_TARGETS or target_kinds.get(key, kind) != kind:
                        raise ValueError(f"the target {key!r} of the branch {name!r} already has another meaning")
                    target_kinds[key] = kind
                new_outputs = {key: kind for key, kind in branch.output_kinds if key != "scores"}
            else:
                new_outputs = {name: "values"}
            for key, kind in new_outputs.items():
                # "masks" is reserved, but a branch such as PointRend may give masks if the head has no mask branch.
                replaces_mask_branch = key == "masks" and isinstance(kind_named(kind), Masks) and key not in built_in
                if key in output_kinds or (key in _RESERVED_OUTPUTS and not replaces_mask_branch):
                    raise ValueError(
                        f"the output of a branch cannot be named {key!r}, which is already an input or an output"
                    )
                output_kinds[key] = kind

        long_forms = [branch for branch in branches.values() if isinstance(branch, Branch)]
        self._shares_outputs = len(long_forms) > 0  # only a `Branch` reads the outputs of earlier branches
        self._rescores = any("scores" in dict(branch.output_kinds) for branch in long_forms)
        return output_kinds

    def _custom_target_kinds(self) -> dict[str, str]:
        """Returns the kind of each target key that the custom branches need, other than the boxes and the labels."""
        kinds: dict[str, str] = {}
        for name, branch in self.branches.items():
            if hasattr(branch, "is_long_form"):
                for key, kind in branch.target_kinds:
                    if key not in ["boxes", "labels"]:
                        kinds[key] = kind
            elif hasattr(branch, "loss"):
                kinds[name] = "values"
        return kinds

    def _change_custom_classes(self, change: ClassChange) -> None:
        for branch in self.branches.values():
            if isinstance(branch, Branch):
                branch.change_classes(change)

    def _predict_custom(
        self,
        features: list[Tensor],
        rois: RoIs,
        earlier: dict[str, Tensor],
        outputs: list[Tensor],
        rows: Rows,
        count: Tensor,
    ) -> Tensor:
        """Appends the branches' padded outputs to `outputs`. Returns the scores, which a branch may have replaced.

        The unpadded outputs are also stored in `earlier`, for the branches that follow.
        """
        for name, branch in self.branches.items():
            if hasattr(branch, "is_long_form"):
                branch_outputs = branch(features, rois, earlier)
                for key, kind in branch.output_kinds:
                    output = branch_outputs[key]
                    if not torch.jit.is_scripting():  # the ONNX exporter cannot follow this check in a script
                        _check_output_width(key, kind, output)
                    earlier[key] = output
                    if key == "scores":
                        rois = _with_scores(rois, output)
                    else:
                        outputs.append(into_slots(output, rows, count))
            else:
                output = branch(features, rois.boxes, rois.image_index, rois.labels)
                outputs.append(into_slots(output, rows, count))
                if self._shares_outputs:
                    earlier[name] = output
        return rois.scores

    def _train_custom(
        self,
        features: list[Tensor],
        rois: RoIs,
        samples: Samples,
        gt: GroundTruth,
        targets: list[dict[str, Tensor]],
        losses: dict[str, Tensor],
        earlier: dict[str, Tensor],
    ) -> None:
        """Adds the branches' losses to `losses`, and their outputs to `earlier` for the branches that follow."""
        for name, branch in self.branches.items():
            if hasattr(branch, "is_long_form"):
                outputs = earlier.copy()
                outputs.update(branch(features, rois, earlier))
                for key, _ in branch.output_kinds:
                    earlier[key] = outputs[key]
                    if key == "scores":
                        rois = _with_scores(rois, outputs[key])
                sample_targets: dict[str, Tensor] = {}
                for key, kind in branch.target_kinds:
                    if kind in self._mask_kind_names:
                        masks, areas = _masks_and_areas(targets, key, samples, branch.mask_size, self.aligned_masks)
                        sample_targets[key] = masks
                        sample_targets[key + "_area"] = areas
                    else:
                        sample_targets[key] = gather_targets(targets, key, samples, gt)
                loss_samples = samples_with_masks(samples, targets, gt) if "masks" in sample_targets else samples
                is_labelled = _labelled_rows(targets, list(sample_targets.keys()), samples, gt)
                if is_labelled is not None:
                    loss_samples = _only_rows(loss_samples, is_labelled)
                    for key, _ in branch.output_kinds:
                        outputs[key] = _with_gradient_in(outputs[key], is_labelled)
                add_losses(losses, branch.losses(outputs, sample_targets, loss_samples), f"the branch '{name}'")
            elif hasattr(branch, "loss"):
                earlier[name] = branch(features, rois.boxes, rois.image_index, rois.labels)
                output = earlier[name]
                loss_samples = samples
                is_labelled = _labelled_rows(targets, [name], samples, gt)
                if is_labelled is not None:
                    loss_samples = _only_rows(samples, is_labelled)
                    output = _with_gradient_in(output, is_labelled)
                loss = branch.loss(output, gather_targets(targets, name, samples, gt), loss_samples)
                add_losses(losses, {"loss_" + name: loss}, f"the branch '{name}'")
            elif self._shares_outputs:
                earlier[name] = branch(features, rois.boxes, rois.image_index, rois.labels)


def labelled_key(key: str) -> str:
    """Returns the key of an optional target [N] of bool, which says which objects have a value for `key`."""
    return key + ".labelled"


def _labelled_rows(
    targets: list[dict[str, Tensor]], keys: list[str], samples: Samples, gt: GroundTruth
) -> Tensor | None:
    """Returns [S]: whether each sample's object has all of these targets. It is None if the targets do not say."""
    is_labelled: Tensor | None = None
    for key in keys:
        if labelled_key(key) in targets[0]:
            has_key = gather_targets(targets, labelled_key(key), samples, gt)
            is_labelled = has_key if is_labelled is None else is_labelled & has_key
    return is_labelled


def _only_rows(samples: Samples, is_kept: Tensor) -> Samples:
    """Gives the other rows a weight of 0, and keeps the mean of the weights at 1."""
    weights = samples.weights * is_kept
    weights = weights / weights.mean().clamp(min=1e-6)
    return Samples(samples.boxes, samples.image_index, samples.gt_index, samples.gt_boxes, samples.gt_labels, weights)


def _with_gradient_in(output: Tensor, is_kept: Tensor) -> Tensor:
    """Lets only these rows train, even through a loss that takes no notice of the samples' weights."""
    return torch.where(is_kept.view([-1] + [1] * (output.dim() - 1)), output, output.detach())


def _with_scores(rois: RoIs, scores: Tensor) -> RoIs:
    return RoIs(rois.boxes, rois.image_index, rois.labels, scores.detach().float())


def _check_output_width(key: str, kind_name: str, output: Tensor) -> None:
    kind = kind_named(kind_name)
    width_limits = (kind.min_width, kind.max_width)
    if not has_width(list(output.shape), width_limits):
        raise ValueError(
            f"the output '{key}' holds {kind_name}, so its shape {list(output.shape)} must end in "
            f"{describe_width(width_limits)}"
        )


def _masks_and_areas(
    targets: list[dict[str, Tensor]], key: str, samples: Samples, side: int, aligned: bool
) -> tuple[Tensor, Tensor]:
    """Returns each object's mask within its sample's box, and the mask's area in pixels within the object's box."""
    if samples.boxes.size(1) != 4:
        raise ValueError(f"the masks of '{key}' need upright boxes")
    masks = crop_target_masks(targets, key, samples, samples.boxes, (side, side), aligned)
    gt_size = samples.gt_boxes[:, 2:] - samples.gt_boxes[:, :2]
    # The mean of a mask cropped to its object's box is the fraction of that box which the mask covers.
    covered_share = crop_target_masks(targets, key, samples, samples.gt_boxes, (side, side), aligned=True).mean([1, 2])
    return masks, covered_share * gt_size[:, 0] * gt_size[:, 1]
