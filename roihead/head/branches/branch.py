"""The protocol of a branch: what runs on each detection, and trains on the foreground."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor, nn

from ...structures.kinds import KINDS
from ..resizing import ClassChange
from ..sampling.samples import Samples

BranchLossFunction = Callable[[Tensor, Tensor, Samples], Tensor]  # takes the predictions, their targets and the samples


class RoIs(NamedTuple):
    """The N rows that a branch runs on: detections or, in training, foreground samples. Some may be padding."""

    boxes: Tensor  # [N, 4]
    image_index: Tensor  # [N] integers
    labels: Tensor  # [N] int64: in training the true ones
    scores: Tensor  # [N]: the box classifier's score for each row's label, with no gradient


class Branch(nn.Module):
    """The base class of a custom branch. Override `forward` and, if it trains, `losses`.

    Each output and target has a kind, which says how it follows a resize or a flip of the image:
        "values" stay as they are.
        "lengths" and "areas" grow and shrink with the image.
        "points" are [..., 2 or more], with x and y in pixels first.
        "boxes" are [..., 4].
        "oriented" are rotated boxes [..., 5].
        "masks" are [N, H, W] of bool or uint8 in a target, and in an output probabilities [N, M, M] within each box.
    Any other name in `roihead.structures.KINDS` serves too.

    Args:
        outputs: maps the name of each output to its kind. An output named "scores" replaces the detections' scores.
        targets: maps each key that the branch needs in the targets to its kind. Such a key has a row for every object.
        mask_size: the side M at which `losses` gets the targets that are masks.
    """

    def __init__(
        self, outputs: Mapping[str, str], targets: Mapping[str, str] | None = None, mask_size: int = 28
    ) -> None:
        super().__init__()
        # Tuples, since TorchScript unrolls loops over those.
        self.output_kinds = tuple(outputs.items())
        self.target_kinds = tuple((targets or {}).items())
        for name, kind in self.output_kinds + self.target_kinds:
            if kind not in KINDS:
                raise ValueError(f"the kind of {name!r} must be one of {', '.join(KINDS)}, not {kind!r}")
        self.mask_size = mask_size
        # Tells a `Branch` from a short-form branch (see custom.py) in a script, which has no `isinstance` for modules.
        # See "Note: conditions in TorchScript" in box/stage.py.
        self.is_long_form = True

    def forward(self, features: list[Tensor], rois: RoIs, earlier: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns the branch's outputs by name, each with a row for every RoI.

        `earlier` holds the outputs of the branches that ran before this branch. An output that was not declared in the
        constructor's `outputs` is passed only to `losses`.
        """
        raise NotImplementedError("a Branch must override forward")

    def losses(self, outputs: dict[str, Tensor], targets: dict[str, Tensor], samples: Samples) -> dict[str, Tensor]:
        """Returns the branch's losses by name.

        Args:
            outputs: everything that `forward` returned, and the outputs of the earlier branches.
            targets: for each declared key, the row of each sample's object. Masks are cropped to the samples' boxes, as
                [S, M, M]. Masks named NAME come with NAME_area [S], which counts each mask's pixels within its object's
                box.
            samples: the foreground samples. Multiply each row's loss by `samples.weights`, which is 0 for padding,
                and for an object that lacks one of the targets in the labels.
        """
        no_losses: dict[str, Tensor] = {}
        return no_losses

    def set_classes(self, labels: int) -> None:
        """Remakes any layers that depend on the classes. The head calls this when its classes change.

        `labels` is one more than the highest label that an RoI can have.
        """

    def change_classes(self, change: ClassChange) -> None:
        """Calls `set_classes`. An override can then restore the kept classes' weights, with `change.copy_kept`."""
        self.set_classes(change.num_labels)
