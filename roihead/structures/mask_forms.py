"""The forms of Predictor's masks. All are pasted by the same kernel as in torch, through the C API."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._table import Tensor
from .arrays import run_on_host, view
from .masks import CroppedMask, encode, polygons

FORMS = ("float", "bool", "rle", "polygons", "labels", "unpasted")
PASTED = {"float": "float32", "bool": "bool"}  # the forms with a whole image for each mask, and their dtypes


def paste_op(form: str, aligned: bool, threshold: float) -> tuple[str, tuple[float, ...]]:
    """The op for one of PASTED, and its attributes."""
    return ("paste_masks", (aligned,)) if form == "float" else ("paste_binary_masks", (aligned, threshold))


def canvas(size: Sequence[int]) -> Tensor:
    return Tensor.of(0, "float32", (0, *size), (0, 0, 0))


def finish_masks(
    masks: NDArray[Any], boxes: NDArray[Any], size: Sequence[int], aligned: bool, form: str, threshold: float = 0.5
) -> Any:
    """From [N, M, M] probabilities within `boxes` to one of FORMS, for an image of this height and width."""
    if form == "unpasted":
        return masks[:, None]
    if form in PASTED:
        pasted = np.empty((len(masks), *size), PASTED[form])
        run_on_host(*paste_op(form, aligned, threshold), [view(masks), view(boxes), canvas(size)], [view(pasted)])
        return pasted[:, None]
    windows = (_window(mask, box, size, aligned, threshold) for mask, box in zip(masks, boxes, strict=True))
    if form != "labels":
        return [encode(window, size) if form == "rle" else polygons(window) for window in windows]
    labels = np.zeros(size, np.int32)
    for number, (inside, top, left) in enumerate(windows, start=1):
        part = labels[top : top + inside.shape[0], left : left + inside.shape[1]]
        part[inside & (part == 0)] = number
    return labels


def _window(mask: NDArray[Any], box: NDArray[Any], size: Sequence[int], aligned: bool, threshold: float) -> CroppedMask:
    def span(start: float, end: float, cells: int, pixels: int) -> tuple[int, int]:
        """A mask reaches one of its cells past the box, and a pixel more for rounding."""
        margin = abs(end - start) / cells + 1
        if not math.isfinite(margin):
            return 0, 0
        first = min(max(math.floor(start - margin), 0), pixels)
        return first, min(max(math.ceil(end + margin) + 1, first), pixels) - first

    x1, y1, x2, y2 = box.tolist()
    (top, height), (left, width) = span(y1, y2, mask.shape[0], size[0]), span(x1, x2, mask.shape[1], size[1])
    inside, corner = np.empty((height, width), bool), np.array([top, left], np.int32)
    inputs = [view(mask, batched=True), view(box, batched=True), canvas(inside.shape), view(corner, batched=True)]
    run_on_host("paste_mask_windows", (aligned, threshold), inputs, [view(inside, batched=True)])
    return CroppedMask(inside, top, left)


def run_lengths(mask: NDArray[np.bool_]) -> dict[str, Any]:
    """COCO's encoding of one [H, W] mask, ready for JSON."""
    return encode(CroppedMask(mask, 0, 0), mask.shape)
