"""The forms of Predictor's masks. All are pasted by the same kernel as in torch, through the C API."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._table import Tensor
from .arrays import kernel_view, run_on_host
from .masks import CroppedMask, Rle, encode_rle, to_polygons

MASK_FORMS = ("float", "bool", "rle", "polygons", "labels", "unpasted")
PASTED = {"float": "float32", "bool": "bool"}  # the forms with a whole image for each mask, and their dtypes


def paste_op(form: str, aligned: bool, threshold: float) -> tuple[str, tuple[float, ...]]:
    """Returns the name and the attributes of the op that gives one of the `PASTED` forms."""
    if form == "float":
        return "paste_masks", (aligned,)
    return "paste_binary_masks", (aligned, threshold)


def canvas(size: Sequence[int]) -> Tensor:
    """Returns an empty tensor whose shape tells a paste op the image's height and width."""
    return Tensor.of(data=0, dtype="float32", shape=(0, *size), strides=(0, 0, 0))


def finish_masks(
    masks: NDArray[Any], boxes: NDArray[Any], size: Sequence[int], aligned: bool, form: str, threshold: float = 0.5
) -> Any:
    """Pastes a model's masks into the image, and returns them in one of `MASK_FORMS`.

    Args:
        masks: [N, M, M] probabilities, each within its box.
        boxes: [N, 4], in the image's pixels.
        size: the image's height and width.
        aligned: the convention for pasting, as in `roihead.ops.paste_masks`.
        form: "float" and "bool" give [N, 1, H, W], and "unpasted" gives [N, 1, M, M]. "rle" and "polygons" give a list
            in COCO's formats. "labels" gives one [H, W] image of row numbers from 1, in which the earlier row wins a
            pixel.
        threshold: the probability that separates a mask from its background, in the binary forms.
    """
    if form == "unpasted":
        return masks[:, None]
    if form == "float":
        return _paste_probabilities(masks, boxes, size, aligned)[:, None]
    crops = (paste_cropped(mask, box, size, aligned, threshold) for mask, box in zip(masks, boxes, strict=True))
    if form == "bool":
        pasted = np.zeros((len(masks), *size), bool)
        for image, crop in zip(pasted, crops, strict=True):
            image_view, mask_view = crop.overlapping_views(image)
            image_view[...] = mask_view
        return pasted[:, None]
    if form == "rle":
        return [encode_rle(crop, size) for crop in crops]
    if form == "polygons":
        return [to_polygons(crop) for crop in crops]
    label_image = np.zeros(size, np.int32)
    for number, crop in enumerate(crops, start=1):
        image_view, mask_view = crop.overlapping_views(label_image)
        image_view[mask_view & (image_view == 0)] = number
    return label_image


def _paste_probabilities(masks: NDArray[Any], boxes: NDArray[Any], size: Sequence[int], aligned: bool) -> NDArray[Any]:
    """Returns [N, H, W] probabilities. Only each mask's window is written, so most pages of zeros are never touched."""
    pasted = np.zeros((len(masks), *size), np.float32)
    # The op writes all of its canvas from the image's corner on, so that goes to one reused buffer.
    buffer = np.empty(math.prod(size), np.float32)
    for image, mask, box in zip(pasted, masks, boxes, strict=True):
        x1, y1, x2, y2 = box.tolist()
        top, height = _covered_pixels(y1, y2, mask.shape[0], size[0])
        left, width = _covered_pixels(x1, x2, mask.shape[1], size[1])
        bottom = top + height
        right = left + width
        corner = buffer[: bottom * right].reshape(bottom, right)
        inputs = [kernel_view(mask, batched=True), kernel_view(box, batched=True), canvas(corner.shape)]
        run_on_host("paste_masks", (aligned,), inputs, [kernel_view(corner, batched=True)])
        image[top:bottom, left:right] = corner[top:, left:]
    return pasted


def paste_cropped(
    mask: NDArray[Any], box: NDArray[Any], size: Sequence[int], aligned: bool, threshold: float
) -> CroppedMask:
    """Pastes one mask into only the pixels that it can reach, so that no array of the image's size is needed."""
    x1, y1, x2, y2 = box.tolist()
    top, height = _covered_pixels(y1, y2, mask.shape[0], size[0])
    left, width = _covered_pixels(x1, x2, mask.shape[1], size[1])
    pixels = np.empty((height, width), bool)
    corner = np.array([top, left], np.int32)
    inputs = [
        kernel_view(mask, batched=True),
        kernel_view(box, batched=True),
        canvas(pixels.shape),
        kernel_view(corner, batched=True),
    ]
    run_on_host("paste_mask_windows", (aligned, threshold), inputs, [kernel_view(pixels, batched=True)])
    return CroppedMask(pixels, top, left)


def _covered_pixels(start: float, end: float, cells: int, image_side: int) -> tuple[int, int]:
    """Returns the first pixel that a mask can reach along one axis, and the number of pixels that it can reach."""
    margin = abs(end - start) / cells + 1  # a mask reaches one cell past its box, and a pixel more for rounding
    if not math.isfinite(margin):
        return 0, 0
    first = min(max(math.floor(start - margin), 0), image_side)
    stop = min(max(math.ceil(end + margin) + 1, first), image_side)
    return first, stop - first


def run_lengths(mask: NDArray[np.bool_]) -> Rle:
    """Returns COCO's encoding of one [H, W] mask, ready for JSON."""
    return encode_rle(CroppedMask(mask, top=0, left=0), mask.shape)
