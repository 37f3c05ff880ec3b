"""The targets that come from the fields of the labels: those of attributes, and those of a factory's own branches."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.fields import Field, shown, survey_fields
from ..detector import Detector
from ..head.branches.attributes import AttributeBranch, attributes_of
from ..head.branches.branch import Branch
from ..head.branches.custom import labelled_key
from ..head.targets import describe_width, has_width
from ..structures.annotation import Annotation
from ..structures.attributes import Attribute, Fields, as_boolean, as_number, as_text, field_named
from ..structures.dataset import Sample, annotations_of, list_some
from ..structures.kinds import Masks, Sizes, Values, kind_named
from .attributes import describe_attribute

_BUILT_IN_TARGETS = ("boxes", "labels", "masks", "keypoints")
_ROTATED_KINDS = ("points", "boxes", "oriented")  # those that `augmentation.rotate` moves


@dataclass(frozen=True)
class BranchField:
    """A field that a factory's branch has declared as a target."""

    kind: str
    shape: tuple[int, ...]  # of one object's value
    indices: Mapping[Any, int] | None = None  # of text or booleans. Numbers have none

    def read(self, value: Any) -> Any:
        """Returns one object's index or numbers, or None if it has none."""
        if self.indices is not None:
            return self.indices.get(as_boolean(value) if True in self.indices else as_text(value))
        if not self.shape:
            return as_number(value)
        numbers = np.array(value if isinstance(value, list) else [], np.float32)
        return numbers if numbers.size and np.isfinite(numbers).all() else None


