"""Each step's images and targets. They depend on the seed and the step alone, so a resumed run repeats them."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from pycocotools.mask import decode
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional
from torchvision.tv_tensors import BoundingBoxFormat

from .._resize import resized_size
from ..data.labels.labels import why_unused
from ..data.pixels import Pixels, to_floats
from ..data.rasters import Raster
from ..detector import Detector, Transform
from ..detector.transform import rescale
from ..evaluation.report import pixels_of
from ..head.box.oriented import enclosing_boxes, from_upright, turned
from ..models.spec import ModelSpec
from ..structures.annotations import Example, Object, Size
from ..structures.bands import Bands
from .crops import Crops

Target = dict[str, Tensor]
_MAX_OPEN = 4
_JITTER = 1.25  # the most that an image is scaled up or down from its size in inference


class Targets:
    """Turns an image's objects into what the model trains on."""

    def __init__(self, model: Detector, plan: ModelSpec) -> None:
        self.labels = {
            name: place + (not model.roi_heads.background_last) for place, name in enumerate(plan.class_names)
        }
        self.masks, self.keypoints, self.oriented = plan.masks, plan.keypoints, plan.oriented
        self.shift = 0.5 * (model.transform.rounding == "detectron2")  # whose keypoints are COCO's plus half a pixel

    def __call__(self, example: Example, size: Size) -> Target:
        """For the image resized to `size`."""
        objects = [item for item in example.objects if not why_unused(item, example.size, self.masks)]
        ignored = [item for item in example.objects if item.has_size and why_unused(item, example.size, self.masks)]

        def boxes(items: list[Object]) -> Tensor:
            corners = torch.tensor([item.box for item in items], dtype=torch.float32).view(-1, 4)
            return rescale(
                corners.clamp(min=0).minimum(torch.tensor(example.size[::-1] * 2)), "boxes", example.size, size
            )

        target = {"boxes": boxes(objects), "ignore_boxes": boxes(ignored)}
        if self.oriented:
            rectangles = torch.tensor([item.rectangle for item in objects], dtype=torch.float32).view(-1, 5)
            target["boxes"] = rescale(rectangles, "oriented", example.size, size)
        target["labels"] = torch.tensor([self.labels[item.name] for item in objects], dtype=torch.int64)
        if self.masks:
            target["masks"] = torch.zeros(len(objects), *size, dtype=torch.uint8)
            for index, item in enumerate(objects):  # one at a time, since the image may be far larger than `size`
                mask = torch.from_numpy(decode(item.run_lengths(example.size)))[None]
                target["masks"][index] = functional.resize(mask, list(size), v2.InterpolationMode.NEAREST_EXACT)[0]
        if self.keypoints:
            points = torch.tensor([item.keypoints or [0.0] * 3 * self.keypoints for item in objects]).float()
            points = points.view(-1, self.keypoints, 3) + torch.tensor([self.shift, self.shift, 0])
            target["keypoints"] = rescale(points, "points", example.size, size)
        # Rounding can leave a sliver with no size.
        kept = (target["boxes"][:, 2:4] - (0 if self.oriented else target["boxes"][:, :2]) > 1e-2).all(1)
        return {key: value if key == "ignore_boxes" else value[kept] for key, value in target.items()}


def flipped(image: Tensor, target: Target, axis: int, mirrored: Sequence[int]) -> tuple[Tensor, Target]:
    """Along x if `axis` is 0, or y if 1. `mirrored` has the keypoint that takes each one's place."""
    flip, size = (functional.horizontal_flip, functional.vertical_flip)[axis], (image.size(1), image.size(2))
    flip_boxes = (functional.horizontal_flip_bounding_boxes, functional.vertical_flip_bounding_boxes)[axis]
    result = dict(target)
    for key in ("boxes", "ignore_boxes"):
        form = BoundingBoxFormat.CXCYWHR if target[key].size(1) == 5 else BoundingBoxFormat.XYXY
        result[key] = flip_boxes(target[key], form, size)
    if "masks" in target:
        result["masks"] = flip(target["masks"])
    if "keypoints" in target:
        result["keypoints"] = target["keypoints"][:, list(mirrored)]
        result["keypoints"][:, :, axis] = size[1 - axis] - result["keypoints"][:, :, axis]
    return flip(image), result


