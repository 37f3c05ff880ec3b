"""Batches of a few fixed shapes, on which a GPU takes a step with no sync."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from .._numbers import round_up
from ..detector import Detector
from ..head.box.oriented import by_long_side
from ..head.packed_masks import PackedMasks, pack_masks
from ..head.padded import stack_targets, uses_batch_statistics
from ..structures.masks import CroppedMask
from ..structures.metadata import Size
from . import planning
from .batches import Batches, Example

_SLOT_MULTIPLE = 8
_SIZE_STEPS = 6  # a batch's sides grow in steps of at most this fraction of the model's shorter side
_DEFAULT_MIN_SIZE = 800  # stands for the shorter side of a model that does not resize


class PaddedBatch(NamedTuple):
    images: Tensor  # [B, C, H, W]
    targets: dict[str, Tensor]  # as `Detector.pad` gives them, without "masks"
    masks: PackedMasks | None  # with cells [B, G, 4]
    needs_whole_masks: bool  # whether the masks must be unpacked on the device
    paths: list[str]


class PaddedBatches(Dataset[PaddedBatch]):
    """The images and targets of `batches`, padded. The index is the step."""

    def __init__(self, batches: Batches, model: Detector) -> None:
        self.batches = batches
        self._size_step = _size_step(model)
        self._canvas = model.transform.canvas or (0, 0)
        tile = batches.cropper.side if batches.cropper else None
        self._slots = round_up(planning.max_objects(batches.samples, tile), _SLOT_MULTIPLE)
        self._has_regions = _may_have_regions(batches)
        self._kinds = {"keypoints": "points"} if batches.targets.keypoints else {}
        self._kinds |= batches.targets.fields.kinds
        self._row_shapes = {
            "boxes": [model.roi_heads.coder.box_width],
            "labels": [],
            "keypoints": [batches.targets.keypoints, 3],
        }

    def __getitem__(self, step: int) -> PaddedBatch:
        examples = self.batches.examples(step)
        heights, widths = zip(*(example.size for example in examples), strict=True)
        return self.pad(examples, (max(heights), max(widths)))

    def pad(self, examples: Sequence[Example], min_size: Size) -> PaddedBatch:
        """Pads the examples to at least this height and width, which must hold each of them."""
        height = max(round_up(min_size[0], self._size_step), self._canvas[0])
        width = max(round_up(min_size[1], self._size_step), self._canvas[1])
        width = self.batches.transform.training_width(len(examples), height, width)
        images = torch.zeros(len(examples), examples[0].image.size(0), height, width)
        for padded_image, example in zip(images, examples, strict=True):
            padded_image[:, : example.size[0], : example.size[1]] = example.image
        targets = self._pad_targets(examples)
        slots = targets["labels"].size(1)
        masks = _pack_masks(examples, (height, width), slots) if self.batches.targets.masks else None
        needs_whole_masks = not self.batches.targets.packs_masks
        return PaddedBatch(images, targets, masks, needs_whole_masks, [example.path for example in examples])

    def _pad_targets(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        targets = [example.target for example in examples]
        if self.batches.targets.oriented:  # as the detector does with a list of targets
            targets = [target | {"boxes": by_long_side(target["boxes"])} for target in targets]
        max_objects = max(len(target["boxes"]) for target in targets)
        max_regions = max(len(target["ignore_boxes"]) for target in targets)
        slots = self._slots
        while slots < max(max_objects, max_regions):  # a crop may hold more objects than any tile of the plan
            slots *= 2
        region_slots = slots if self._has_regions else 0
        padded = stack_targets(targets, self._kinds, self._row_shapes, slots, region_slots, mask_size=None)
        return padded | {"image_sizes": torch.tensor([example.size for example in examples], dtype=torch.int32)}


def _size_step(model: Detector) -> int:
    """Returns the number that a batch's height and width are multiples of. A larger one gives fewer shapes."""
    transform = model.transform
    multiple = transform.size_multiple
    has_one_size = transform.fixed_size or transform.canvas or transform.min_size == [transform.max_size]
    # Further padding would enter the statistics of a BatchNorm that runs on the whole image.
    if has_one_size or uses_batch_statistics(model.backbone) or uses_batch_statistics(model.rpn):
        return multiple
    min_size = transform.min_size[-1] or _DEFAULT_MIN_SIZE
    return max(min_size // _SIZE_STEPS // multiple, 1) * multiple


def _may_have_regions(batches: Batches) -> bool:
    """Returns whether any target can get `ignore_boxes`."""
    if batches.cropper or batches.max_rotation or batches.user_transform:  # each may turn an object into a region
        return True
    return any(item.reason_not_trained(sample.size) for sample in batches.samples for item in sample.annotations)


def _pack_masks(examples: Sequence[Example], padded_size: Size, slots: int) -> PackedMasks:
    """Packs all images' masks into the same pages. A slot with no object has a cell of zeros, which can be read."""
    masks = [_repeat_edges(mask, example.size, padded_size) for example in examples for mask in example.masks]
    pages, cells = pack_masks(masks, padded_size, fixed_pages=True)
    padded_cells = cells.new_zeros(len(examples), slots, cells.size(1))
    for image, image_cells in enumerate(cells.split([len(example.masks) for example in examples])):
        padded_cells[image, : len(image_cells)] = image_cells
    return PackedMasks(pages, padded_cells)


def _repeat_edges(mask: CroppedMask, image_size: Size, padded_size: Size) -> CroppedMask:
    """Returns the mask with the image's last row and column copied into the padding, as in `Detector.pad`."""
    height, width = mask.pixels.shape
    reaches_bottom = mask.top + height == image_size[0] < padded_size[0]
    reaches_right = mask.left + width == image_size[1] < padded_size[1]
    if mask.pixels.size == 0 or not (reaches_bottom or reaches_right):
        return mask
    return mask._replace(pixels=np.pad(mask.pixels, [(0, int(reaches_bottom)), (0, int(reaches_right))], mode="edge"))
