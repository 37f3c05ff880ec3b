"""A mask that is cropped to its object to save memory, and its conversions to and from run lengths and to polygons."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Rle = dict[str, Any]  # COCO's run-length encoding, with `size` and `counts`
MAX_RUN_LENGTH = 2**31 - 1  # pycocotools counts in 32 bits

# COCO packs a signed count into letters from "0" on. Each holds five bits of it, the lowest first.
_BITS_PER_LETTER = 5
_VALUE_BITS = 0b011111
_SIGN_BIT = 0b010000  # the last letter of a count holds the sign in this bit
_CONTINUATION_BIT = 0b100000
_MAX_LETTERS_PER_COUNT = 7  # enough for 32 bits and a sign


class CroppedMask(NamedTuple):
    """The part of an image's mask whose top left pixel is at `top`, `left`. The rest of the mask is empty."""

    pixels: NDArray[np.bool_]
    top: int
    left: int

    def overlapping_views(
        self, canvas: NDArray[Any], top: int = 0, left: int = 0
    ) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """Returns a view of `canvas` and a view of this mask, both cut to the pixels that the two share.

        The views have the same height and width, so `canvas_view[mask_view] = value` paints the mask onto the canvas.

        Args:
            canvas: [H, W, ...], the image or a part of the image.
            top, left: the position of the canvas's first pixel in the image.
        """
        y = self.top - top
        x = self.left - left
        canvas_height, canvas_width = canvas.shape[:2]
        mask = self.pixels[max(-y, 0) : max(canvas_height - y, 0), max(-x, 0) : max(canvas_width - x, 0)]
        height, width = mask.shape
        return canvas[max(y, 0) :, max(x, 0) :][:height, :width], mask


def encode_rle(mask: CroppedMask, size: Sequence[int]) -> Rle:
    """Returns COCO's run lengths in an image of this height and width, ready for JSON."""
    from pycocotools.mask import frPyObjects

    height, width = size
    area = height * width
    # COCO counts down the columns. Lay them end to end, with an empty pixel before and after each.
    stride = mask.pixels.shape[0] + 1
    columns = np.zeros(mask.pixels.shape[1] * stride + 1, bool)
    columns[1:].reshape(-1, stride)[:, :-1] = mask.pixels.T
    # An edge is where a run starts or ends. Find the edges in the crop, and then number them within the image.
    x, y = np.divmod(np.flatnonzero(columns[1:] != columns[:-1]), stride)
    edges = (x + mask.left) * height + (y + mask.top)
    # If the crop is as high as the image, a run may end at the bottom of a column just where the next run starts at the
    # top of the next column. The two are one run, so drop both copies of that edge.
    if stride > height:
        edges, repeats = np.unique(edges, return_counts=True)
        edges = edges[repeats == 1]
    edges = np.concatenate([[0], edges[edges < area], [area]])
    counts = (edges[1:] - edges[:-1]).tolist()
    if area > MAX_RUN_LENGTH:
        counts = _split_long_runs(counts)
    encoded = frPyObjects({"size": [height, width], "counts": counts}, height, width)
    return {"size": [height, width], "counts": encoded["counts"].decode()}


def _split_long_runs(counts: list[int]) -> list[int]:
    """Breaks up the runs that pycocotools cannot count, with empty runs of the other value between the pieces."""
    pieces = []
    for count in counts:
        full_runs, rest = divmod(count, MAX_RUN_LENGTH)
        pieces += [MAX_RUN_LENGTH, 0] * full_runs
        pieces.append(rest)
    return pieces


