"""Runs a user's torchvision v2 transform on a training image, and makes the whole target follow it.

Note: what the transform sees
It gets an image and a dict, as in torchvision's own detection examples. torchvision allows one set of boxes, so the
ignored regions are further rows of it, and all other geometry goes as points or masks. `SanitizeBoundingBoxes` drops
rows only from the boxes, the masks and `labels`. So `labels` holds each row's number, which shows who is left.
"""

import contextlib
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision import tv_tensors
from torchvision.ops import box_area
from torchvision.transforms import v2

from .. import rotated
from ..structures.kinds import BOXES, ORIENTED_BOXES, Sizes, kind_named
from ..structures.mask_columns import crop_to_object
from ..structures.masks import CroppedMask
from ..structures.metadata import Size
from .fields import FieldTargets
from .masks import stack_masks
from .targets import Target

if not hasattr(tv_tensors, "KeyPoints"):
    raise ImportError("a transform needs torchvision 0.23 or later: pip install -U torchvision")

_MIN_BOX_SIDE = 1.0  # pixels. An object is dropped if the transform cuts it down to less
_BOX_KINDS = {"boxes": BOXES, "oriented": ORIENTED_BOXES}
_MOVED_KINDS = ("points", "masks", *_BOX_KINDS)
_KNOWN_KINDS = ("values", "lengths", "areas", *_MOVED_KINDS)
_MAX_SHEAR = 0.02  # a transform that mixes x and y by more than this, about a degree, counts as a rotation
_MIN_WHOLE_SHARE = 0.95  # of an object's box. With less of it in the image, the object is cut
_CORNERS = "corners"  # the key of each object's box as four points, which also show how it was turned


class _Points(tv_tensors.KeyPoints):  # type: ignore[misc]
    """Points that flip as boxes do. torchvision flips its own as indices of pixels, which is one pixel off."""


def _flip_points(points: _Points, axis: int) -> Any:
    flipped = points.as_subclass(Tensor).clone()
    flipped[..., axis] = points.canvas_size[1 - axis] - flipped[..., axis]
    return _Points(flipped, canvas_size=points.canvas_size)


v2.functional.register_kernel("horizontal_flip", _Points)(lambda points: _flip_points(points, 0))
v2.functional.register_kernel("vertical_flip", _Points)(lambda points: _flip_points(points, 1))