def turned_by(image: Tensor, target: Target, degrees: float) -> tuple[Tensor, Target]:
    """About its centre, for oriented boxes. An object whose centre leaves the image becomes a region to ignore."""
    extent, regions = torch.tensor([image.size(2), image.size(1)]), target["ignore_boxes"]
    boxes = torch.cat([target["boxes"], from_upright(regions, regions[:, 0] * 0)])
    boxes[:, :2] = turned(boxes[:, :2] - extent / 2, torch.tensor(degrees)) + extent / 2
    boxes[:, 4] += degrees
    kept = ((boxes[:, :2] >= 0) & (boxes[:, :2] <= extent)).all(1) & (torch.arange(len(boxes)) < len(target["boxes"]))
    moved = {"boxes": boxes[kept], "ignore_boxes": enclosing_boxes(boxes[~kept])}
    moved["labels"] = target["labels"][kept[: len(target["labels"])]]
    return functional.rotate(image, degrees, v2.InterpolationMode.BILINEAR, fill=image.mean((1, 2)).tolist()), moved


@functools.lru_cache(2)
def _order(count: int, seed: int, epoch: int) -> Sequence[int]:
    order: list[int] = np.random.default_rng([seed, epoch]).permutation(count).tolist()
    return order


@dataclass
class Batches(Dataset[tuple[list[Tensor], list[Target], list[str]]]):
    """This process's images, targets and file names for each step."""

    examples: Sequence[Example]
    targets: Targets
    transform: Transform
    axes: Sequence[int]  # to flip along
    mirrored: Sequence[int]
    size: int
    seed: int
    rank: int
    ranks: int
    crops: Crops | None = None
    rotation: float = 0  # half of the images are turned by up to so many degrees
    _opened: dict[str, Raster | Pixels | None] = field(default_factory=dict)  # the latest large images

    def __getitem__(self, step: int) -> tuple[list[Tensor], list[Target], list[str]]:
        first = (step * self.ranks + self.rank) * self.size
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(hash((self.seed, first)))
            scale = _JITTER ** float(torch.empty(1).uniform_(-1, 1))  # one for the batch, so that little is padding
            drawn = [self._draw(place, scale) for place in range(first, first + self.size)]
        return [x[0] for x in drawn], [x[1] for x in drawn], [x[2] for x in drawn]

    def _draw(self, place: int, scale: float) -> tuple[Tensor, Target, str]:
        count, rule = len(self.examples), self.transform
        epoch, start = divmod(place, count)
        for offset in range(count):  # the next takes the place of a damaged one
            example = self.examples[_order(count, self.seed, epoch)[(start + offset) % count]]
            if (source := self._open(example)) is not None:
                break
        else:
            raise ValueError("none of the training images can be read")
        if self.crops:
            (top, left), side = self.crops.draw(example), self.crops.side
            example, pixels = self.crops(example, top, left), source[top : top + side, left : left + side]
            pixels = np.pad(pixels, [(0, side - pixels.shape[0]), (0, side - pixels.shape[1]), (0, 0)])
        else:
            pixels = source[:, :]
        least, most = math.ceil(rule.min_size[-1] * scale), math.ceil(rule.max_size * scale)
        is_fixed = rule.min_size == [rule.max_size]  # as for a backbone that is made for one size
        least, most = (rule.max_size, rule.max_size) if is_fixed else (least, most)
        size = rule.fixed_size or resized_size(*example.size, least, most, None, rule.rounding)
        image = torch.from_numpy(to_floats(pixels)).permute(2, 0, 1)
        image = functional.resize(image, list(size), antialias=rule.filter == "pillow")
        image, target = self._relit(image), self.targets(example, size)
        for axis in self.axes:
            if torch.rand(1) < 0.5:
                image, target = flipped(image, target, axis, self.mirrored)
        if self.rotation and torch.rand(1) < 0.5:
            image, target = turned_by(image, target, float(torch.empty(1).uniform_(-self.rotation, self.rotation)))
        return image, target, example.path

    def _open(self, example: Example) -> Raster | Pixels | None:
        rule = self.transform
        bands, opened = Bands(len(rule.image_mean), rule.bands, rule.value_range), self._opened
        image = (
            opened.pop(example.path)
            if example.path in opened
            else pixels_of(example.path, example.size, bands, bool(self.crops))
        )
        if self.crops:
            self._opened = dict(list(opened.items())[1 - _MAX_OPEN :]) | {example.path: image}
        return image

    def _relit(self, image: Tensor) -> Tensor:
        rule = self.transform
        if rule.bands is None and rule.value_range is None:
            relit: Tensor = v2.ColorJitter(0.2, 0.2)(image)
            return relit
        # Such a band's values may lie far from 0, so it varies about its mean and by its spread.
        mean, std = (torch.tensor(values)[:, None, None] for values in (rule.image_mean, rule.image_std))
        gain, offset = torch.empty(2).uniform_(-0.2, 0.2)
        return torch.lerp(mean, image, 1 + gain) + std * float(offset)