def decode_rle(rle: Rle) -> CroppedMask:
    """Returns the smallest crop that holds COCO's run lengths. pycocotools would make the whole image."""
    height = rle["size"][0]
    counts = rle["counts"] if isinstance(rle["counts"], list) else _unpack_counts(rle["counts"])
    edges = np.cumsum(counts, dtype=np.int64)
    runs = edges[: len(edges) // 2 * 2].reshape(-1, 2)  # where each run of ones starts and ends
    starts, ends = runs[runs[:, 1] > runs[:, 0]].T
    if len(starts) == 0:
        return CroppedMask(np.zeros((0, 0), bool), 0, 0)
    first_x, first_y = np.divmod(starts, height)
    last_x, last_y = np.divmod(ends - 1, height)
    if (first_x == last_x).all():
        top = int(first_y.min())
        crop_height = int(last_y.max()) + 1 - top
    else:  # a run goes on from the bottom of one column to the top of the next
        top = 0
        crop_height = height
    left = int(first_x[0])
    crop_width = int(last_x[-1]) + 1 - left
    # Mark each run's start with 1 and its end with -1. The running sum is then the mask.
    steps = np.zeros(crop_width * crop_height + 1, np.int8)
    steps[(first_x - left) * crop_height + first_y - top] += 1
    steps[(last_x - left) * crop_height + last_y + 1 - top] -= 1
    columns = steps.cumsum(dtype=np.int8)[:-1].view(bool).reshape(crop_width, crop_height)
    return CroppedMask(columns.T, top, left)


def check_rle(rle: Rle) -> None:
    """Raises unless run lengths cover exactly their image. On any others, pycocotools may never return."""
    size = rle.get("size")
    if not isinstance(size, list) or len(size) != 2 or not all(_is_count(side) for side in size):
        raise ValueError("its mask has no `size` of a height and a width")
    counts = rle.get("counts")
    if isinstance(counts, str | bytes):
        counts = _unpack_counts(counts).tolist()
        are_counts = min(counts, default=0) >= 0
    else:
        are_counts = isinstance(counts, list) and all(_is_count(count) for count in counts)
    if counts is None or not are_counts:
        raise ValueError("the `counts` of its mask are not all whole numbers of 0 or more")
    height, width = size
    if sum(counts) != height * width:
        raise ValueError(f"the `counts` of its mask add up to {sum(counts):,}, and not to {height} x {width} pixels")


def _is_count(value: Any) -> bool:
    return isinstance(value, int | float) and value >= 0 and value % 1 == 0


def _unpack_counts(text: str | bytes) -> NDArray[np.int64]:
    """Decodes COCO's compressed string of run lengths."""
    letters = np.frombuffer(text.encode() if isinstance(text, str) else text, np.uint8).astype(np.int64) - ord("0")
    if len(letters) == 0:
        return letters
    ends = np.flatnonzero((letters & _CONTINUATION_BIT) == 0) + 1
    lengths = np.diff(ends, prepend=0)
    has_only_digits = letters.min() >= 0 and letters.max() <= _CONTINUATION_BIT | _VALUE_BITS
    if not has_only_digits or letters[-1] & _CONTINUATION_BIT or lengths.max() > _MAX_LETTERS_PER_COUNT:
        raise ValueError("the `counts` of its mask are not COCO's compressed run lengths")
    starts = ends - lengths
    shifts = (np.arange(len(letters)) - np.repeat(starts, lengths)) * _BITS_PER_LETTER
    counts: NDArray[np.int64] = np.add.reduceat((letters & _VALUE_BITS) << shifts, starts)
    counts -= np.where(letters[ends - 1] & _SIGN_BIT, 1 << lengths * _BITS_PER_LETTER, 0)
    # From the fourth on, a count is stored as the difference from the last run of the same value.
    counts[1::2] = counts[1::2].cumsum()
    counts[2::2] = counts[2::2].cumsum()
    return counts


def find_contours(mask: CroppedMask) -> list[list[NDArray[Any]]]:
    """Returns, for each connected part, its outline and then its holes.

    Each is [P, 2] points, x and y, halfway between the pixels inside and outside.
    """
    from contourpy import contour_generator

    if not mask.pixels.any():
        return []
    generator = contour_generator(z=np.pad(mask.pixels, 1), fill_type="OuterOffset")
    origin = np.array([mask.left, mask.top]) - 0.5  # back by the padding, and on to the pixels' centres
    parts = []
    # The pixels are 0 or 1, so the filled region between the levels 0.5 and 2 is the mask.
    for points, ring_starts in zip(*generator.filled(0.5, 2), strict=True):
        # contourpy repeats each ring's first point at its end. That repeat is dropped.
        closed_rings = np.split(np.asarray(points), np.asarray(ring_starts)[1:-1])
        parts.append([_drop_collinear_points(ring[:-1]) + origin for ring in closed_rings])
    return parts


def to_polygons(mask: CroppedMask) -> list[list[float]]:
    """Returns the mask as COCO's polygons, which cannot have holes. So a slit joins each hole to its outline."""
    return [join_rings(rings).ravel().tolist() for rings in find_contours(mask)]


def join_rings(rings: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Joins rings of [P, 2] points into one, by slits or bridges of no width. So the pixels inside stay the same."""
    joined, *others = rings
    for ring in others:
        nearest = int(np.square(joined - ring[0]).sum(1).argmin())
        joined = np.concatenate([joined[: nearest + 1], ring, ring[:1], joined[nearest:]])
    return joined


def _drop_collinear_points(ring: NDArray[Any]) -> NDArray[Any]:
    """Keeps the points where a ring turns: where the cross product of the two adjoining edges is not 0."""
    incoming = ring - np.roll(ring, 1, 0)
    outgoing = np.roll(ring, -1, 0) - ring
    corners: NDArray[Any] = ring[incoming[:, 0] * outgoing[:, 1] != incoming[:, 1] * outgoing[:, 0]]
    return corners
