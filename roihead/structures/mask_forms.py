"""The forms of Predictor's masks. All are pasted by the same kernel as in torch, through the C API."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._table import Tensor
from .arrays import kernel_view, run_on_host
from .masks import CroppedMask, Rle, all_to_polygons, encode_rle, encode_rles

MASK_FORMS = ("float", "bool", "rle", "polygons", "labels", "unpasted")
PASTED = {"float": "float32", "bool": "bool"}  # the forms with a whole image for each mask, and their dtypes
_MAX_GROUP_PIXELS = 2**17  # of the windows that are pasted and encoded at once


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
    if form in PASTED:
        # The kernel writes only each mask's window, so most pages of a large image's zeros are never touched.
        pasted = np.zeros((len(masks), *size), PASTED[form])
        inputs = [kernel_view(masks), kernel_view(boxes), canvas(size)]
        run_on_host(*paste_op(form, aligned, threshold), inputs, [kernel_view(pasted)], outputs_are_zero=True)
        return pasted[:, None]
    groups = _paste_in_groups(masks, boxes, size, aligned, threshold)
    if form == "rle":
        return [rle for crops in groups for rle in encode_rles(crops, size)]
    if form == "polygons":
        return [polygons for crops in groups for polygons in all_to_polygons(crops)]
    label_image = np.zeros(size, np.int32)
    for number, crop in enumerate(itertools.chain.from_iterable(groups), start=1):
        image_view, mask_view = crop.overlapping_views(label_image)
        image_view[mask_view & (image_view == 0)] = number
    return label_image


def paste_cropped(
    mask: NDArray[Any], box: NDArray[Any], size: Sequence[int], aligned: bool, threshold: float
) -> CroppedMask:
    """Pastes one mask into only the pixels that it can reach, so that no array of the image's size is needed."""
    [[crop]] = _paste_in_groups(mask[None], box[None], size, aligned, threshold)
    return crop


def _paste_in_groups(
    masks: NDArray[Any], boxes: NDArray[Any], size: Sequence[int], aligned: bool, threshold: float
) -> Iterator[list[CroppedMask]]:
    """Yields the cropped masks in order. Small ones come in groups, since a call costs more than their pixels do."""
    corners, window_sizes = _windows(boxes, masks.shape[1:], size)
    for rows in _group_rows(window_sizes.tolist()):
        windows = np.empty((len(masks[rows]), *window_sizes[rows].max(0)), bool)
        inputs = [
            kernel_view(masks[rows]),
            kernel_view(boxes[rows]),
            canvas(windows.shape[1:]),
            kernel_view(corners[rows]),
        ]
        run_on_host("paste_mask_windows", (aligned, threshold), inputs, [kernel_view(windows)])
        places = zip(windows, corners[rows].tolist(), window_sizes[rows].tolist(), strict=True)
        yield [CroppedMask(window[:height, :width], top, left) for window, (top, left), (height, width) in places]


def _windows(
    boxes: NDArray[Any], mask_size: Sequence[int], image_size: Sequence[int]
) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Returns the top and left [N, 2], and the height and width [N, 2], of the pixels that each mask can reach."""
    is_finite = np.isfinite(boxes).all(1, keepdims=True)  # any other box covers nothing
    finite_boxes = np.where(is_finite, boxes, 0).astype(np.float64)
    starts = finite_boxes[:, [1, 0]]
    ends = finite_boxes[:, [3, 2]]
    margins = abs(ends - starts) / mask_size + 1  # a mask reaches one cell past its box, and a pixel more for rounding
    firsts = np.floor(starts - margins).clip(0, image_size)
    stops = (np.ceil(ends + margins) + 1).clip(firsts, image_size)
    return firsts.astype(np.int32), ((stops - firsts) * is_finite).astype(np.int32)


def _group_rows(window_sizes: Sequence[Sequence[int]]) -> Iterator[slice]:
    """Yields runs of windows that fit `_MAX_GROUP_PIXELS` when padded to one size. A larger window comes alone."""
    start = max_height = max_width = 0
    for row, (height, width) in enumerate(window_sizes):
        max_height = max(max_height, height)
        max_width = max(max_width, width)
        if row > start and (row + 1 - start) * max_height * max_width > _MAX_GROUP_PIXELS:
            yield slice(start, row)
            start = row
            max_height = height
            max_width = width
    if window_sizes:
        yield slice(start, len(window_sizes))


def run_lengths(mask: NDArray[np.bool_]) -> Rle:
    """Returns COCO's encoding of one [H, W] mask, ready for JSON."""
    return encode_rle(CroppedMask(mask, top=0, left=0), mask.shape)
