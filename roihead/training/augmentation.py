"""Flips, rotates and recolours a training image [C, H, W], together with its target."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torchvision.transforms import v2

from ..detector import Transform
from ..head.box.oriented import enclosing_boxes, from_upright, rotate_points
from ..structures.kinds import MASKS, kind_named
from .targets import Target

_COLOUR_JITTER = 0.2  # the largest relative change of the brightness and of the contrast
_GREY_WEIGHTS = (0.2989, 0.587, 0.114)  # of red, green and blue


def flip(
    image: Tensor, target: Target, kinds: Mapping[str, str], axis: int, flip_indices: Sequence[int] | None = None
) -> tuple[Tensor, Target]:
    """Mirrors along x if `axis` is 0, or along y if it is 1.

    Args:
        kinds: for each key of the target, the name of the kind that says how to flip it. Other keys stay unchanged.
        flip_indices: for each keypoint, the index of its mirror image. By default keypoints do not swap places.
    """
    size = image.size(1), image.size(2)
    flipped = {key: kind_named(kinds.get(key, "values")).flip(values, axis, size) for key, values in target.items()}
    if "keypoints" in target and flip_indices:
        flipped["keypoints"] = flipped["keypoints"][:, list(flip_indices)]
    # An image [C, H, W] is flipped just as masks [N, H, W] are.
    return MASKS.flip(image, axis, size), flipped


def rotate(
    image: Tensor, target: Target, degrees: float, kinds: Mapping[str, str] | None = None
) -> tuple[Tensor, Target]:
    """Rotates an image and its oriented boxes about the image's centre.

    An object whose centre leaves the image becomes an ignored region. The empty corners get the image's mean colour.
    Further keys of the target move too, if `kinds` says that they hold points or boxes.
    """
    extent = torch.tensor([image.size(2), image.size(1)])

    def rotate_boxes(boxes: Tensor) -> Tensor:
        centres = rotate_points(boxes[:, :2] - extent / 2, torch.tensor(degrees)) + extent / 2
        return torch.cat([centres, boxes[:, 2:4], boxes[:, 4:] + degrees], dim=1)

    def rotate_further(values: Tensor, kind: str) -> Tensor:
        rows = values.reshape(-1, values.size(-1)) if values.dim() > 1 else values
        if kind == "points":
            points = rotate_points(rows[:, :2] - extent / 2, torch.tensor(degrees)) + extent / 2
            rows = torch.cat([points, rows[:, 2:]], dim=1)
        elif kind == "oriented":
            rows = rotate_boxes(rows)
        elif kind == "boxes":
            rows = enclosing_boxes(rotate_boxes(from_upright(rows, torch.zeros(len(rows)))))
        return rows.view(values.shape)

    boxes = rotate_boxes(target["boxes"])
    regions = rotate_boxes(from_upright(target["ignore_boxes"], torch.zeros(len(target["ignore_boxes"]))))
    is_inside = ((boxes[:, :2] >= 0) & (boxes[:, :2] <= extent)).all(1)
    rotated_target = {
        "boxes": boxes[is_inside],
        "labels": target["labels"][is_inside],
        "ignore_boxes": enclosing_boxes(torch.cat([boxes[~is_inside], regions])),
    }
    for key, values in target.items():
        if key not in rotated_target:
            rotated_target[key] = rotate_further(values[is_inside], (kinds or {}).get(key, "values"))
    mean_colour = image.mean((1, 2)).tolist()
    return v2.functional.rotate(image, degrees, v2.InterpolationMode.BILINEAR, fill=mean_colour), rotated_target


def color_jitter(image: Tensor, transform: Transform, strength: float = 1) -> Tensor:
    """Varies the brightness and the contrast at random, in place. `strength` scales the changes."""
    if strength == 0:
        return image
    max_change = strength * _COLOUR_JITTER
    if transform.bands is None and transform.value_range is None:
        return _jitter_colours(image, max_change)
    # With bands or a range, the values may lie far from 0, where scaling them would shift them too much. So the
    # contrast varies about each band's mean, and the brightness by a share of its standard deviation.
    mean = torch.tensor(transform.image_mean)[:, None, None]
    std = torch.tensor(transform.image_std)[:, None, None]
    gain, offset = torch.empty(2).uniform_(-max_change, max_change)
    return image.mul_(1 + gain).add_(std * offset - mean * gain)


def _jitter_colours(image: Tensor, max_change: float) -> Tensor:
    """Does what torchvision's `ColorJitter` does, and draws the same random numbers, but makes no copy of the image."""
    jitter = v2.ColorJitter(max_change, max_change)
    order, brightness, contrast, _, _ = jitter.get_params(jitter.brightness, jitter.contrast, None, None)
    for change in order.tolist():
        if change == 0:
            image.mul_(brightness).clamp_(0, 1)
        elif change == 1:
            means = image.mean((1, 2))
            grey = means @ torch.tensor(_GREY_WEIGHTS) if len(means) == len(_GREY_WEIGHTS) else means.mean()
            image.mul_(contrast).add_((1 - contrast) * grey).clamp_(0, 1)
    return image
