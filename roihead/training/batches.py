"""Each step's images and targets. They depend on the seed and the step alone, so a resumed run repeats them."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from .._resize import resized_size
from ..data.images import ImageSource
from ..data.images.pixels import Pixels
from ..data.images.source import ImageError, read_square
from ..data.sample_reader import SampleReader
from ..detector import Transform
from ..head.packed_masks import cells_key, pack_masks, pages_key
from ..ops import resize_frames
from ..structures.bands import WHITE, Bands
from ..structures.dataset import Sample
from ..structures.masks import CroppedMask
from ..structures.metadata import Size
from .augmentation import color_jitter, flip, rotate
from .crops import Cropper
from .masks import flip_mask, stack_masks
from .targets import Target, TargetMaker

if TYPE_CHECKING:
    from .user_transform import UserTransform

MASK_PAGES = pages_key("masks")
MASK_CELLS = cells_key("masks")
_MAX_OPEN_IMAGES = 4
_MAX_SCALE_JITTER = 1.25  # an image is up to this much larger or smaller than in inference


class Example(NamedTuple):
    """One resized and augmented image. Its target holds no masks."""

    image: Tensor  # [C, H, W]
    target: Target
    masks: list[CroppedMask]
    path: str

    @property
    def size(self) -> Size:
        return self.image.size(1), self.image.size(2)


class Batch(NamedTuple):
    images: list[Tensor]
    targets: list[Target]
    paths: list[str]


@dataclass
class Batches(Dataset[Batch]):
    """This process's batch for each step. The index is the step.

    Attributes:
        samples: the samples of one epoch.
        targets: makes each image's target.
        transform: the model's transform, whose sizes and bands the images get.
        flip_axes: the axes along which half of the images are flipped. 0 is x, and 1 is y.
        flip_indices: for each keypoint, the index of its mirror image.
        max_rotation: the largest angle in degrees by which half of the images are rotated.
        strength: scales the random changes of size and colour. 0 turns them off.
        user_transform: runs after the built-in augmentation.
        cropper: cuts a random tile from each image. Without it, whole images are used.
    """

    samples: Sequence[Sample]
    targets: TargetMaker
    transform: Transform
    batch_size: int
    seed: int = 0
    flip_axes: Sequence[int] = ()
    flip_indices: Sequence[int] | None = None
    max_rotation: float = 0
    strength: float = 1
    user_transform: "UserTransform | None" = None
    cropper: Cropper | None = None
    rank: int = 0
    world_size: int = 1
    # With a cropper, the most recently used images stay open, by path. A damaged image is None.
    _open_images: dict[str, ImageSource | None] = field(default_factory=dict, init=False)

    def __getitem__(self, step: int) -> Batch:
        batch = Batch([], [], [])
        for example in self.examples(step):
            if self.targets.masks and self.targets.packs_masks:
                example.target[MASK_PAGES], example.target[MASK_CELLS] = pack_masks(example.masks, example.size)
            elif self.targets.masks:
                example.target["masks"] = stack_masks(example.masks, example.size)
            batch.images.append(example.image)
            batch.targets.append(example.target)
            batch.paths.append(example.path)
        return batch

    def examples(self, step: int) -> list[Example]:
        """Returns the step's images, before they are put together as a batch."""
        first = (step * self.world_size + self.rank) * self.batch_size
        examples = []
        # The CPU's generator is restored afterwards. No GPU's generator is used.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(hash((self.seed, first)))
            scale = self._max_scale ** _uniform(-1, 1)  # one for the whole batch, so that little of it is padding
            for position in range(first, first + self.batch_size):
                sample, pixels = self._read_next(position)
                examples.append(self._augment(sample, pixels, scale))
        return examples

    def max_size(self) -> Size:
        """Returns the greatest height and the greatest width that any image can get."""
        sizes = {(self.cropper.side, self.cropper.side)} if self.cropper else {sample.size for sample in self.samples}
        heights, widths = zip(*(self._resized_size(size, self._max_scale) for size in sizes), strict=True)
        return max(heights), max(widths)

    def _read_next(self, position: int) -> tuple[Sample, Pixels]:
        """Returns the sample at this position in the whole run, or a crop of it, with its pixels.

        If that image is damaged, the next readable sample in the epoch's order takes its place.
        """
        count = len(self.samples)
        epoch, start = divmod(position, count)
        order = _shuffled_order(count, self.seed, epoch)
        for offset in range(count):
            sample = self.samples[order[(start + offset) % count]]
            source = self._open(sample)
            if source is None:
                continue
            if not self.cropper:
                return sample, source.read()
            top, left = self.cropper.random_corner(sample)
            try:
                pixels = read_square(source, top, left, self.cropper.side)
            except ImageError as error:  # a large file shows damaged pixels only now
                SampleReader(self._bands).skip(f"a crop of {sample.path}", error)
            else:
                return self.cropper.crop(sample, top, left, self.targets.fields), pixels
        raise ValueError("none of the training images can be read")

    @property
    def _max_scale(self) -> float:
        return float(_MAX_SCALE_JITTER**self.strength)

    @property
    def _bands(self) -> Bands:
        return Bands(len(self.transform.image_mean), self.transform.bands, self.transform.value_range)

    def _open(self, sample: Sample) -> ImageSource | None:
        if not self.cropper:
            return SampleReader(self._bands).open(sample)
        if sample.path in self._open_images:
            source = self._open_images.pop(sample.path)
        else:
            source = SampleReader(self._bands, windowed=True).open(sample)
        self._open_images[sample.path] = source  # last, as the most recent
        if len(self._open_images) > _MAX_OPEN_IMAGES:
            oldest = next(iter(self._open_images))
            del self._open_images[oldest]
        return source

    def _augment(self, sample: Sample, pixels: Pixels, scale: float) -> Example:
        size = self._resized_size(sample.size, scale)
        image = color_jitter(_resize(pixels, size, self.transform.filter), self.transform, self.strength)
        target, masks = self.targets(sample, size)
        for axis in self.flip_axes:
            if torch.rand(1) < 0.5:
                image, target = flip(image, target, self.targets.kinds, axis, self.flip_indices)
                target = self.targets.fields.after_flip(target, axis)
                masks = [flip_mask(mask, axis, size) for mask in masks]
        if self.max_rotation and torch.rand(1) < 0.5:
            image, target = rotate(image, target, _uniform(-self.max_rotation, self.max_rotation), self.targets.kinds)
            target = self.targets.fields.after_rotation(target)
        if self.user_transform:
            largest_size = functools.partial(self._resized_size, scale=self._max_scale)
            image, target, masks = self.user_transform(image, target, masks, largest_size)
        return Example(image, target, masks, sample.path)

    def _resized_size(self, image_size: Size, scale: float) -> Size:
        transform = self.transform
        if transform.fixed_size:
            return transform.fixed_size
        # The two sizes are equal if, for example, the backbone is made for one input size.
        if transform.min_size == [transform.max_size]:
            scale = 1
        min_size = math.ceil(transform.min_size[-1] * scale)
        max_size = math.ceil(transform.max_size * scale)
        return resized_size(*image_size, min_size, max_size, rounding=transform.rounding)


def _resize(pixels: Pixels, size: Size, filter: str) -> Tensor:
    """Returns [C, H, W] floats in 0..1, resized just as `Predictor` resizes them."""
    frame = torch.from_numpy(np.require(pixels, requirements=["C_CONTIGUOUS", "WRITEABLE"]))
    white = WHITE.get(pixels.dtype.name, 1)
    images, _, _ = resize_frames(frame[None], size=size, size_multiple=1, filter=filter, white=white)
    return images[0]


@functools.lru_cache(maxsize=2)  # a batch may span the end of one epoch and the start of the next
def _shuffled_order(count: int, seed: int, epoch: int) -> Sequence[int]:
    order: list[int] = np.random.default_rng([seed, epoch]).permutation(count).tolist()
    return order


def _uniform(low: float, high: float) -> float:
    return float(torch.empty(1).uniform_(low, high))