@dataclass
class UserTransform:
    """A user's transform, for the targets of one model.

    Attributes:
        kinds: the name of the kind of each key of a target. Other keys hold values that do not move.
        flip_indices: for each keypoint, the index of its mirror image.
        has_fixed_size: whether the model takes images of only one size.
        fields: says what a flip and a rotation do to the attributes.
    """

    transform: Callable[..., Any]
    kinds: Mapping[str, str]
    flip_indices: Sequence[int] | None = None
    has_fixed_size: bool = False
    fields: FieldTargets = field(default_factory=FieldTargets)

    def __post_init__(self) -> None:
        for key, kind in self.kinds.items():
            if kind not in _KNOWN_KINDS:
                raise ValueError(f"a transform cannot move the target {key!r}, whose kind is {kind!r}")
        for part in _parts_of(self.transform):
            name = type(part).__name__
            if name == "Normalize":
                raise ValueError("the model normalises its images itself, so leave Normalize out of the transform")
            if type(part).__module__ == "torchvision.transforms.transforms":
                raise ValueError(f"{name} would not move the labels. Take it from torchvision.transforms.v2")

    def __call__(
        self, image: Tensor, target: Target, masks: list[CroppedMask], largest_size: Callable[[Size], Size]
    ) -> tuple[Tensor, Target, list[CroppedMask]]:
        """Transforms one example. `largest_size` gives the largest size at which the model takes such an image."""
        count = len(target["boxes"])
        inputs = self._wrap(target, masks, (image.size(1), image.size(2)))
        with _seeded_from_torch():
            result = self.transform(tv_tensors.Image(image), dict(inputs))
        image, outputs = _check_result(result, inputs, channels=len(image))
        size = image.size(1), image.size(2)
        limit = largest_size(size)
        if size != limit and (self.has_fixed_size or size[0] > limit[0] or size[1] > limit[1]):
            image, outputs = v2.Resize(limit)(tv_tensors.Image(image), outputs)
            size = limit

        rows = outputs["labels"]
        moved = {key: _rows_of(outputs[key].as_subclass(Tensor), rows) for key in inputs}
        extent = torch.tensor([size[1], size[0]])
        boxes = moved["boxes"].clamp(min=0).minimum(extent.repeat(2))
        old_boxes = inputs["boxes"].as_subclass(Tensor)[rows]
        min_sides = ((old_boxes[:, 2:] - old_boxes[:, :2]) / 2).clamp(max=_MIN_BOX_SIDE)  # a tiny object may stay
        is_visible = (boxes[:, 2:] - boxes[:, :2] > min_sides).all(1)
        is_object = is_visible & (rows < count)
        if masks:  # a crop may leave a corner of the box, and nothing of the object
            had_mask = torch.tensor([bool(mask.pixels.any()) for mask in masks])[rows.clamp(max=count - 1)]
            is_object &= moved["masks"].flatten(1).any(1).bool() | ~had_mask
        is_region = is_visible & (rows >= count)
        if self.kinds["boxes"] == "oriented":  # as in a rotation, it is ignored once its centre has left the image
            has_left = is_object & ~_is_inside(moved[_CORNERS].mean(1), extent)
            is_region |= has_left
            is_object &= ~has_left

        moved = {key: values[is_object] for key, values in (moved | {"boxes": boxes}).items()}
        new_target = self._unwrap(target, moved, extent) | {"ignore_boxes": boxes[is_region]}
        new_masks = [_crop_to_object(mask) for mask in moved["masks"]] if masks else []
        return image.as_subclass(Tensor), new_target, new_masks

    def _wrap(self, target: Target, masks: list[CroppedMask], size: Size) -> dict[str, Any]:
        """Returns the dict that the transform gets, with a row for each object and then for each ignored region."""
        regions = target["ignore_boxes"]

        def with_regions(values: Tensor) -> Tensor:
            return torch.cat([values, values.new_zeros(len(regions), *values.shape[1:])])

        corners = _corners(target["boxes"], self.kinds["boxes"])
        boxes = torch.cat([_enclose(corners), regions])
        inputs = {
            "boxes": tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=size),
            "labels": torch.arange(len(boxes)),
            _CORNERS: _Points(with_regions(corners), canvas_size=size),
        }
        if masks:
            inputs["masks"] = tv_tensors.Mask(with_regions(stack_masks(masks, size)))
        for key, values in target.items():
            kind = self.kinds.get(key, "values")
            if key in ("boxes", "ignore_boxes") or kind not in _MOVED_KINDS:
                continue
            if kind == "masks":
                inputs[key] = tv_tensors.Mask(with_regions(values))
            else:
                points = values[..., :2] if kind == "points" else _corners(values, kind)
                inputs[key] = _Points(with_regions(points), canvas_size=size)
        return inputs

    def _unwrap(self, target: Target, moved: Target, extent: Tensor) -> Target:
        """Returns the target of the objects in `moved`."""
        old_corners = _corners(target["boxes"], self.kinds["boxes"])[moved["labels"]]
        growth = (_areas(moved[_CORNERS]) / _areas(old_corners)).abs().sqrt()
        new_target = {}
        for key, values in target.items():
            if key == "ignore_boxes":
                continue
            kind = self.kinds.get(key, "values")
            values = values[moved["labels"]]
            if kind == "oriented":
                values = _fit_rectangles(moved[_CORNERS if key == "boxes" else key])
            elif kind == "boxes":
                values = moved[key] if key == "boxes" else _enclose(moved[key])
            elif kind == "points":
                values[..., :2] = moved[key]
            elif kind == "masks":
                values = moved[key]
            elif isinstance(sizes := kind_named(kind), Sizes):
                values = values * growth.view(-1, *[1] * (values.dim() - 1)) ** sizes.power
            new_target[key] = values
        if "keypoints" in new_target:
            keypoints = new_target["keypoints"]
            keypoints[..., 2] *= _is_inside(keypoints[..., :2], extent)
        if len(old_corners) == 0:
            return new_target
        self._forget_sizes_of_cut_objects(new_target, moved)
        return self._follow_directions(new_target, _linear_map(old_corners, moved[_CORNERS]))

    def _forget_sizes_of_cut_objects(self, target: Target, moved: Target) -> None:
        """Takes out the sizes of the objects that the image's edge cuts, in place. They are those of the whole."""
        is_cut = box_area(moved["boxes"]) < _MIN_WHOLE_SHARE * box_area(_enclose(moved[_CORNERS]))
        for attribute in self.fields.attributes:
            if attribute.size_power:
                target[attribute.column][is_cut] = torch.nan

    def _follow_directions(self, target: Target, matrix: Tensor) -> Target:
        """Swaps what has a side if the image was mirrored, and takes out the attributes that a rotation may change."""
        if "keypoints" in target and self.flip_indices and torch.det(matrix) < 0:
            target["keypoints"] = target["keypoints"][:, list(self.flip_indices)]
        stretches = matrix.diagonal()
        if (matrix - stretches.diag()).abs().max() > _MAX_SHEAR * stretches.abs().max():
            return self.fields.after_rotation(target)
        for axis in (0, 1):
            if stretches[axis] < 0:
                target = self.fields.after_flip(target, axis)
        return target


