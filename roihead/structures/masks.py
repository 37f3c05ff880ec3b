"""Masks as the part of their image that holds them, so that a mask costs no more than its box."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

LONGEST_RUN = 2**31 - 1  # pycocotools counts in 32 bits


class CroppedMask(NamedTuple):
    inside: NDArray[np.bool_]
    top: int
    left: int

    def overlap(self, top: int, left: int, canvas: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """The parts of `canvas`, whose corner is given, and of the mask that cover each other."""
        y, x = self.top - top, self.left - left
        inside = self.inside[max(-y, 0) : max(canvas.shape[0] - y, 0), max(-x, 0) : max(canvas.shape[1] - x, 0)]
        return canvas[max(y, 0) :, max(x, 0) :][: inside.shape[0], : inside.shape[1]], inside


def encode(window: CroppedMask, size: Sequence[int]) -> dict[str, Any]:
    """COCO's run lengths in an image of this height and width, ready for JSON."""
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
    if height * width > LONGEST_RUN:
        counts = [n for run in counts for n in (*(LONGEST_RUN, 0) * (run // LONGEST_RUN), run % LONGEST_RUN)]
    encoded = frPyObjects({"size": [height, width], "counts": counts}, height, width)
    return {"size": [height, width], "counts": encoded["counts"].decode()}


def decode(shape: dict[str, Any]) -> CroppedMask:
    """The least window of COCO's run lengths. pycocotools would make the whole image."""
    height, counts = shape["size"][0], shape["counts"]
    edges = np.cumsum(counts if isinstance(counts, list) else _unpacked(counts), dtype=np.int64)
    runs = edges[: len(edges) // 2 * 2].reshape(-1, 2)
    starts, ends = runs[runs[:, 1] > runs[:, 0]].T
    if not len(starts):
        return CroppedMask(np.zeros((0, 0), bool), 0, 0)
    (first_x, first_y), (last_x, last_y) = np.divmod(starts, height), np.divmod(ends - 1, height)
    top, bottom = (first_y.min(), last_y.max() + 1) if (first_x == last_x).all() else (0, height)
    left, rows = first_x[0], bottom - top
    steps = np.zeros((last_x[-1] + 1 - left) * rows + 1, np.int8)
    steps[(first_x - left) * rows + first_y - top] += 1
    steps[(last_x - left) * rows + last_y + 1 - top] -= 1
    return CroppedMask(steps.cumsum(dtype=np.int8)[:-1].view(bool).reshape(-1, rows).T, int(top), int(left))


def _unpacked(text: str | bytes) -> list[int]:
    """Each letter has five bits of a signed number, and one that says whether more follow."""
    counts: list[int] = []
    number = shift = 0
    for letter in text.encode() if isinstance(text, str) else text:
        number, shift = number | (letter - 48 & 31) << shift, shift + 5
        if not letter - 48 & 32:
            number -= (letter - 48 & 16) << shift - 4
            counts.append(number + (counts[-2] if len(counts) > 2 else 0))  # later ones are stored as differences
            number = shift = 0
    return counts


def rings(window: CroppedMask) -> list[list[NDArray[Any]]]:
    """For each part its outline and then its holes, as [n, 2] points halfway between the pixels within and without."""
    from contourpy import contour_generator

    inside, top, left = window
    if not inside.any():
        return []
    parts = zip(*contour_generator(z=np.pad(inside, 1), fill_type="OuterOffset").filled(0.5, 2), strict=True)
    shift = np.array([left, top]) - 0.5
    return [
        [_corners(ring[:-1]) + shift for ring in np.split(np.asarray(points), np.asarray(offsets)[1:-1])]
        for points, offsets in parts
    ]


def polygons(window: CroppedMask) -> list[list[float]]:
    """COCO's, which have no holes, so a slit joins each to its outline."""
    result = []
    for outline, *holes in rings(window):
        for hole in holes:
            at = int(np.square(outline - hole[0]).sum(1).argmin())
            outline = np.concatenate([outline[: at + 1], hole, hole[:1], outline[at:]])
        result.append(outline.ravel().tolist())
    return result


def _corners(ring: NDArray[Any]) -> NDArray[Any]:
    before, after = ring - np.roll(ring, 1, 0), np.roll(ring, -1, 0) - ring
    turns: NDArray[Any] = ring[before[:, 0] * after[:, 1] != before[:, 1] * after[:, 0]]
    return turns
