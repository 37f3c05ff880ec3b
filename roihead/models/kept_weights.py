"""Makes a model's weights follow their classes and keypoints by name, when it is fine-tuned on other data."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from torch import Tensor

from ..data.categories import fold_name, has_names
from ..head import RoIHead
from ..head.resizing import output_rows
from .checkpoints import list_a_few


@dataclass(frozen=True)
class KeptNames:
    """Which of the data's classes, or of its keypoints, start from trained weights.

    Attributes:
        noun: "classes" or "keypoints".
        kept, new: the data's names that keep their weights, and those that start from random ones.
        by_name: False if the model or the data has no names, so that only their numbers were compared.
    """

    noun: str
    kept: list[str]
    new: list[str]
    by_name: bool

    def __str__(self) -> str:
        parts = []
        if self.kept:
            rule = "by name" if self.by_name else "by their order, for want of names"
            parts.append(f"{len(self.kept)} keep their weights {rule} ({list_a_few(self.kept, ', ')})")
        if self.new:
            parts.append(f"{len(self.new)} start anew ({list_a_few(self.new, ', ')})")
        return f"{self.noun}: {' and '.join(parts)}"


def follow_classes(head: RoIHead, names_by_label: Sequence[str] | None, new_names: Sequence[str]) -> KeptNames:
    """Gives the head the data's classes, in place. Each class that the head had keeps its weights.

    A new class's mask starts as the mean of the old classes', which outlines most objects with no training.

    Args:
        names_by_label: the head's names, with or without the background's, or None if they are unknown.
        new_names: the data's names in the order of their labels, without the background.
    """
    old_names = list(names_by_label or [])
    if len(old_names) == head.num_classes:
        del old_names[-1 if head.background_last else 0]
    old_indices, result = _match("classes", old_names, head.num_classes - 1, new_names)
    first_label = 0 if head.background_last else 1
    mean_masks = [rows.mean(0) for rows in _mask_rows(head)]
    head.set_classes(len(new_names) + 1, {new + first_label: old + first_label for new, old in old_indices.items()})
    new_indices = [index for index in range(len(new_names)) if index not in old_indices]
    for rows, mean in zip(_mask_rows(head), mean_masks, strict=True):
        if len(rows) == len(new_names):
            rows[new_indices] = mean
    return result


def lend_mask_weights(head: RoIHead, class_names: Sequence[str], borrowers: Collection[str]) -> None:
    """Gives the classes in `borrowers`, which have no masks to learn from, the mean of the others' mask weights."""
    borrowing = [index for index, name in enumerate(class_names) if name in borrowers]
    lending = [index for index, name in enumerate(class_names) if name not in borrowers]
    if borrowing and lending:
        for rows in _mask_rows(head):
            if len(rows) == len(class_names):
                rows[borrowing] = rows[lending].mean(0)


def _mask_rows(head: RoIHead) -> list[Tensor]:
    """Returns views of the mask predictors' last weights and biases: a row for each class, or one for them all."""
    first_label = 0 if head.background_last else 1
    views = [rows for layer in head.mask_output_layers() for rows in output_rows(layer)]
    return [rows if len(rows) == 1 else rows[first_label : first_label + head.num_classes - 1] for rows in views]


def follow_keypoints(head: RoIHead, old_names: Sequence[str] | None, new_names: Sequence[str], count: int) -> KeptNames:
    """Gives a head with a keypoint branch the data's `count` keypoints, in place, as `follow_classes` does."""
    if len(new_names) != count:
        new_names = [str(index) for index in range(count)]
    old_indices, result = _match("keypoints", old_names or [], head.num_keypoints, new_names)
    head.set_keypoints(count, old_indices)
    return result


def _match(
    noun: str, old_names: Sequence[str], old_count: int, new_names: Sequence[str]
) -> tuple[dict[int, int], KeptNames]:
    """Returns the old index of each new index that has one, and the same in words."""
    old_folded = set(map(fold_name, old_names))
    new_folded = set(map(fold_name, new_names))
    # Numbers are names too, as those of coins are, if one side has all of the other's.
    are_names = (has_names(old_names) and has_names(new_names)) or old_folded <= new_folded or new_folded <= old_folded
    by_name = len(old_names) == old_count and are_names
    if by_name:
        old_indices = _match_names(new_names, old_names)
    elif len(new_names) == old_count:
        old_indices = {index: index for index in range(old_count)}
    else:
        old_indices = {}
    kept = [name for index, name in enumerate(new_names) if index in old_indices]
    new = [name for index, name in enumerate(new_names) if index not in old_indices]
    return old_indices, KeptNames(noun, kept, new, by_name)


def _match_names(new_names: Sequence[str], old_names: Sequence[str]) -> dict[int, int]:
    """Returns the old index of each new name that has one. Exact spelling decides between names that fold alike."""
    by_spelling = {name: index for index, name in enumerate(old_names)}
    by_folded_name = {fold_name(name): index for index, name in enumerate(old_names)}
    return {
        index: by_spelling.get(name, by_folded_name[fold_name(name)])
        for index, name in enumerate(new_names)
        if fold_name(name) in by_folded_name
    }