def _parts_of(transform: Any) -> Iterator[Any]:
    """Yields a transform, and all that it holds if it is a `Compose` or the like."""
    yield transform
    for part in getattr(transform, "transforms", ()):
        yield from _parts_of(part)


@contextlib.contextmanager
def _seeded_from_torch() -> Iterator[None]:
    """Makes Python's and NumPy's global generators follow torch's, which the step has seeded, and restores them."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    seed = int(torch.randint(2**31, []))
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _check_result(result: Any, inputs: Mapping[str, Any], channels: int) -> tuple[Tensor, dict[str, Any]]:
    """Returns the transform's image as floats, and its target. Raises if they cannot be trained on."""
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if not is_pair or not isinstance(result[0], Tensor) or not isinstance(result[1], Mapping):
        raise ValueError("the transform must return an image as a tensor, and the target")
    image, outputs = result
    if image.dim() != 3 or len(image) != channels:
        raise ValueError(f"the transform must return an image of shape [{channels}, H, W], not {list(image.shape)}")
    if missing := [key for key in inputs if key not in outputs]:
        raise ValueError(f"the transform must return every key of the target, but leaves out {', '.join(missing)}")
    rows = outputs["labels"]
    if rows.dtype != torch.int64 or not torch.isin(rows, torch.arange(len(inputs["boxes"]))).all():
        raise ValueError("the target's labels hold each object's number. The transform may drop some, but change none")
    return v2.functional.to_dtype_image(image.as_subclass(Tensor), torch.float32, scale=True), dict(outputs)


def _rows_of(values: Tensor, rows: Tensor) -> Tensor:
    """Returns the values of the rows that are left, whether or not the transform has dropped the others from them."""
    return values if len(values) == len(rows) else values[rows]


def _corners(boxes: Tensor, kind: str) -> Tensor:
    """Returns [..., 4, 2], clockwise."""
    return torch.as_tensor(_BOX_KINDS[kind].corners(boxes.numpy()), dtype=torch.float32)


def _enclose(corners: Tensor) -> Tensor:
    return torch.cat([corners.amin(-2), corners.amax(-2)], -1)


def _fit_rectangles(corners: Tensor) -> Tensor:
    return torch.as_tensor(rotated.from_corners(corners.numpy()), dtype=torch.float32)


def _is_inside(points: Tensor, extent: Tensor) -> Tensor:
    return ((points >= 0) & (points <= extent)).all(-1)


def _sides(corners: Tensor) -> Tensor:
    """Returns [N, 2, 2]: the two sides that leave each box's first corner, as vectors."""
    return corners[:, [1, 3]] - corners[:, :1]


def _areas(corners: Tensor) -> Tensor:
    """Returns each box's area, which is negative if it was mirrored."""
    return torch.det(_sides(corners))


def _linear_map(old_corners: Tensor, new_corners: Tensor) -> Tensor:
    """Returns the matrix [2, 2] by which the transform has turned and stretched the largest box."""
    largest = _areas(old_corners).abs().argmax()
    matrix: Tensor = torch.linalg.solve(_sides(old_corners)[largest], _sides(new_corners)[largest])
    return matrix


def _crop_to_object(mask: Tensor) -> CroppedMask:
    cropped = crop_to_object(mask.numpy())
    return CroppedMask(cropped.pixels.astype(bool, order="C"), cropped.top, cropped.left)  # which copies the view
