"""The forms of Predictor's masks. All are pasted by the same kernel as in torch, through the C API."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from roihead._table import Tensor

from .arrays import run_on_host, view

FORMS = ("float", "bool", "rle", "polygons", "labels", "unpasted")
PASTED = {"float": "float32", "bool": "bool"}  # the forms with a whole image for each mask, and their dtypes
_THRESHOLD = 0.5

# A part of a mask's image that holds all of it, and that part's top and left.
Window = tuple[NDArray[np.bool_], int, int]


def paste_op(form: str, aligned: bool) -> tuple[str, tuple[float, ...]]:
    """The op for one of PASTED, and its attributes."""
    return ("paste_masks", (aligned,)) if form == "float" else ("paste_binary_masks", (aligned, _THRESHOLD))


def canvas(size: Sequence[int]) -> Tensor:
    return Tensor.of(0, "float32", (0, *size), (0, 0, 0))


def finish_masks(masks: NDArray[Any], boxes: NDArray[Any], size: Sequence[int], aligned: bool, form: str) -> Any:
    """From [N, M, M] probabilities within `boxes` to one of FORMS, for an image of this height and width."""
    if form == "unpasted":
        return masks[:, None]
    if form in PASTED:
        pasted = np.empty((len(masks), *size), PASTED[form])
        run_on_host(*paste_op(form, aligned), [view(masks), view(boxes), canvas(size)], [view(pasted)])
        return pasted[:, None]
    windows = (_window(mask, box, size, aligned) for mask, box in zip(masks, boxes, strict=True))
    if form != "labels":
        return [_encode(window, size) if form == "rle" else _polygons(window) for window in windows]
    labels = np.zeros(size, np.int32)
    for number, (inside, top, left) in enumerate(windows, start=1):
        part = labels[top : top + inside.shape[0], left : left + inside.shape[1]]
        part[inside & (part == 0)] = number
    return labels


def _window(mask: NDArray[Any], box: NDArray[Any], size: Sequence[int], aligned: bool) -> Window:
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
    run_on_host("paste_mask_windows", (aligned, _THRESHOLD), inputs, [view(inside, batched=True)])
    return inside, top, left


def run_lengths(mask: NDArray[np.bool_]) -> dict[str, Any]:
    """COCO's encoding of one [H, W] mask, ready for JSON."""
    return _encode((mask, 0, 0), mask.shape)


def _encode(window: Window, size: Sequence[int]) -> dict[str, Any]:
    from pycocotools.mask import frPyObjects

    (inside, top, left), (height, width) = window, size
    # COCO counts down the columns. A run that ends one and a run that starts the next are one.
    rows = inside.shape[0] + 1
    columns = np.zeros(inside.shape[1] * rows + 1, bool)  # with a gap before and after each
    columns[1:].reshape(-1, rows)[:, :-1] = inside.T
    x, y = np.divmod((columns[1:] != columns[:-1]).nonzero()[0], rows)
    edges = (x + left) * height + (y + top)
    if rows > height:
        edges, repeats = np.unique(edges, return_counts=True)
        edges = edges[repeats == 1]
    edges = np.concatenate([[0], edges[edges < height * width], [height * width]])
    counts = (edges[1:] - edges[:-1]).tolist()
    encoded = frPyObjects({"size": [height, width], "counts": counts}, height, width)
    return {"size": [height, width], "counts": encoded["counts"].decode()}


def _polygons(window: Window) -> list[list[float]]:
    """Each part's outline, halfway between the pixels within and without. COCO has no holes, so a slit joins each."""
    from contourpy import contour_generator

    inside, top, left = window
    if not inside.any():
        return []
    tracer = contour_generator(z=np.pad(inside, 1), fill_type="OuterOffset")
    polygons = []
    for points, offsets in zip(*tracer.filled(0.5, 2), strict=True):
        outline, *holes = (_corners(ring[:-1]) for ring in np.split(np.asarray(points), np.asarray(offsets)[1:-1]))
        for hole in holes:
            at = int(np.square(outline - hole[0]).sum(1).argmin())
            outline = np.concatenate([outline[: at + 1], hole, hole[:1], outline[at:]])
        polygons.append((outline + np.array([left, top]) - 0.5).ravel().tolist())
    return polygons


def _corners(ring: NDArray[Any]) -> NDArray[Any]:
    before, after = ring - np.roll(ring, 1, 0), np.roll(ring, -1, 0) - ring
    turns: NDArray[Any] = ring[before[:, 0] * after[:, 1] != before[:, 1] * after[:, 0]]
    return turns