@dataclass(frozen=True)
class FieldTargets:
    """Makes these targets, and follows the changes to an image that their kinds do not describe.

    An object without a value has NaN for an attribute. For a branch's field it has zeros, and False in a further key.
    """

    attributes: Sequence[Attribute] = ()
    branch_fields: Mapping[str, BranchField] = field(default_factory=dict)

    @classmethod
    def for_model(cls, model: Detector, samples: Sequence[Sample]) -> "FieldTargets":
        """Raises if the training images' labels lack a field that a branch needs, or if it does not suit its kind."""
        needed: dict[str, tuple[str, str]] = {}
        for name, branch in model.roi_heads.branches.items():
            if isinstance(branch, Branch) and not isinstance(branch, AttributeBranch):
                needed |= {key: (name, kind) for key, kind in branch.target_kinds if key not in _BUILT_IN_TARGETS}
            elif not isinstance(branch, Branch) and hasattr(branch, "loss"):
                needed[name] = name, "values"
        fields = survey_fields(samples) if needed else {}
        for key, (name, kind) in needed.items():
            if isinstance(kind_named(kind), Masks):
                raise ValueError(f"the branch {name!r} trains on the masks {key!r}, but labels have only `masks`")
            if key not in fields:
                others = f"They have {list_some(map(shown, fields))}" if fields else "They have no fields"
                raise ValueError(f"the branch {name!r} trains on {key!r}, but no object has such a field. {others}")
        branch_fields = {key: _plan_branch_field(fields[key], kind) for key, (_, kind) in needed.items()}
        return cls(attributes_of(model.roi_heads), branch_fields)

    @property
    def kinds(self) -> dict[str, str]:
        """The name of each key's kind."""
        kinds = {attribute.column: attribute.kind for attribute in self.attributes}
        for key, branch_field in self.branch_fields.items():
            kinds |= {key: branch_field.kind, labelled_key(key): "values"}
        return kinds

    def __call__(self, objects: Sequence[Annotation], x_scale: float, y_scale: float) -> dict[str, Tensor]:
        """Returns the targets of these objects, on an image that is stretched by these factors."""
        target = {}
        for attribute in self.attributes:
            values: list[Any] = [attribute.value_in(item.attributes) for item in objects]
            if attribute.values:
                indices = {value: index for index, value in enumerate(attribute.values)}
                values = [indices.get(value) for value in values]
            numbers = [math.nan if value is None else value for value in values]
            target[attribute.column] = torch.tensor(numbers, dtype=torch.float32)
        for key, branch_field in self.branch_fields.items():
            values = [branch_field.read(field_named(item.attributes, key)) for item in objects]
            rows = np.zeros((len(objects), *branch_field.shape), np.int64 if branch_field.indices else np.float32)
            for row, value in enumerate(values):
                if value is not None:
                    rows[row] = value
            target[key] = torch.from_numpy(rows)
            target[labelled_key(key)] = torch.tensor([value is not None for value in values], dtype=torch.bool)
        return {key: kind_named(kind).scale(target[key], x_scale, y_scale) for key, kind in self.kinds.items()}

    def in_crop(self, fields: Fields | None, top: int, left: int, is_cut: bool) -> Fields | None:
        """Returns an object's fields in a crop. An object that the crop cuts loses its sizes, which are the whole's."""
        if not fields:
            return None
        moved = dict(fields)
        for attribute in self.attributes:
            if is_cut and attribute.size_power:
                moved.pop(attribute.name, None)
        for key, branch_field in self.branch_fields.items():
            kind = kind_named(branch_field.kind)
            value = branch_field.read(fields.get(key))
            if is_cut and isinstance(kind, Sizes):
                moved.pop(key, None)
            elif branch_field.shape and value is not None:
                moved[key] = kind.shift(value[None], -left, -top)[0].tolist()
        return moved

    def after_flip(self, target: dict[str, Tensor], axis: int) -> dict[str, Tensor]:
        """Mirrors the attributes that are marked for it, and takes out those of which a flip's effect is unknown."""
        flipped = dict(target)
        for attribute in self.attributes:
            values = target[attribute.column]
            if attribute.on_flip == "negate" and axis == 0:
                values = -values
            elif attribute.swaps and axis == 0:
                mirrored = values.new_tensor(attribute.swaps)[values.nan_to_num().long()]
                values = torch.where(values.isnan(), values, mirrored)
            elif attribute.on_flip != "fixed":
                values = torch.full_like(values, math.nan)
            flipped[attribute.column] = values
        return flipped

    def after_rotation(self, target: dict[str, Tensor]) -> dict[str, Tensor]:
        """Takes out what a rotation may have changed, and did not move."""
        target = self.after_unknown_change(target)
        for key, branch_field in self.branch_fields.items():
            is_unchanged = isinstance(kind_named(branch_field.kind), Values | Sizes)
            if not is_unchanged and branch_field.kind not in _ROTATED_KINDS:
                target[labelled_key(key)] = torch.zeros_like(target[labelled_key(key)])
        return target

    def after_unknown_change(self, target: dict[str, Tensor]) -> dict[str, Tensor]:
        """Takes out the attributes that are not marked as fixed."""
        unsafe = [attribute.column for attribute in self.attributes if attribute.on_flip != "fixed"]
        return target | {column: torch.full_like(target[column], math.nan) for column in unsafe}

    def describe(self, samples: Sequence[Sample]) -> list[str]:
        """Returns the lines that tell the user what is learned from the fields of these training images."""
        lines = []
        objects = [item for item in annotations_of(samples) if item.is_object] if self.attributes else []
        unmarked = []
        for attribute in self.attributes:
            count = sum(attribute.value_in(item.attributes) is not None for item in objects)
            source = f"from {count:,} of {len(objects):,} objects" if count else "which these labels lack"
            lines.append(f"  attribute {describe_attribute(attribute)}, {source}")
            if count and attribute.on_flip == "unknown":
                unmarked.append(shown(attribute.name))
        if unmarked:
            lines.append(
                f"  flipped and rotated images do not teach {list_some(unmarked)}. To use them too, give "
                f"{unmarked[0]}:fixed if they leave it as it is, or a mark such as side:left=right"
            )
        for key, branch_field in self.branch_fields.items():
            numbered = [f"{index} is {shown(value)}" for value, index in (branch_field.indices or {}).items()]
            lines.append(f"  target {shown(key)}: {list_some(numbered) or branch_field.kind}")
        return lines


def _plan_branch_field(field: Field, kind_name: str) -> BranchField:
    name = shown(field.name)
    kind = kind_named(kind_name)
    if field.type == "mixed":
        raise ValueError(f"the field {name} has both numbers and text, and a branch's target must be one of them")
    if field.type in ("text", "boolean") and isinstance(kind, Values):
        values = [False, True] if field.type == "boolean" else sorted(field.counts())
        return BranchField(kind_name, (), {value: index for index, value in enumerate(values)})
    try:
        shapes = {np.array(value, np.float32).shape for value in field.values}
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"the field {name} must hold numbers, as a target of the kind {kind_name}: {error}") from error
    if len(shapes) > 1:
        raise ValueError(f"the field {name} must have one shape, but has {list_some(map(str, sorted(shapes)))}")
    [shape] = shapes
    limits = kind.min_width, kind.max_width
    if not has_width([1, *shape], limits):
        raise ValueError(f"the field {name} holds {kind_name}, so its shape must end in {describe_width(limits)}")
    return BranchField(kind_name, shape)
